"""Attention over the paged cache, in int16. A page's 16 tokens are one vector, and queries share each read.

The context is taken a few pages at a time, with a running softmax. Queries and keys are scaled to a norm
that fits an int16, and the weights of those pages to such a sum. So no int32 overflows, and a query's
result is the same in any tile.
"""

from typing import Any, NamedTuple

import numpy as np

from conversation.kernels.cpu.buffers import (
    INT16_MAX,
    KEYS_AT,
    VALUE_SCALES_AT,
    Float32s,
    Heads,
    Pages,
    Rows,
    aligned,
    padded,
    values_at,
)
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin_in, claim, claimed
from conversation.kernels.cpu.dots import TILE_QUERIES, TILE_ROWS
from conversation.kernels.cpu.lanes import (
    LANES,
    between,
    fma,
    largest,
    load,
    load_int32,
    maximum,
    prefetch,
    splat,
    store,
    store_int16,
    total,
)
from conversation.kernels.cpu.rounding import TINY
from conversation.kernels.cpu.rowwise import exp2, int16_scale, spread
from conversation.kernels.cpu.slabs import GROUP_PAGES, multiply_keys, multiply_values
from conversation.kernels.operands import PAGE_TOKENS, Ints

_MOST_TILES = 8  # of a task
# Weights under 2**-50 count for nothing, and smaller ones would slow down as denormals.
_LEAST_POWER = -50.0
# Rows of the scratch, of vectors as [slab, page or note, query]. The first two are int16.
_QUERIES, _WEIGHTS, _SCORES, _SUMS, _RESULTS, _NOTES = range(6)
# The vectors in a query's notes.
_POSITION, _FACTOR, _TOP, _FADE, _TOTAL, _STEP, _NOTE_COUNT = range(7)


class _Tile(NamedTuple):
    """A few queries of one key head, and the pages that any of them looks at."""

    sequence: int
    head: int
    first_query: int
    queries: int
    first_page: int
    end_page: int
    slab: int  # its first in the scratch, which holds a whole task's tiles
    note: int  # likewise


class _Group(NamedTuple):
    """Some neighbouring pages of a sequence, for one head."""

    table: Ints
    first: int
    pages: int
    shelf: int


def scratch_for(threads: int, head_width: int) -> Float32s:
    """A matrix for each thread, enough for any stage."""
    columns = TILE_QUERIES * _MOST_TILES * max(padded(head_width), _NOTE_COUNT * LANES)
    return aligned((threads, max(TILE_ROWS, _NOTES + 1), columns + LANES))  # rows differ in their cache sets


