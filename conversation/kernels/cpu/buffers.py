"""The arrays that the CPU kernels work on. Every row is padded with zeros to whole vectors or blocks."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conversation.kernels.cpu.compiling import inlined
from conversation.kernels.cpu.lanes import LANES
from conversation.kernels.operands import PAGE_TOKENS, Ints

Float32s = NDArray[np.float32]

BLOCK = 64  # inputs that are rotated together, and share a scale
LINE = 64  # bytes in a cache line
INT16_MAX = 32767.0
VALUE_SCALES_AT, KEYS_AT = PAGE_TOKENS, 2 * PAGE_TOKENS  # in a shelf, in words of 32 bits
SLAB_WORDS = LANES * PAGE_TOKENS // 2  # 16 dimensions of a page's keys; its values take half as many
# In words. Pages that are read together start in different cache sets.
_CACHE_WAY, _STAGGER = 1024, 23 * LANES


def padded(size: int, unit: int = LANES) -> int:
    return -(-size // unit) * unit


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Aligned zeros that take no memory until they are written, in huge pages where there are any."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """An array that starts on a cache line, and holds anything."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % LINE)


class Heads(NamedTuple):
    """One layer's attention."""

    queries: int = 0
    keys: int = 0
    width: int = 0
    window: int = 0  # positions that a token attends to
    scale: float = 0.0  # of the scores
    eps: float = 0.0
    span: int = 0  # as in Rope
    stores: bool = False  # false where the layer reads another's cache, and projects no keys or values
    value_norm: bool = False
    gains: Float32s = np.empty((0, 0), np.float32)  # [q or k, dimension], where the layer has those norms
    rotations: Float32s = np.empty((0, 0), np.float32)  # as in Rope.table


class Rows(NamedTuple):
    """Where each token of the batch stands."""

    positions: Ints
    sequences: Ints
    starts: Ints
    page_table: Ints
    rotations: Ints  # each token's row in Heads.rotations
    reads: Ints  # these two as in States
    writes: Ints


class Pages(NamedTuple):
    """The KV cache: keys in int16 and values in int8, each with a scale for each token and head.

    A shelf is one head's part of a page: the keys' scales, the values' scales, the keys and the values.
    A page's shelves lie side by side, so decoding reads long runs of memory however the pages are scattered.
    """

    words: Float32s = np.empty((0, 0), np.float32)  # [page, word]; slabs.py has the order of keys and values
    shelf: int = 0  # its words

    @staticmethod
    def empty(pages: int, heads: int, head_width: int) -> "Pages":
        """`heads` counts those of all its layers."""
        keys = padded(head_width) // LANES * SLAB_WORDS
        shelf = KEYS_AT + keys + keys // 2
        size = heads * shelf + (_STAGGER - heads * shelf) % _CACHE_WAY
        return Pages(untouched_zeros((pages, size), np.float32), shelf)

    @property
    def page_bytes(self) -> int:
        return self.words[0].nbytes


@inlined
def values_at(head_width: int) -> int:
    """Their first word in a shelf."""
    return KEYS_AT + -(-head_width // LANES) * SLAB_WORDS
