"""Runs a small random model on the tuned kernels and on the torch reference, before we trust the former."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch

from conversation.errors import cause_of
from conversation.kernels import reference
from conversation.kernels.operands import PAGE_TOKENS, Batch, Ints
from conversation.model.interface import FusedModel, Weights
from conversation.model.spec import ModelSpec
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights

_VOCABULARY = 256
_CONTEXT = 512
# Each sequence's new tokens: a long prompt, a step beside a short prompt, a batch, one row, and drafts.
_STEPS = ((70,), (1, 19), (1, 1), (1,), (4,))
# A GPU has other kernels or tiles for a warm turn, for a step too long for a graph, and for a crowd.
_GPU_STEPS = (*_STEPS, (40,), (300, 1), (1,) * 16, (1,) * 64)
_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}

Builder = Callable[[ModelSpec, Weights], FusedModel]


def kernel_fault(
    build: Builder, spec: ModelSpec, device: torch.device, quantize: bool, biased: Collection[str] = ()
) -> str | None:
    """What is wrong with the kernels that `build` uses, or None."""
    small = replace(spec, layers=2, vocab_size=_VOCABULARY, context_length=_CONTEXT)
    if device.type == "cpu":  # the same code serves every width there, while Triton compiles for each
        small = replace(small, width=72, mlp_width=300)
    weights = RandomWeights(small, device, quantize, biased)
    try:
        tuned = build(small, weights)
        got = _logits(tuned)
    except Exception as error:  # compilers fail in many ways, and none should stop the start
        return f"{type(error).__name__}: {cause_of(error)}"
    want = _logits(TorchModel(small, weights, device, tuned.dtype, reference))
    distance = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
    return None if distance < _TOLERANCE[tuned.dtype] else f"results differ by {distance:.1%}"


def _logits(model: FusedModel) -> torch.Tensor:
    steps = _GPU_STEPS if model.device.type == "cuda" else _STEPS
    random, logits = np.random.default_rng(0), []
    pages, lengths = _page_table(steps), np.zeros(max(map(len, steps)), int)
    model.allocate(int(pages.max()) + 1, len(pages))
    sampled = torch.from_numpy(random.integers(_VOCABULARY, size=len(pages))).to(model.device)
    for counts in steps:
        starts = np.cumsum([0, *counts], dtype=np.int32)
        positions = np.concatenate([lengths[n] + np.arange(count) for n, count in enumerate(counts)])
        tokens = random.integers(_VOCABULARY, size=len(positions), dtype=np.int32)
        tokens[-1] = -len(counts)  # as when the host works a step ahead
        batch = Batch(tokens, positions.astype(np.int32), starts, pages[: len(counts)], starts[1:] - 1)
        logits.append(model.forward(batch, sampled).to("cpu", copy=True))
        lengths[: len(counts)] += counts
    return torch.cat(logits)


def _page_table(steps: tuple[tuple[int, ...], ...]) -> Ints:
    """Scattered pages, as many as each sequence will fill."""
    lengths = np.array([sum(counts) for counts in zip_longest(*steps, fillvalue=0)])
    used = np.arange(0, lengths.max(), PAGE_TOKENS) < lengths[:, None]
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    return table