@kernel
def attend(
    member: Member,
    qkv: Float32s,
    rows: Rows,
    heads: Heads,
    pages: Pages,
    layer: int,
    scratch: Float32s,
    out: Float32s,
) -> None:
    """A sequence's tiles are counted head by head, and a task takes several that are neighbours."""
    all_tiles = tasks = 0
    for sequence in range(len(rows.starts) - 1):
        all_tiles += heads.keys * _tiles_of_a_head(rows, heads, sequence)
    most = min(-(-all_tiles // (2 * member.threads)), _MOST_TILES)
    for sequence in range(len(rows.starts) - 1):
        tasks += -(-heads.keys * _tiles_of_a_head(rows, heads, sequence) // most)
    begin_in(member, tasks, tasks)
    while claim(member):
        for task in claimed(member):
            sequence, tiles = _task(rows, heads, most, task)
            _attend(qkv, rows, heads, pages, layer, sequence, tiles, scratch, out)


@inlined
def _task(rows: Rows, heads: Heads, most: int, task: int) -> tuple[int, range]:
    """Its sequence and its tiles."""
    sequence = 0
    while True:
        tiles = heads.keys * _tiles_of_a_head(rows, heads, sequence)
        parts = -(-tiles // most)
        if task < parts:
            return sequence, range(tiles * task // parts, tiles * (task + 1) // parts)
        sequence, task = sequence + 1, task - parts


@inlined
def _attend(
    qkv: Float32s,
    rows: Rows,
    heads: Heads,
    pages: Pages,
    layer: int,
    sequence: int,
    tiles: range,
    scratch: Float32s,
    out: Float32s,
) -> None:
    """All the tiles take one group of pages before the next, so each page is read from end to end."""
    table, first_page, end_page = rows.page_table[sequence], rows.page_table.shape[1], 0
    for number in tiles:
        tile = _tile(rows, heads, sequence, tiles.start, number)
        first_page, end_page = min(first_page, tile.first_page), max(end_page, tile.end_page)
        _begin(qkv, rows, heads, tile, scratch, out)
    following = _tile(rows, heads, sequence, tiles.start, tiles.start)
    # Counted from the sequence's start, so that the same pages share a scale whatever the tile.
    for start in range(first_page - first_page % GROUP_PAGES, end_page, GROUP_PAGES):
        for number in tiles:
            tile, wraps = following, number + 1 == tiles.stop
            following = _tile(rows, heads, sequence, tiles.start, tiles.start if wraps else number + 1)
            later = min(start + wraps * GROUP_PAGES, end_page - 1)
            first = max(start, tile.first_page)
            count = min(start + GROUP_PAGES, tile.end_page) - first
            if count > 0:
                group = _Group(table, first, count, (layer * heads.keys + tile.head) * pages.shelf)
                fetched = _Group(
                    table,
                    later,
                    min(GROUP_PAGES, end_page - later),
                    (layer * heads.keys + following.head) * pages.shelf,
                )
                _mix(heads, pages, tile, group, fetched, scratch)
    for number in tiles:
        _write(rows, heads, _tile(rows, heads, sequence, tiles.start, number), scratch, out)


@inlined
def _tiles_of_a_head(rows: Rows, heads: Heads, sequence: int) -> int:
    return -(-_queries_of_a_head(rows, heads, sequence) // TILE_QUERIES)


@inlined
def _queries_of_a_head(rows: Rows, heads: Heads, sequence: int) -> int:
    return (rows.starts[sequence + 1] - rows.starts[sequence]) * (heads.queries // heads.keys)


@inlined
def _tile(rows: Rows, heads: Heads, sequence: int, first_of_task: int, number: int) -> _Tile:
    """A head's queries are counted token by token."""
    head, within = divmod(number, _tiles_of_a_head(rows, heads, sequence))
    first, sharing = within * TILE_QUERIES, heads.queries // heads.keys
    count = min(TILE_QUERIES, _queries_of_a_head(rows, heads, sequence) - first)
    position, place = rows.positions[rows.starts[sequence]], number - first_of_task
    oldest = max(0, position + first // sharing - heads.window + 1) // PAGE_TOKENS
    end = (position + (first + count - 1) // sharing) // PAGE_TOKENS + 1
    return _Tile(sequence, head, first, count, oldest, end, place * _slabs(heads), place * _NOTE_COUNT)


@inlined
def _slabs(heads: Heads) -> int:
    return -(-heads.width // LANES)


@inlined
def _query(rows: Rows, heads: Heads, tile: _Tile, query: int) -> tuple[int, int]:
    """The row and the first column of a query."""
    sharing = heads.queries // heads.keys
    token, member = divmod(tile.first_query + query, sharing)
    return rows.starts[tile.sequence] + token, (tile.head * sharing + member) * heads.width


@inlined
def _at(row: int, number: int, query: int) -> tuple[int, int]:
    """Where a query keeps one of its vectors."""
    return row, (number * TILE_QUERIES + query) * (LANES // 2 if row <= _WEIGHTS else LANES)


@inlined
def _note(tile: _Tile, note: int, query: int) -> tuple[int, int]:
    return _at(_NOTES, tile.note + note, query)


@inlined
def _shelved(group: _Group, page: int, word: int) -> tuple[Any, int]:
    return np.int64(group.table[np.uint64(group.first + page)]), group.shelf + word


@inlined
def _seen(heads: Heads, newest: int, page: int, inside: Any, outside: Any) -> Any:
    """One vector for the page's tokens that a query attends to, and another for the rest.

    `newest` is the query's position, and both count from the group's start.
    """
    newest -= page * PAGE_TOKENS
    if PAGE_TOKENS - 1 <= newest < heads.window:
        return inside
    return between(newest - heads.window + 1, newest, inside, outside)


@inlined
def _newest(tile: _Tile, group: _Group, query: int, scratch: Float32s) -> int:
    return int(scratch[_note(tile, _POSITION, query)]) - group.first * PAGE_TOKENS


@inlined
def _begin(qkv: Float32s, rows: Rows, heads: Heads, tile: _Tile, scratch: Float32s, out: Float32s) -> None:
    zero = splat(0.0)
    for query in range(tile.queries):
        row, column = _query(rows, heads, tile, query)
        scale = int16_scale(qkv, row, column, heads.width)
        for slab in range(_slabs(heads)):
            values = load(qkv, (row, column + slab * LANES)) * splat(1 / scale)
            values = between(0, heads.width - 1 - slab * LANES, values, zero)
            store_int16(scratch, _at(_QUERIES, tile.slab + slab, query), values)
            store(scratch, _at(_RESULTS, tile.slab + slab, query), zero)
            prefetch(out, (row, column + slab * LANES))
        scratch[_note(tile, _POSITION, query)] = rows.positions[row]
        store(scratch, _note(tile, _FACTOR, query), splat(scale * np.float32(heads.scale * np.log2(np.e))))
        store(scratch, _note(tile, _TOP, query), splat(-1e38))  # finite, so that no key yet gives no NaN
        store(scratch, _note(tile, _TOTAL, query), zero)


@inlined
def _mix(heads: Heads, pages: Pages, tile: _Tile, group: _Group, fetched: _Group, scratch: Float32s) -> None:
    """Adds a group of pages to a tile's results, and meanwhile asks memory for the next group's keys."""
    words, slabs, stride = pages.words, _slabs(heads), pages.words.strides[0]
    multiply_keys(
        tile.queries, slabs, stride,
        group.pages, group.table, (group.first,), words, (0, group.shelf + KEYS_AT),
        group.pages, group.table, (group.first,), words, (0, group.shelf + values_at(heads.width)),
        scratch, _at(_QUERIES, tile.slab, 0), scratch, _at(_SCORES, 0, 0),
    )  # fmt: skip
    for page in range(fetched.pages):
        for at in (0, VALUE_SCALES_AT):
            prefetch(words, _shelved(fetched, page, at))
    # A loop for each stage, so that one query's last sums overlap the next query's work.
    for query in range(tile.queries):
        _find_top(heads, pages, tile, group, query, scratch)
    for query in range(tile.queries):
        _weigh(heads, pages, tile, group, query, scratch)
    for query in range(tile.queries):
        inverse = splat(1.0) / load(scratch, _note(tile, _STEP, query))
        for page in range(group.pages):
            weights = load(scratch, _at(_SCORES, page, query)) * inverse
            store_int16(scratch, _at(_WEIGHTS, page, query), weights)
    multiply_values(
        tile.queries, slabs, stride,
        group.pages, group.table, (group.first,), words, (0, group.shelf + values_at(heads.width)),
        fetched.pages, fetched.table, (fetched.first,), words, (0, fetched.shelf + KEYS_AT),
        scratch, _at(_WEIGHTS, 0, 0), scratch, _at(_SUMS, 0, 0),
    )  # fmt: skip
    for query in range(tile.queries):
        step, fade = load(scratch, _note(tile, _STEP, query)), load(scratch, _note(tile, _FADE, query))
        for slab in range(slabs):
            sums, at = load_int32(scratch, _at(_SUMS, slab, query)), _at(_RESULTS, tile.slab + slab, query)
            store(scratch, at, fma(sums, step, load(scratch, at) * fade))


@inlined
def _find_top(heads: Heads, pages: Pages, tile: _Tile, group: _Group, query: int, scratch: Float32s) -> None:
    """Multiplies the scores by the keys' scales, and notes the highest so far and how earlier sums fade."""
    newest, nothing = _newest(tile, group, query, scratch), splat(-np.inf)
    top = before = load(scratch, _note(tile, _TOP, query))
    for page in range(group.pages):
        at = _at(_SCORES, page, query)
        scores = load_int32(scratch, at) * load(pages.words, _shelved(group, page, 0))
        store(scratch, at, scores)
        top = maximum(_seen(heads, newest, page, scores, nothing), top)
    top = splat(largest(top))
    store(scratch, _note(tile, _TOP, query), top)
    store(
        scratch, _note(tile, _FADE, query), _weight(before - top, load(scratch, _note(tile, _FACTOR, query)))
    )


@inlined
def _weight(score: Any, factor: Any) -> Any:
    return exp2(maximum(splat(_LEAST_POWER), score * factor))


@inlined
def _weigh(heads: Heads, pages: Pages, tile: _Tile, group: _Group, query: int, scratch: Float32s) -> None:
    """Scores to weights, with the values' scales folded in. A slot out of view may hold even NaN."""
    newest = _newest(tile, group, query, scratch)
    factor, top = load(scratch, _note(tile, _FACTOR, query)), load(scratch, _note(tile, _TOP, query))
    sums = scaled_sums = zero = splat(0.0)
    for page in range(group.pages):
        at = _at(_SCORES, page, query)
        weights = _weight(load(scratch, at) - top, factor)
        scaled = weights * load(pages.words, _shelved(group, page, VALUE_SCALES_AT))
        weights, scaled = _seen(heads, newest, page, weights, zero), _seen(heads, newest, page, scaled, zero)
        sums, scaled_sums = sums + weights, scaled_sums + scaled
        store(scratch, at, scaled)
    at, fade = _note(tile, _TOTAL, query), load(scratch, _note(tile, _FADE, query))
    store(scratch, at, fma(load(scratch, at), fade, sums))
    step = (total(scaled_sums) + np.float32(TINY)) * np.float32(1 / INT16_MAX)
    store(scratch, _note(tile, _STEP, query), splat(step))


@inlined
def _write(rows: Rows, heads: Heads, tile: _Tile, scratch: Float32s, out: Float32s) -> None:
    whole = heads.width // LANES
    for query in range(tile.queries):
        row, column = _query(rows, heads, tile, query)
        factor = np.float32(1) / total(load(scratch, _note(tile, _TOTAL, query)))
        for slab in range(whole):
            results = load(scratch, _at(_RESULTS, tile.slab + slab, query))
            store(out, (row, column + slab * LANES), results * splat(factor))
        rest = _at(_RESULTS, tile.slab + whole, query)[1]
        for lane in range(heads.width % LANES):
            out[row, column + whole * LANES + lane] = scratch[_RESULTS, rest + lane] * factor
        spread(out, row, column, heads.width)
