"""Attention over the paged cache. A page's 16 tokens are one vector, and four queries share each read."""

from typing import NamedTuple

import numpy as np

from conversation.kernels.cpu.buffers import Float32s, Pages
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, begin_in, claim, claimed
from conversation.kernels.cpu.lanes import (
    LANES,
    between,
    fma,
    largest,
    load,
    load_int16,
    load_one,
    maximum,
    prefetch,
    splat,
    store,
    store_int16,
    total,
)
from conversation.kernels.cpu.rowwise import exp, int16_scale
from conversation.kernels.operands import PAGE_TOKENS, Ints

TILE_QUERIES = 4
_TILES_PER_TASK = 8
# Pages lie scattered, so the processor can't guess the next one.
_PAGES_AHEAD = 2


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


@kernel
def rotate_and_store(
    member: Member, qkv: Float32s, rows: Rows, heads: Heads, pages: Pages, layer: int, scratch: Float32s
) -> None:
    """Applies RoPE to queries and keys in place, and writes keys and values to their pages."""
    begin(member, len(qkv))
    while claim(member):
        for row in claimed(member):
            position = rows.positions[row]
            for head in range(heads.queries + heads.keys):
                vector = qkv[row, head * heads.width : (head + 1) * heads.width]
                if len(heads.gains):
                    _normalize(vector, heads.gains[layer, int(head >= heads.queries)], heads.eps)
                _rotate(vector, heads.rotations[position])
            page = np.int64(rows.page_table[rows.sequences[row], position // PAGE_TOKENS])
            for head in range(heads.keys):
                _store(qkv[row], heads, pages, (page, layer, head), position % PAGE_TOKENS, scratch)


@inlined
def _normalize(vector: Float32s, gains: Float32s, eps: float) -> None:
    squares = 0.0
    for value in vector:
        squares += value * value
    factor = 1 / np.sqrt(squares / len(vector) + eps)
    for at in range(len(vector)):
        vector[at] *= factor * gains[at]


@inlined
def _rotate(vector: Float32s, rotation: Float32s) -> None:
    half = len(vector) // 2
    for at in range(half):
        low, high, cosine, sine = vector[at], vector[half + at], rotation[at], rotation[half + at]
        vector[at], vector[half + at] = low * cosine - high * sine, high * cosine + low * sine


@inlined
def _store(
    qkv: Float32s, heads: Heads, pages: Pages, where: tuple[int, int, int], token: int, scratch: Float32s
) -> None:
    page, layer, head = where
    width = pages.keys.shape[3] // PAGE_TOKENS
    for kind in range(2):
        # The copy is padded with zeros, as a head's width need not be whole vectors.
        start = (heads.queries + kind * heads.keys + head) * heads.width
        for at in range(width):
            scratch[0, at] = qkv[start + at] if at < heads.width else 0
        scale = int16_scale(scratch, 0, 0, width)
        pages.scales[page, layer, head, kind * PAGE_TOKENS + token] = scale
        if kind == 0:
            for at in range(width):
                pages.keys[page, layer, head, at * PAGE_TOKENS + token] = np.rint(scratch[0, at] / scale)
        else:
            for at in range(0, width, LANES):
                slot = (page, layer, head, (at + token) * LANES)
                store_int16(pages.values, slot, load(scratch, (0, at)) / splat(scale))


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
    """A sequence's queries for one key head are counted token by token, and taken four at a time."""
    group, span = heads.queries // heads.keys, TILE_QUERIES * _TILES_PER_TASK
    tasks = 0
    for sequence in range(len(rows.starts) - 1):
        tasks += heads.keys * -(-(rows.starts[sequence + 1] - rows.starts[sequence]) * group // span)
    begin_in(member, tasks, tasks)
    sequence = passed = np.int64(0)
    while claim(member):
        task = claimed(member).start
        while True:
            queries = (rows.starts[sequence + 1] - rows.starts[sequence]) * group
            spans = -(-queries // span)
            if task < passed + heads.keys * spans:
                break
            sequence, passed = sequence + 1, passed + heads.keys * spans
        head, start = (task - passed) // spans, (task - passed) % spans * span
        for first in range(start, min(start + span, queries), TILE_QUERIES):
            count = min(TILE_QUERIES, queries - first)
            _tile(qkv, rows, heads, pages, (sequence, layer, head), first, count, scratch, out)


@inlined
def _query(rows: Rows, heads: Heads, sequence: int, head: int, number: int) -> tuple[int, int]:
    """The row and the first column of a query."""
    group = heads.queries // heads.keys
    return rows.starts[sequence] + number // group, (head * group + number % group) * heads.width


@inlined
def _tile(
    qkv: Float32s,
    rows: Rows,
    heads: Heads,
    pages: Pages,
    where: tuple[int, int, int],
    first: int,
    count: int,
    scratch: Float32s,
    out: Float32s,
) -> None:
    """Scratch rows 0 to 3 hold the queries and then the results, and rows 4 to 7 the scores."""
    sequence, layer, head = where
    table = rows.page_table[sequence]
    for query in range(TILE_QUERIES):
        row, column = _query(rows, heads, sequence, head, first + min(query, count - 1))
        for at in range(heads.width):
            scratch[query, at] = qkv[row, column + at]
    earliest = rows.positions[_query(rows, heads, sequence, head, first)[0]]
    latest = rows.positions[_query(rows, heads, sequence, head, first + count - 1)[0]]
    seen = max(0, earliest - heads.window + 1) // PAGE_TOKENS, latest // PAGE_TOKENS + 1
    _score(pages, table, seen, layer, head, heads.width, scratch)
    for query in range(count):
        position = rows.positions[_query(rows, heads, sequence, head, first + query)[0]]
        _soften(pages, table, seen, layer, head, position - heads.window + 1, position, scratch, query)
    _mix(pages, table, seen, layer, head, scratch)
    for query in range(count):
        row, column = _query(rows, heads, sequence, head, first + query)
        factor = scratch[2 * TILE_QUERIES, query]
        for at in range(heads.width):
            out[row, column + at] = scratch[query, at] * factor


@inlined
def _page_and_following(table: Ints, number: int, seen: tuple[int, int]) -> tuple[np.int64, np.int64]:
    return np.int64(table[number]), np.int64(table[min(number + _PAGES_AHEAD, seen[1] - 1)])


@inlined
def _score(
    pages: Pages, table: Ints, seen: tuple[int, int], layer: int, head: int, width: int, scratch: Float32s
) -> None:
    shrink = splat(1 / np.sqrt(width))
    for number in range(seen[0], seen[1]):
        page, following = _page_and_following(table, number, seen)
        prefetch(pages.scales, (following, layer, head, 0))
        prefetch(pages.scales, (following, layer, head, PAGE_TOKENS))
        s0 = s1 = s2 = s3 = splat(0.0)
        for at in range(width):
            prefetch(pages.keys, (following, layer, head, at * PAGE_TOKENS))
            keys = load_int16(pages.keys, (page, layer, head, at * PAGE_TOKENS))
            s0 = fma(keys, load_one(scratch, (0, at)), s0)
            s1 = fma(keys, load_one(scratch, (1, at)), s1)
            s2 = fma(keys, load_one(scratch, (2, at)), s2)
            s3 = fma(keys, load_one(scratch, (3, at)), s3)
        scale = load(pages.scales, (page, layer, head, 0)) * shrink
        store(scratch, (4, number * PAGE_TOKENS), s0 * scale)
        store(scratch, (5, number * PAGE_TOKENS), s1 * scale)
        store(scratch, (6, number * PAGE_TOKENS), s2 * scale)
        store(scratch, (7, number * PAGE_TOKENS), s3 * scale)


@inlined
def _soften(
    pages: Pages,
    table: Ints,
    seen: tuple[int, int],
    layer: int,
    head: int,
    oldest: int,
    newest: int,
    scratch: Float32s,
    query: int,
) -> None:
    """Scores to weights, with the values' scales folded in. A slot out of view may hold even NaN."""
    row, top, zero = TILE_QUERIES + query, splat(-np.inf), splat(0.0)
    for at in range(seen[0] * PAGE_TOKENS, seen[1] * PAGE_TOKENS, PAGE_TOKENS):
        top = maximum(between(oldest - at, newest - at, load(scratch, (row, at)), top), top)
    top, sums = splat(largest(top)), zero
    for number in range(seen[0], seen[1]):
        at = number * PAGE_TOKENS
        # Weights under e**-50 count for nothing, and smaller ones would slow down as denormals.
        weights = exp(maximum(splat(-50.0), load(scratch, (row, at)) - top))
        scales = load(pages.scales, (np.int64(table[number]), layer, head, PAGE_TOKENS))
        sums = sums + between(oldest - at, newest - at, weights, zero)
        store(scratch, (row, at), between(oldest - at, newest - at, weights * scales, zero))
    scratch[2 * TILE_QUERIES, query] = 1 / total(sums)


@inlined
def _mix(pages: Pages, table: Ints, seen: tuple[int, int], layer: int, head: int, scratch: Float32s) -> None:
    width = pages.values.shape[3] // PAGE_TOKENS
    scratch[:TILE_QUERIES, :width] = 0
    for number in range(seen[0], seen[1]):
        page, following = _page_and_following(table, number, seen)
        for at in range(0, width, LANES):
            y0, y1 = load(scratch, (0, at)), load(scratch, (1, at))
            y2, y3 = load(scratch, (2, at)), load(scratch, (3, at))
            for token in range(PAGE_TOKENS):
                prefetch(pages.values, (following, layer, head, (at + token) * LANES))
                values = load_int16(pages.values, (page, layer, head, (at + token) * LANES))
                position = number * PAGE_TOKENS + token
                y0 = fma(values, load_one(scratch, (4, position)), y0)
                y1 = fma(values, load_one(scratch, (5, position)), y1)
                y2 = fma(values, load_one(scratch, (6, position)), y2)
                y3 = fma(values, load_one(scratch, (7, position)), y3)
            store(scratch, (0, at), y0)
            store(scratch, (1, at), y1)
            store(scratch, (2, at), y2)
            store(scratch, (3, at), y3)
