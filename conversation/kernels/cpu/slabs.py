"""Attention's inner loop, on int16. A slab is 16 inputs of 16 outputs, as [input // 2, output, input % 2].

In a slab of keys the inputs are dimensions and the outputs are tokens. For values it is the other way round.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from conversation.kernels.cpu import emit
from conversation.kernels.cpu.buffers import LINE
from conversation.kernels.cpu.dots import DOT, TILE_QUERIES
from conversation.kernels.cpu.emit import I8, I16, I32, I64
from conversation.kernels.cpu.lanes import LANES, instruction

_INTS = ir.VectorType(I32, DOT.lanes)
_COLUMNS = range(0, LINE, 4 * DOT.lanes)  # where each register's part of a line starts
_PAIRS = LANES // 2
_SLAB = LANES * LANES
GROUP_PAGES = _PAIRS  # taken together, since each pair's turn fetches from one page


@instruction(types.none)
def store_key(builder: Any, slab: Any, token: Any, vector: Any) -> None:
    """Writes 16 dimensions as int16."""
    first = emit.moved(builder, slab, builder.mul(token, I64(4)))
    pairs = builder.bitcast(emit.nearest(builder, vector, I16), ir.VectorType(I32, _PAIRS))
    for pair in range(_PAIRS):
        emit.write(builder, first, builder.extract_element(pairs, I32(pair)), pair * LINE)


@instruction(types.none)
def store_value(builder: Any, slab: Any, token: Any, vector: Any) -> None:
    """Writes 16 dimensions as int8. One at a time, since another thread may write their neighbours."""
    line = emit.moved(builder, slab, builder.mul(builder.lshr(token, I64(1)), I64(2 * LANES)))
    first, values = emit.moved(builder, line, builder.and_(token, I64(1))), emit.nearest(builder, vector, I8)
    for lane in range(LANES):
        emit.write(builder, first, builder.extract_element(values, I32(lane)), 2 * lane)


@instruction(types.none)
def multiply_keys(builder: Any, queries: Any, *operands: Any) -> None:
    """Takes `queries, slabs, stride, *read, *fetched, x, sums`, and gives sums as [page, query, 16].

    The int16 `x` lies as [slab, query, 16]. `read` and `fetched` are each some pages: their count, their
    numbers, and where page 0 would have its first slab. Pages lie `stride` bytes apart. It fetches values.
    """
    for count in emit.cases(builder, queries, TILE_QUERIES):
        _multiply(builder, count, True, *operands)


@instruction(types.none)
def multiply_values(builder: Any, queries: Any, *operands: Any) -> None:
    """Like `multiply_keys`, but it fetches keys, `x` lies as [page, query, 16], and sums as [slab, …]."""
    for count in emit.cases(builder, queries, TILE_QUERIES):
        _multiply(builder, count, False, *operands)


def _multiply(builder: Any, queries: int, of_keys: bool, slabs: Any, stride: Any, *operands: Any) -> None:
    pages, table, first, later_pages, later_table, later_first, x, sums = operands
    own_bytes, fetched_bytes = (2, 1) if of_keys else (1, 2)  # of a number

    def start_of(table: Any, first: Any, page: Any) -> Any:
        number = builder.sext(builder.load(builder.gep(table, [page])), I64)
        return emit.moved(builder, first, builder.mul(number, stride))

    def widened(slab: Any, at: int) -> Any:
        stored = ir.VectorType(ir.IntType(8 * own_bytes), 2 * DOT.lanes)
        numbers = emit.read(builder, slab, stored, at // 2 * own_bytes)
        return builder.bitcast(builder.sext(numbers, ir.VectorType(I16, 2 * DOT.lanes)), _INTS)

    # A little of each page in turn: one core reads memory faster in several places at once.
    last = builder.sub(later_pages, I64(1))
    chosen = (emit.call(builder, "llvm.smin.i64", I64, I64(page), last) for page in range(GROUP_PAGES))
    fetched = [start_of(later_table, later_first, page) for page in chosen]
    cursor = cgutils.alloca_once_value(builder, I64(0))
    cells = [(query, at) for query in range(queries) for at in _COLUMNS]
    held = {cell: cgutils.alloca_once(builder, _INTS) for cell in cells}
    with cgutils.for_range(builder, pages if of_keys else slabs) as outer:
        for each in held.values():
            builder.store(_INTS(None), each)
        with cgutils.for_range(builder, slabs if of_keys else pages) as inner:
            page, number = (outer.index, inner.index) if of_keys else (inner.index, outer.index)
            start, offset = start_of(table, first, page), builder.load(cursor)
            slab = emit.moved(builder, start, builder.mul(number, I64(_SLAB * own_bytes)))
            builder.store(builder.add(offset, I64(_SLAB * fetched_bytes // GROUP_PAGES)), cursor)
            inputs = emit.moved(builder, x, builder.mul(inner.index, I64(TILE_QUERIES * 2 * LANES)))
            for pair in range(_PAIRS):
                emit.prefetch(builder, fetched[pair], offset)
                line = {at: widened(slab, pair * LINE + at) for at in _COLUMNS}
                for query in range(queries):
                    two = emit.read(builder, inputs, I32, 4 * (query * _PAIRS + pair))
                    two = emit.repeat(builder, two, DOT.lanes)
                    for at in _COLUMNS:
                        added = DOT.add_pairs(builder, builder.load(held[query, at]), line[at], two)
                        builder.store(emit.pinned(builder, added), held[query, at])
        out = emit.moved(builder, sums, builder.mul(outer.index, I64(TILE_QUERIES * LINE)))
        for query, at in cells:
            emit.write(builder, out, builder.load(held[query, at]), query * LINE + at)
