"""How the CPU kernels are compiled, and for which instructions."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.registry import cpu_target

logger = logging.getLogger(__name__)

# Kernels allocate nothing and never raise, so they do without reference counts and division checks.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

kernel = njit(no_cpython_wrapper=True, **_OPTIONS)
inlined = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def target_has(feature: str) -> bool:
    """Whether numba compiles for a processor with this LLVM feature. NUMBA_CPU_FEATURES overrides it."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def sources_digest() -> int:
    """numba's cache watches only the entry point's own file, so the entry point closes over this."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return int.from_bytes(hashlib.sha256(sources).digest()[:7])


def entry_point(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls, and keeps the result on disk."""
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        logger.warning(
            "No folder can hold compiled kernels, so each start compiles them: set NUMBA_CACHE_DIR."
        )
        return njit(**_OPTIONS)(function)
