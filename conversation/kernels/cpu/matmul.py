"""int16 inputs times int8 weights. Sums are exact integers, so a row's result is the same in any batch."""

from typing import Any

from conversation.kernels.cpu.buffers import BLOCK, Float32s, Matrix, Rounded
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.lanes import (
    LANES,
    add_pairs,
    as_floats,
    fma,
    load,
    no_sums,
    prefetch,
    splat,
    store,
)

_TILE_ROWS = 4  # their sums fill half of AVX2's registers
_CACHED_INPUT_BYTES = 256 * 1024  # so many inputs stay in the L2 cache while the panels pass
_STEP_INPUTS = 4  # a cache line of weights
_LINE = 64
_LEAD_BYTES = 2048


@kernel
def multiply(member: Member, x: Rounded, matrix: Matrix, layer: int, out: Float32s, add: bool) -> None:
    """Writes `x @ matrix.T` to `out`, or adds it."""
    rows, panels, panel_bytes = len(out), matrix.panels.shape[1], matrix.panels.shape[2]
    group = max(4, _CACHED_INPUT_BYTES * LANES // (2 * panel_bytes * _TILE_ROWS)) * _TILE_ROWS
    begin(member, panels)
    while claim(member):
        for first in range(0, rows, group):
            for panel in claimed(member):
                _panel(x, first, min(first + group, rows), matrix, layer, panel, out, add)


@inlined
def _panel(
    x: Rounded, first: int, end: int, matrix: Matrix, layer: int, panel: int, out: Float32s, add: bool
) -> None:
    # One tile outruns memory and fetches just ahead of itself. Several take turns to fetch the next panel.
    panel_bytes = matrix.panels.shape[2]
    tiles = (end - first + _TILE_ROWS - 1) // _TILE_ROWS
    ahead = _LEAD_BYTES if tiles == 1 else panel_bytes
    stride = (_LINE + tiles - 1) // tiles
    for row in range(first, end, _TILE_ROWS):
        # The count is a constant in each call, so each is compiled with only its own rows.
        if end - row == 1:
            _tile(1, x, row, matrix, layer, panel, out, add, ahead, stride)
        elif end - row == 2:
            _tile(2, x, row, matrix, layer, panel, out, add, ahead, stride)
        elif end - row == 3:
            _tile(3, x, row, matrix, layer, panel, out, add, ahead, stride)
        else:
            _tile(4, x, row, matrix, layer, panel, out, add, ahead, stride)
        ahead += panel_bytes // tiles


@inlined
def _tile(
    count: int,
    x: Rounded,
    row: int,
    matrix: Matrix,
    layer: int,
    panel: int,
    out: Float32s,
    add: bool,
    ahead: int,
    stride: int,
) -> None:
    """Up to four rows against one panel. Those past `count` repeat the last, and LLVM drops their work."""
    weights, values = matrix.panels, x.values
    inputs = weights.shape[2] // LANES
    row1, row2, row3 = row + min(1, count - 1), row + min(2, count - 1), row + min(3, count - 1)
    y0 = y1 = y2 = y3 = splat(0.0)
    for start in range(0, inputs, BLOCK):
        s0 = s1 = s2 = s3 = no_sums()
        for step in range(start, min(start + BLOCK, inputs), _STEP_INPUTS):
            prefetch(weights, (layer, panel, ahead))
            ahead += stride
            for pair in range(0, _STEP_INPUTS, 2):
                at = step + pair
                s0 = add_pairs(s0, weights, (layer, panel, at * LANES), values, (row, at))
                s1 = add_pairs(s1, weights, (layer, panel, at * LANES), values, (row1, at))
                s2 = add_pairs(s2, weights, (layer, panel, at * LANES), values, (row2, at))
                s3 = add_pairs(s3, weights, (layer, panel, at * LANES), values, (row3, at))
        block = start // BLOCK
        y0 = fma(as_floats(s0), splat(x.scale[row, block]), y0)
        y1 = fma(as_floats(s1), splat(x.scale[row1, block]), y1)
        y2 = fma(as_floats(s2), splat(x.scale[row2, block]), y2)
        y3 = fma(as_floats(s3), splat(x.scale[row3, block]), y3)
    _finish(y0, matrix, layer, panel, out, row, add)
    if count > 1:
        _finish(y1, matrix, layer, panel, out, row1, add)
    if count > 2:
        _finish(y2, matrix, layer, panel, out, row2, add)
    if count > 3:
        _finish(y3, matrix, layer, panel, out, row3, add)


@inlined
def _finish(y: Any, matrix: Matrix, layer: int, panel: int, out: Float32s, row: int, add: bool) -> None:
    output = panel * LANES
    y = fma(y, load(matrix.scale, (layer, output)), load(matrix.bias, (layer, output)))
    store(out, (row, output), y + load(out, (row, output)) if add else y)
