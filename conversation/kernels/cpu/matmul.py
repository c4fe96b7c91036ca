"""int8 inputs times int8 weights. Each block's sum is exact, so a row's result is the same in any batch."""

from typing import Any

import numpy as np

from conversation.kernels.cpu.buffers import BLOCK, LINE, Float32s
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.dots import DOT, PANEL_OUTPUTS, TILE_ROWS
from conversation.kernels.cpu.lanes import LANES, fma, load, prefetch, store
from conversation.kernels.cpu.matrix import Matrix
from conversation.kernels.cpu.rounding import Rounded, round_block
from conversation.kernels.cpu.rowwise import activated
from conversation.kernels.cpu.tile import multiply_tile
from conversation.kernels.operands import Ints

_LEAD_BYTES = 512  # of each stream
# Tiles. On AVX2 the processor's own fetching suits one, and many are bound by arithmetic.
_LEAST_FETCHING, _MOST_FETCHING = (2, 6) if DOT.narrow else (1, 1 << 30)
_GATE_PANELS = 2 * BLOCK // PANEL_OUTPUTS


@kernel
def multiply(
    member: Member,
    x: Rounded,
    matrix: Matrix,
    scratch: Float32s,
    out: Float32s,
    rows: Ints,
    add: bool,
) -> None:
    """Writes `x @ matrix.T` to the chosen rows of `out`, or adds it to them."""
    begin(member, len(matrix.multipliers))
    while claim(member):
        for panel in claimed(member):
            start = panel * PANEL_OUTPUTS
            for first in range(0, len(rows), TILE_ROWS):
                count = min(TILE_ROWS, len(rows) - first)
                for row in range(count):
                    for at in range(0, PANEL_OUTPUTS, LANES):
                        prefetch(out, (np.int64(rows[first + row]), start + at))
                _products(x, first, len(rows), matrix, panel, 1, scratch)
                for row in range(count):
                    for at in range(0, PANEL_OUTPUTS, LANES):
                        place = np.int64(rows[first + row]), start + at
                        y = _scaled(load(scratch, (row, at)), matrix, start + at)
                        store(out, place, y + load(out, place) if add else y)


@kernel
def gate(
    member: Member,
    x: Rounded,
    rows: int,
    matrix: Matrix,
    activation: int,
    scratch: Float32s,
    out: Rounded,
) -> None:
    """Rounds `activation(x @ gate.T) * (x @ up.T)`, for a matrix in those two parts."""
    begin(member, len(matrix.multipliers) // _GATE_PANELS)
    while claim(member):
        for block in claimed(member):
            start = 2 * BLOCK * block
            for first in range(0, rows, TILE_ROWS):
                _products(x, first, rows, matrix, block * _GATE_PANELS, _GATE_PANELS, scratch)
                count = min(TILE_ROWS, rows - first)
                for row in range(count):
                    for at in range(0, BLOCK, LANES):
                        gates = _scaled(load(scratch, (row, at)), matrix, start + at)
                        ups = _scaled(load(scratch, (row, BLOCK + at)), matrix, start + BLOCK + at)
                        store(scratch, (row, at), activated(gates, activation) * ups)
                for row in range(count):
                    round_block(scratch, (row, 0), out, first + row, block)


@inlined
def _scaled(products: Any, matrix: Matrix, output: int) -> Any:
    return fma(products, load(matrix.scale, (output,)), load(matrix.bias, (output,)))


@inlined
def _products(
    x: Rounded, first: int, rows: int, matrix: Matrix, panel: int, panels: int, out: Float32s
) -> None:
    """The tile of rows from `first` on, against a few panels."""
    weights, size = matrix.weights, matrix.weights.shape[2]
    tile, tiles = first // TILE_ROWS, (rows + TILE_ROWS - 1) // TILE_ROWS
    stride = (LINE + tiles - 1) // tiles if _LEAST_FETCHING <= tiles <= _MOST_FETCHING else 0
    for number in range(panels):
        # One tile outruns memory and fetches just ahead of itself. Several take turns to fetch what is next.
        lead = (
            _LEAD_BYTES if tiles == 1 else (panels - number) * size + (tile * panels + number) * size // tiles
        )
        multiply_tile(
            min(TILE_ROWS, rows - first), matrix.multipliers.shape[1], x.tiles, (tile, 0, 0),
            weights, (0, panel + number, 0), weights.strides[0], matrix.multipliers, (panel + number, 0, 0),
            lead, stride, out, (0, number * PANEL_OUTPUTS), out.strides[0],
        )  # fmt: skip
