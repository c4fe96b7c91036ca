"""The arrays that the CPU kernels work on. Every row is padded with zeros to whole vectors."""

import contextlib
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conversation.kernels.cpu.compiling import inlined
from conversation.kernels.cpu.lanes import LANES
from conversation.kernels.operands import PAGE_TOKENS, Ints, Linear

Float32s = NDArray[np.float32]

# Inputs that share a scale. 256 products of an int16 and an int8 can't overflow an int32.
BLOCK = 256
INT16_MAX = 32767.0
# A head's parts of so many pages lie side by side: enough to stream, and yet unused pages take no memory.
_RUN_PAGES = 16


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Aligned zeros that take no memory until they are written, in huge pages where there are any."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


class Matrix(NamedTuple):
    """One int8 matrix of every layer, in panels of 16 outputs that are read from end to end."""

    panels: NDArray[np.int8]  # [layer, panel, pair of inputs * 32]: each output's two weights side by side
    scale: Float32s  # [layer, output]
    bias: Float32s  # [layer, output]

    @staticmethod
    def empty(layers: int, outputs: int, inputs: int) -> "Matrix":
        panels = untouched_zeros((layers, padded(outputs) // LANES, padded(inputs) * LANES), np.int8)
        return Matrix(panels, *np.zeros((2, layers, padded(outputs)), np.float32))

    def fill(self, layer: int, linear: Linear, first_output: int = 0) -> None:
        """`first_output` is a multiple of 16."""
        assert linear.scale is not None
        weight = linear.weight.numpy()
        outputs, inputs = weight.shape
        if outputs % LANES or inputs % LANES:
            weight = np.pad(weight, [(0, -outputs % LANES), (0, -inputs % LANES)])
        pairs = weight.view(np.int16).reshape(len(weight) // LANES, LANES, -1).transpose(0, 2, 1)
        panels = self.panels[layer, first_output // LANES :][: len(pairs)]
        panels.view(np.int16).reshape(pairs.shape)[:] = pairs
        self.scale[layer, first_output:][:outputs] = linear.scale.numpy()
        if linear.bias is not None:
            self.bias[layer, first_output:][:outputs] = linear.bias.numpy()

    def rows(self, outputs: NDArray[np.int32]) -> Float32s:
        """Rows of the first layer, as floats: an embedding lookup."""
        pairs = self.panels[0].view(np.int16).reshape(self.panels.shape[1], -1, LANES)
        weights = np.ascontiguousarray(pairs[outputs // LANES, :, outputs % LANES]).view(np.int8)
        return weights * self.scale[0, outputs, None]


class Rounded(NamedTuple):
    """A matrix's inputs as int16. int8 would lose too much: activations have large outliers."""

    values: NDArray[np.int16]  # [row, input]
    scale: Float32s  # [row, block]

    @staticmethod
    def empty(rows: int, inputs: int) -> "Rounded":
        # The spare vector keeps rows a power of two apart from sharing cache sets.
        values = np.empty((rows, padded(inputs) + 2 * LANES), np.int16)
        return Rounded(values, np.empty((rows, -(-inputs // BLOCK)), np.float32))


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    window: int  # positions that a token attends to
    eps: float
    gains: Float32s  # [layer, q or k, dimension]; no layers where the model has no q and k norms
    rotations: Float32s  # [position, cosines and then sines]


class Rows(NamedTuple):
    """Where each token of the batch stands."""

    positions: Ints
    sequences: Ints
    starts: Ints
    page_table: Ints


class Pages(NamedTuple):
    """The KV cache: int16 with a scale for each token and head, which is as small as fp16 and closer."""

    keys: NDArray[np.int16]  # [shelf, dimension * 16 + token]
    values: NDArray[np.int16]  # [shelf, (dimension // 16 * 16 + token) * 16 + dimension % 16]
    scales: Float32s  # [shelf, the keys' 16 and then the values']
    heads: int  # over all layers

    @staticmethod
    def empty(pages: int, heads: int, head_width: int) -> "Pages":
        shelves = -(-pages // _RUN_PAGES) * _RUN_PAGES * heads
        keys, values = (untouched_zeros((shelves, padded(head_width) * PAGE_TOKENS), np.int16) for _ in "kv")
        return Pages(keys, values, untouched_zeros((shelves, 2 * PAGE_TOKENS), np.float32), heads)

    @property
    def page_bytes(self) -> int:
        return self.heads * (self.keys[0].nbytes + self.values[0].nbytes + self.scales[0].nbytes)


@inlined
def shelf_of(pages: Pages, page: int, head: int) -> int:
    """Where one head keeps its part of a page."""
    return (page // _RUN_PAGES * pages.heads + head) * _RUN_PAGES + page % _RUN_PAGES
