"""The matmul's inner loop: a few rows of inputs against one panel of weights, written out as LLVM IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from conversation.kernels.cpu import emit
from conversation.kernels.cpu.buffers import BLOCK, LINE
from conversation.kernels.cpu.dots import DOT, widened
from conversation.kernels.cpu.emit import F32, I8, I16, I32, I64
from conversation.kernels.cpu.lanes import instruction
from conversation.kernels.cpu.matrix import STEP_BYTES, STREAMS
from conversation.kernels.cpu.rounding import BLOCK_BYTES, RUN, RUNS, SCALES_AT, STARTS_AT

_INTS, _FLOATS = ir.VectorType(I32, DOT.lanes), ir.VectorType(F32, DOT.lanes)
_COLUMNS = range(0, STEP_BYTES, 4 * DOT.lanes)  # where each register's part of a step starts
_FETCHED_LINES = 0 if DOT.narrow else STEP_BYTES // LINE
_HALF_BLOCK_LINES = BLOCK * DOT.outputs // STREAMS // LINE // 2  # of a stream


@instruction(types.none)
def multiply_tile(builder: Any, rows: Any, *operands: Any) -> None:
    """Writes unscaled products.

    It takes `rows, blocks, inputs, weights, apart, multipliers, lead, stride, out, pitch`. The streams of
    weights lie `apart`. For each line that it reads in one, it fetches a line there: first at `lead` bytes
    from the start, and then on by `stride`. On AVX2, a stride of 0 fetches nothing.
    """
    for count in emit.cases(builder, rows, DOT.rows):
        _tile(builder, count, *operands)


def _tile(builder: Any, rows: int, *operands: Any) -> None:
    blocks, x, panel, apart, multipliers, lead, stride, out, pitch = operands

    def shared(pointer: Any, kind: Any, offset: int) -> Any:
        return emit.repeat(builder, emit.read(builder, pointer, kind, offset), DOT.lanes)

    def next_step(weights: Any, turn: int, stream: int) -> dict[int, Any]:
        start, ahead = builder.mul(apart, I64(stream)), builder.load(wanted)
        for _ in range(_FETCHED_LINES):
            emit.prefetch(builder, ahead, start)
            ahead = emit.pinned(builder, emit.moved(builder, ahead, stride))
        if stream == STREAMS - 1:
            builder.store(ahead, wanted)
        weights = emit.moved(builder, weights, start)
        return {at: emit.read(builder, weights, _INTS, turn * STEP_BYTES + at) for at in _COLUMNS}

    def fetch_half() -> None:
        """As many lines as half a block has, at twice the stride."""
        with builder.if_then(builder.icmp_signed("!=", stride, I64(0))):
            ahead = builder.load(wanted)
            for _ in range(_HALF_BLOCK_LINES):
                for stream in range(STREAMS):
                    emit.prefetch(builder, ahead, builder.mul(apart, I64(stream)))
                ahead = emit.moved(builder, ahead, builder.add(stride, stride))
            builder.store(ahead, wanted)

    def run_sums(inputs: Any, weights: Any, run: int) -> dict[tuple[int, int], Any]:
        sums = {cell: shared(inputs, I32, STARTS_AT + 4 * (cell[0] * RUNS + run)) for cell in cells}
        for step in range(run * RUN // 4, (run + 1) * RUN // 4):
            held = next_step(weights, *divmod(step, STREAMS))
            for row, column in cells:
                if column == 0:
                    four = shared(inputs, I32, row * BLOCK + 4 * step)
                added = DOT.add(builder, sums[row, column], held[column], four)
                sums[row, column] = emit.pinned(builder, added)
        return sums

    def narrow_sums(inputs: Any, weights: Any, block: Any) -> dict[tuple[int, int], Any]:
        own = emit.moved(builder, multipliers, builder.mul(block, I64(DOT.outputs)))
        emit.prefetch(builder, own, 4 * LINE)
        factors = {at: _twice(builder, emit.moved(builder, own, at // 4)) for at in _COLUMNS}
        sums: dict[tuple[int, int], Any] = {}
        for run in range(RUNS):
            for cell, narrow in run_sums(inputs, weights, run).items():
                wide = widened(builder, narrow, factors[cell[1]])
                sums[cell] = emit.pinned(builder, builder.add(sums[cell], wide) if run else wide)
        return sums

    cells = [(row, column) for row in range(rows) for column in _COLUMNS]
    totals = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
    wanted = cgutils.alloca_once_value(builder, emit.moved(builder, panel, lead))
    with cgutils.for_range(builder, blocks) as block:
        inputs = emit.moved(builder, x, builder.mul(block.index, I64(BLOCK_BYTES)))
        weights = emit.moved(builder, panel, builder.mul(block.index, I64(BLOCK * DOT.outputs // STREAMS)))
        if DOT.narrow:
            fetch_half()
        sums = narrow_sums(inputs, weights, block.index) if DOT.narrow else run_sums(inputs, weights, 0)
        for cell, total in totals.items():
            exact, scale = builder.sitofp(sums[cell], _FLOATS), shared(inputs, F32, SCALES_AT + 4 * cell[0])
            builder.store(emit.fma(builder, exact, scale, builder.load(total)), total)
    for row, column in cells:
        start = emit.moved(builder, out, builder.mul(pitch, I64(row)))
        emit.write(builder, start, builder.load(totals[row, column]), column)


def _twice(builder: Any, pointer: Any) -> Any:
    """A byte for each lane of a register, in both of that lane's halves."""
    stored = emit.read(builder, pointer, ir.VectorType(I8, DOT.lanes))
    doubled = emit.pick(builder, [half // 2 for half in range(2 * DOT.lanes)], stored)
    return builder.zext(doubled, ir.VectorType(I16, 2 * DOT.lanes))
