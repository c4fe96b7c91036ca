"""From a model's files to a fused model on the fastest kernels that work here."""

import logging
from dataclasses import replace
from functools import partial

import torch

from conversation.kernels import reference
from conversation.model.device import compute_dtype, free_memory, pick_device, require_memory, usable_cores
from conversation.model.files import ModelFiles, Progress
from conversation.model.interface import FusedModel, Weights
from conversation.model.self_check import kernel_fault
from conversation.model.spec import ModelSpec, UnsupportedModelError, spec_from_config
from conversation.model.torch_model import TorchModel
from conversation.model.weights import CheckpointWeights

logger = logging.getLogger(__name__)

# Room for activations and a first few pages, as a share of the weights.
_HEADROOM = 1.1


def load_fused(
    files: ModelFiles, *, quantize: bool, threads: int | None, progress: Progress | None = None
) -> tuple[FusedModel, tuple[str, ...]]:
    """The model and any warnings. Raises UnsupportedModelError where only transformers could run it."""
    spec, device = spec_from_config(files.config), pick_device()
    _check_fit(files.name, spec, device, quantize)
    weights = CheckpointWeights(files.fetch_weights(), spec, device, quantize, progress)
    spec = replace(spec, tied_head=weights.tied_head)
    build = partial(build_model, device=device, threads=threads)
    fault = kernel_fault(build, spec, device, quantize, weights.biased)
    if fault is None:
        return build(spec, weights), ()
    warning = f"The tuned {device.type} kernels failed their check ({fault}), so slower ones are in use."
    logger.warning(warning)
    return TorchModel(spec, weights, device, compute_dtype(device), reference), (warning,)


def build_model(
    spec: ModelSpec, weights: Weights, device: torch.device, threads: int | None = None
) -> FusedModel:
    # numba and Triton are slow to import, and a machine needs only one of them.
    if device.type == "cuda":
        from conversation.kernels import cuda
        from conversation.model.graphs import GraphedModel

        return GraphedModel(TorchModel(spec, weights, device, compute_dtype(device), cuda))
    if not weights.quantized:
        return TorchModel(spec, weights, device, torch.float32, reference)
    from conversation.model.cpu_model import CpuModel

    return CpuModel(spec, weights, threads or usable_cores())


def _check_fit(name: str, spec: ModelSpec, device: torch.device, quantize: bool) -> None:
    needed = spec.parameters * (1 if quantize else compute_dtype(device).itemsize) * _HEADROOM
    free = free_memory(device)
    if needed > free and device.type == "cuda":  # transformers can spread it over several devices
        raise UnsupportedModelError(
            f"it needs {needed / 1e9:.1f} GB and one GPU has {free / 1e9:.1f} GB free"
        )
    require_memory(name, needed, free, quantize)
