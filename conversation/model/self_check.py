"""Compares a model's logits with the torch reference's, on a few steps of random tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from conversation.errors import cause_of
from conversation.kernels.operands import PAGE_TOKENS, Batch, Ints, Linear, States
from conversation.kernels.reference import ReferenceKernels
from conversation.model.interface import FusedModel
from conversation.model.spec import Mlp, ModelSpec
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights, Weights

Steps = Sequence[Sequence[int]]  # for each step, how many new tokens each sequence has
Builder = Callable[[Weights], FusedModel]

# A long prompt, a step beside a short prompt, a batch, one row, and drafts.
_CPU_STEPS = ((70,), (1, 19), (1, 1), (1,), (4,))
# For two layers of two blocks. Errors add up as the root of the number of blocks.
_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06, torch.int8: 0.09}


class SteadyWeights(RandomWeights):
    """Embeddings as large as what a layer adds, so that rounding to 8 bits costs about 3% in any shape."""

    def _pieces(self, name: str) -> Iterator[Linear]:
        factor = self.spec.width**0.5 / self.spec.embedding_scale if name == "embedding" else 1
        return (Linear(piece.weight * factor, piece.bias) for piece in super()._pieces(name))


def cpu_fault(build: Builder, like: Weights) -> str | None:
    """What is wrong with the CPU kernels that `build` uses, or None. The same code serves every width."""
    spec = like.spec.abridged()
    layers = tuple(replace(each, feed_forward=Mlp(300, each.feed_forward.activation)) for each in spec.layers)
    small = replace(spec, layers=layers, vocab_size=256, context_length=512, width=72, tied_head=False)
    weights = SteadyWeights(small, like.device, like.format, like.biased)
    try:
        got = logits_of(build(weights), _CPU_STEPS)
    except Exception as error:  # compilers fail in many ways, and none should stop the start
        return f"{type(error).__name__}: {cause_of(error)}"
    exact = SteadyWeights(small, like.device, Linear, like.biased)  # the kernels round in their own way
    wanted = logits_of(TorchModel(exact, torch.float32, ReferenceKernels()), _CPU_STEPS)
    return difference(got, wanted, torch.float32 if like.format is Linear else torch.int8, small)


def difference(got: Tensor, wanted: Tensor, dtype: torch.dtype, spec: ModelSpec) -> str | None:
    """In words, if any row differs by more than rounding in `dtype` explains."""
    distance = float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    tolerance = _TOLERANCE[dtype] * (len(list(spec.blocks())) / 4) ** 0.5
    return None if distance < tolerance else f"results differ by {distance:.1%}"


def logits_of(model: FusedModel, steps: Steps) -> Tensor:
    """Allocates the model's cache and runs the steps. Each gives three rows: its first, middle and last."""
    random, logits, vocabulary = np.random.default_rng(0), [], model.spec.vocab_size
    pages, lengths = _page_table(steps), np.zeros(max(map(len, steps)), int)
    model.allocate(int(pages.max()) + 1, len(pages), len(pages))
    sampled = torch.from_numpy(random.integers(vocabulary, size=len(pages))).to(model.device)
    for counts in steps:
        starts = np.cumsum([0, *counts], dtype=np.int32)
        positions = np.concatenate([lengths[n] + np.arange(count) for n, count in enumerate(counts)])
        tokens = random.integers(vocabulary, size=len(positions), dtype=np.int32)
        tokens[-1] = -len(counts)  # as when the host works a step ahead
        states = States.in_place(np.arange(len(counts), dtype=np.int32), starts, positions)
        batch = Batch(
            tokens, positions.astype(np.int32), starts, pages[: len(counts)], starts[1:] - 1, states
        )
        rows = model.forward(batch, sampled)
        # A list of indices would wait for the device, and so hide a race between steps.
        logits.append(torch.stack([rows[0], rows[len(counts) // 2], rows[-1]]))
        lengths[: len(counts)] += counts
    return torch.cat(logits)


def _page_table(steps: Steps) -> Ints:
    """Scattered pages, as many as each sequence will fill."""
    lengths = np.array([sum(counts) for counts in zip_longest(*steps, fillvalue=0)])
    used = np.arange(0, lengths.max(), PAGE_TOKENS) < lengths[:, None]
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    return table
