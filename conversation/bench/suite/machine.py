"""What the figures were measured on."""

import platform
import re
import time
from importlib import metadata
from pathlib import Path

import torch

_PROBE_BYTES = 1 << 30  # far more than any processor's cache
_PACKAGES = ("torch", "transformers", "bitsandbytes", "numba", "triton", "llama-cpp-python")


def describe(device: torch.device, threads: int) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {threads} threads"


def versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of several plain reads of one large array."""
    matrix = torch.ones(_PROBE_BYTES // 4, device=device).view(-1, 4096)
    vector, seconds = matrix[0].clone(), []
    reads = 20 if device.type == "cuda" else 1  # one read there is too short to time from the host
    for read in (matrix.sum, lambda: matrix @ vector) * 4:
        start = time.perf_counter()
        results = [read() for _ in range(reads)]
        results[-1].cpu()
        seconds.append((time.perf_counter() - start) / reads)
    return _PROBE_BYTES / min(seconds)
