"""Runs a small random model on the tuned kernels and on the torch reference, before we trust the former."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from conversation.kernels import reference
from conversation.kernels.operands import Batch
from conversation.model.interface import FusedModel, Weights
from conversation.model.spec import ModelSpec
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights

_VOCABULARY = 256
_PAGES = np.random.default_rng(0).permutation(50).astype(np.int32).reshape(2, -1)
# New tokens of two sequences: a long prompt, a step beside a short prompt, a batch, one row, and drafts.
_STEPS = ((70, 0), (1, 19), (1, 1), (1, 0), (4, 0))
_GPU_STEPS = (*_STEPS, (300, 1))  # too long for a graph, so it takes other kernels
_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.06}

Builder = Callable[[ModelSpec, Weights], FusedModel]


def kernel_fault(build: Builder, spec: ModelSpec, device: torch.device, quantize: bool) -> str | None:
    """What is wrong with the kernels that `build` uses, or None."""
    small = replace(spec, layers=2, vocab_size=_VOCABULARY, context_length=_PAGES.size * 8)
    if device.type == "cpu":  # the same code serves every width there, while Triton compiles for each
        small = replace(small, width=72, mlp_width=300)
    weights = RandomWeights(small, device, quantize)
    try:
        tuned = build(small, weights)
        got = _logits(tuned)
    except Exception as error:  # compilers fail in many ways, and none should stop the start
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
    want = _logits(TorchModel(small, weights, device, tuned.dtype, reference))
    distance = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
    return None if distance < _TOLERANCE[tuned.dtype] else f"results differ by {distance:.1%}"


def _logits(model: FusedModel) -> torch.Tensor:
    model.allocate(_PAGES.size, len(_PAGES))
    random, lengths, logits = np.random.default_rng(0), np.zeros(len(_PAGES), int), []
    for step in _GPU_STEPS if model.device.type == "cuda" else _STEPS:
        counts = np.array([count for count in step if count])
        starts = np.cumsum([0, *counts], dtype=np.int32)
        positions = np.concatenate([lengths[n] + np.arange(count) for n, count in enumerate(counts)])
        tokens = random.integers(_VOCABULARY, size=len(positions), dtype=np.int32)
        batch = Batch(tokens, positions.astype(np.int32), starts, _PAGES[: len(counts)], starts[1:] - 1)
        logits.append(model.forward(batch).clone())
        lengths += step
    return torch.cat(logits)
