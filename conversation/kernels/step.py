"""What the torch and Triton kernels work on: a batch laid out for the device, and the residual stream."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conversation.kernels.operands import PAGE_TOKENS, Batch, Ints, Linear, pages_for

# Capturable kernels may read `Step.spans` only in steps larger than this, which no graph holds.
MOST_GRAPH_TOKENS = 256


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Projection:
    """From the residual stream to queries, keys and values."""

    norm: Norm
    qkv: Linear
    head_gains: Tensor | None  # [2, head_width]: of the norms on each query head and each key head
    rotations: Tensor  # as in ModelSpec.rotations


@dataclass
class Residual:
    """The residual stream, in fp32 because its outliers can overflow fp16. Kernels add to it in place."""

    values: Tensor  # [tokens, width]
    pending: Tensor | None = None  # [parts, tokens, width], which the next norm adds in as it reads


class Span(NamedTuple):
    """One sequence of a batch, known to the host."""

    tokens: slice
    length: int  # with its earlier tokens
    pages: slice  # of Step.pages


class Layout(NamedTuple):
    """The size of a step's arrays. A batch that is smaller is padded."""

    tokens: int
    logit_rows: int
    tiles: int
    tile_tokens: int  # most tokens in a tile: a run of one sequence, whose queries read the keys together

    def offsets(self) -> list[int]:
        """Where each array of a Step starts: 16-byte aligned, or Triton would compile more variants."""
        sizes = [self.tokens, self.tokens, self.tokens, self.logit_rows, 3 * self.tiles]
        return [0, *np.cumsum([-(-size // 4) * 4 for size in sizes]).tolist()]


@dataclass(frozen=True)
class Step:
    """Views of one int32 buffer, so that a step costs one upload."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where in the cache each token's key and value go
    logit_rows: Tensor
    tiles: Tensor  # [tiles, 3]: first token, number of tokens, where its sequence starts in `pages`
    pages: Tensor  # the page table's rows, end to end
    tile_tokens: int
    spans: tuple[Span, ...]


def count_tiles(batch: Batch, tile_tokens: int) -> Ints:
    """How many tiles each sequence takes."""
    return -(-np.diff(batch.starts) // tile_tokens)


def pack(batch: Batch, layout: Layout, spare_page: int) -> Ints:
    """The buffer's contents. Padding tokens are stored in the spare page and belong to no tile."""
    table = _used_pages(batch)
    owners = np.repeat(np.arange(len(table)), np.diff(batch.starts))
    slots = np.full(layout.tokens, spare_page * PAGE_TOKENS)
    page, within = np.divmod(batch.positions, PAGE_TOKENS)
    slots[: len(owners)] = table[owners, page] * PAGE_TOKENS + within

    firsts = np.flatnonzero((np.arange(len(owners)) - batch.starts[owners]) % layout.tile_tokens == 0)
    tiles = np.stack([firsts, np.diff(firsts, append=len(owners)), owners[firsts] * table.shape[1]], axis=1)

    offsets = layout.offsets()
    packed = np.zeros(offsets[-1] + table.size, np.int32)
    arrays = (batch.tokens, batch.positions, slots, batch.logit_rows, tiles, table)
    for offset, array in zip(offsets, arrays, strict=True):
        packed[offset : offset + array.size] = array.ravel()
    return packed


def upload(packed: Ints, buffer: Tensor) -> None:
    """Queues the copy and returns. torch reuses pinned memory only after the copies from it are done."""
    staged = torch.from_numpy(packed)
    buffer[: len(packed)].copy_(staged.pin_memory() if buffer.is_cuda else staged, non_blocking=True)


def unpack(buffer: Tensor, layout: Layout, batch: Batch) -> Step:
    tokens, positions, slots, logit_rows, tiles, pages = buffer.tensor_split(layout.offsets()[1:])
    width, starts = _used_pages(batch).shape[1], batch.starts.tolist()
    lengths = (batch.positions[batch.starts[1:] - 1] + 1).tolist()
    spans = tuple(
        Span(slice(starts[s], starts[s + 1]), length, slice(s * width, s * width + pages_for(length)))
        for s, length in enumerate(lengths)
    )
    return Step(
        tokens[: layout.tokens],
        positions[: layout.tokens],
        slots[: layout.tokens],
        logit_rows[: layout.logit_rows],
        tiles[: 3 * layout.tiles].view(-1, 3),
        pages,
        layout.tile_tokens,
        spans,
    )


def _used_pages(batch: Batch) -> Ints:
    return batch.page_table[:, : batch.positions.max() // PAGE_TOKENS + 1]
