"""The process in which a GPU's kernels are tried, so that a crash or a hang harms no server.

It reads a pickled case and a list of trials, and prints a line of JSON for each, up to the first that fails.
"""

import json
import pickle
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from conversation.errors import cause_of
from conversation.kernels.operands import PAGE_TOKENS, Linear
from conversation.kernels.reference import Draw, ReferenceKernels
from conversation.kernels.step import MOST_GRAPH_TOKENS, draw_table, to_device
from conversation.model.device import compute_dtype, pick_device, usable_cores
from conversation.model.gpu import GRAPHS, gpu_kernels, gpu_model
from conversation.model.layouts import Layouts
from conversation.model.self_check import Steps, difference, logits_of
from conversation.model.spec import ModelSpec
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights

_CONTEXT = 4096
_MOST_COMPILERS = 8


@dataclass(frozen=True)
class Case:
    """All that decides which variants of the kernels a model launches."""

    spec: ModelSpec
    format: type[Linear]
    biased: tuple[str, ...]
    triton: bool

    @property
    def small(self) -> ModelSpec:
        """A few layers of the model's own widths."""
        return replace(self.spec.abridged(), context_length=_CONTEXT, tied_head=True)


def trial_steps() -> Steps:
    """Two prompts that are too long for a graph, and a batch for each layout that has one, or two."""
    layouts = Layouts(MOST_GRAPH_TOKENS, 1)
    long = [(600,), (2, MOST_GRAPH_TOKENS + 1)]
    prompts = [(layout.tokens - 2, 1) for layout in layouts.prompts]
    prompts += [(layout.tokens // 2, layout.tokens // 4) for layout in layouts.prompts]
    return [*long, *prompts, *((1,) * layout.tokens for layout in layouts.decodes)]


class Trials:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._device = case, device
        self._weights = RandomWeights(case.small, device, case.format, case.biased)

    def compile_ahead(self, faults: Collection[str]) -> None:
        """Compiles on several cores what a trial would compile on one."""
        from conversation.kernels.cuda.kernel_set import OVERLAP, TritonKernels
        from conversation.kernels.cuda.launch import Collector, compile_ahead
        from conversation.kernels.cuda.tiles import Gpu

        gpu = Gpu.of(self._device)
        collector = Collector(gpu.capability, gpu.overlaps and OVERLAP not in faults)
        kernels = TritonKernels(gpu, faults, collector)
        model = gpu_model(self._weights, kernels, capture=False)
        model.allocate(_CONTEXT // PAGE_TOKENS, MOST_GRAPH_TOKENS)
        model.warm_up()
        compile_ahead(collector.variants, min(usable_cores(), _MOST_COMPILERS))

    def fault(self, faults: Collection[str]) -> str | None:
        """What is wrong when all but `faults` is in use, or None."""
        kernels = gpu_kernels(self._device, self._case.triton, faults)
        model = gpu_model(self._weights, kernels, GRAPHS not in faults)
        got = logits_of(model, trial_steps())
        if GRAPHS not in faults and model.capture_failure:
            return model.capture_failure
        wrong = difference(got, self._wanted, model.dtype, model.spec)
        return wrong or (_sampler_fault(kernels.sampler, self._wanted) if kernels.sampler else None)

    @cached_property
    def _wanted(self) -> Tensor:
        dtype = compute_dtype(self._device, self._case.spec.overflows_fp16)
        return logits_of(TorchModel(self._weights, dtype, ReferenceKernels()), trial_steps())


def _sampler_fault(sampler: Draw, logits: Tensor) -> str | None:
    """Each row's draw must fall on its token, by the running sum of what the filters keep."""
    temperature, top_k, top_p = 0.7, min(40, logits.shape[1]), 0.8
    draws = (torch.arange(len(logits)) + 0.5) / len(logits)
    table = draw_table([(temperature, top_k, top_p, 0, draw) for draw in draws.tolist()])
    top, ids = logits.max(dim=1)
    sampler(logits, top, to_device(table, logits.device), ids, True, True)
    best = logits.topk(top_k)
    chances = (best.values / temperature).softmax(dim=1)
    kept = torch.zeros_like(logits).scatter_(1, best.indices, chances * (chances.cumsum(1) - chances < top_p))
    sums = (kept.cumsum(1) / kept.sum(1, keepdim=True)).cpu()
    wanted = torch.searchsorted(sums, draws[:, None])[:, 0]
    wrong = int((ids.cpu() != wanted).sum())
    return f"{wrong} of {len(ids)} draws differ" if wrong > len(ids) // 8 else None  # ties may move a few


def main() -> None:
    case, fault_sets = pickle.load(sys.stdin.buffer)
    try:
        with torch.inference_mode():
            trials = Trials(case, pick_device())
            for faults in fault_sets:
                if case.triton and not faults:
                    trials.compile_ahead(faults)
                print(json.dumps({"fault": (fault := trials.fault(faults))}), flush=True)
                if fault:
                    return
    except Exception as error:  # compilers and drivers fail in many ways, and may leave the context dead
        print(json.dumps({"fault": f"{type(error).__name__}: {cause_of(error)}"}), flush=True)
