"""What the torch and Triton kernels work on: a batch laid out for the device, and the residual stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conversation.kernels.operands import NO_STATE, PAGE_TOKENS, Batch, Ints, pages_for

# No graph holds a larger step, so in one of those any kernel may read `Step.spans`.
MOST_GRAPH_TOKENS = 256


@dataclass
class Residual:
    """The residual stream, in fp32 because its outliers can overflow fp16. Kernels add to it in place."""

    values: Tensor  # [tokens, width]
    pending: Tensor | None = None  # [parts, tokens, width], which the next norm adds in as it reads

    def settled(self) -> Tensor:
        """The values, with what was pending added."""
        if self.pending is not None:
            self.values += self.pending.sum(0, dtype=torch.float32)
            self.pending = None
        return self.values


class Span(NamedTuple):
    """One sequence of a batch, known to the host."""

    tokens: slice
    length: int  # with its earlier tokens
    pages: slice  # of Step.pages
    read: int  # the slot of its recurrent state
    writes: dict[int, int]  # the slots to keep that in, by how many of the new tokens it has seen


class Layout(NamedTuple):
    """The size of a step's arrays. A batch that is smaller is padded."""

    tokens: int
    logit_rows: int
    tiles: int
    tile_tokens: int  # most tokens in a tile: a run of one sequence, whose queries read the keys together

    def offsets(self) -> list[int]:
        """Where each array of a Step starts: 16-byte aligned, or Triton would compile more variants."""
        sizes = [*[self.tokens] * 5, self.logit_rows, 3 * self.tiles, 3 * self.tiles]
        return [0, *accumulate(-(-size // 4) * 4 for size in sizes)]


@dataclass(frozen=True)
class Step:
    """Views of one int32 buffer, so that a step costs one upload."""

    tokens: Tensor
    positions: Tensor
    rotary_rows: Tensor
    writes: Tensor  # as in States
    slots: Tensor  # where in the cache each token's key and value go
    logit_rows: Tensor
    tiles: Tensor  # [tiles, 3]: first token, number of tokens, where its sequence starts in `pages`
    runs: Tensor  # [tiles, 3], for each sequence: first token, number of tokens, the state that it reads
    pages: Tensor  # the page table's rows, end to end
    tile_tokens: int
    spans: tuple[Span, ...]
    groups: dict[Any, Any] = field(default_factory=dict)  # kept here by the torch kernels


def count_tiles(batch: Batch, tile_tokens: int) -> Ints:
    """How many tiles each sequence takes."""
    return -(-batch.counts // tile_tokens)


def pack(batch: Batch, layout: Layout, spare_page: int, short_length: int | None = None) -> Ints:
    """The buffer's contents. Padding tokens are stored in the spare page and belong to no tile."""
    table, counts = _used_pages(batch), batch.counts
    owners = np.arange(len(table)).repeat(counts)
    slots = np.full(layout.tokens, spare_page * PAGE_TOKENS)
    page, within = np.divmod(batch.positions, PAGE_TOKENS)
    slots[: len(owners)] = table[owners, page] * PAGE_TOKENS + within

    [firsts] = ((np.arange(len(owners)) - batch.starts[owners]) % layout.tile_tokens == 0).nonzero()
    tiled = owners[firsts]
    sizes = np.minimum(batch.starts[1:][tiled] - firsts, layout.tile_tokens)
    tiles = np.array([firsts, sizes, tiled * table.shape[1]]).T

    offsets = layout.offsets()
    packed = np.zeros(offsets[-1] + table.size, np.int32)
    read, writes = batch.state_slots()
    runs = np.array([batch.starts[:-1], counts, read]).T
    by_token = (batch.tokens, batch.positions, batch.rotary_rows(short_length), writes, slots)
    arrays = (*by_token, batch.logit_rows, tiles, runs, table)
    for offset, array in zip(offsets, arrays, strict=True):
        packed[offset : offset + array.size] = array.ravel()
    return packed


def upload(packed: Ints, buffer: Tensor) -> None:
    """Queues the copy and returns. torch reuses pinned memory only after the copies from it are done."""
    staged = torch.from_numpy(packed)
    buffer[: len(packed)].copy_(staged.pin_memory() if buffer.is_cuda else staged, non_blocking=True)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Queues a copy through pinned memory. One from pageable memory would wait for the running step."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def unpack(buffer: Tensor, layout: Layout, batch: Batch) -> Step:
    *by_token, logit_rows, tiles, runs, pages = buffer.tensor_split(layout.offsets()[1:])
    tokens, positions, rotary_rows, writes, slots = (each[: layout.tokens] for each in by_token)
    tiles, runs = (each[: 3 * layout.tiles].view(-1, 3) for each in (tiles, runs))
    return Step(
        tokens, positions, rotary_rows, writes, slots, logit_rows[: layout.logit_rows], tiles, runs, pages,
        layout.tile_tokens, tuple(_spans(batch)),
    )  # fmt: skip


def _spans(batch: Batch) -> Iterator[Span]:
    width, starts = _used_pages(batch).shape[1], batch.starts.tolist()
    lengths = (batch.positions[batch.starts[1:] - 1] + 1).tolist()
    read, written = (each.tolist() for each in batch.state_slots())
    for s, length in enumerate(lengths):
        tokens = slice(starts[s], starts[s + 1])
        writes = {seen: slot for seen, slot in enumerate(written[tokens], 1) if slot != NO_STATE}
        yield Span(tokens, length, slice(s * width, s * width + pages_for(length)), read[s], writes)


def draw_table(filters: Sequence[Sequence[float]]) -> NDArray[np.float32]:
    """The sampling kernel's table, from each row's temperature, top_k, top_p, min_p and draw."""
    table = np.zeros((len(filters), 9), np.float32)
    table[:, :5], table[:, 5] = filters, np.inf
    return table


def _used_pages(batch: Batch) -> Ints:
    return batch.page_table[:, : batch.positions.max() // PAGE_TOKENS + 1]
