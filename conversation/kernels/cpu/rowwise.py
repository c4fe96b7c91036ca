"""What happens to each row between matrices. Every stage here ends by rounding the row to int16."""

from typing import Any

import numpy as np

from conversation.kernels.cpu.buffers import BLOCK, INT16_MAX, Float32s, Rounded
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.lanes import (
    LANES,
    ROUNDER,
    fma,
    largest,
    load,
    magnitude,
    maximum,
    power_of_two,
    splat,
    store,
    store_int16,
    total,
)

_TINY = 1e-30


@inlined
def exp(x: Any) -> Any:
    """Within 3e-7 of e**x, for x up to 88. Below -87 it gives e**-87."""
    x = maximum(splat(-87.0), x)
    rounded = fma(x, splat(1 / np.log(2)), splat(ROUNDER))
    whole = rounded - splat(ROUNDER)
    # ln 2 in two parts, of which the first multiplies exactly.
    rest = fma(whole, splat(2.12194440e-4), fma(whole, splat(-0.693359375), x))
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * power_of_two(rounded)


@inlined
def int16_scale(x: Float32s, row: int, start: int, end: int) -> float:
    """The step that fits these values into an int16, or NaN if any is not finite."""
    top, poison = splat(_TINY), splat(0.0)
    for at in range(start, end, LANES):
        top = maximum(magnitude(load(x, (row, at))), top)
        poison = fma(load(x, (row, at)), splat(0.0), poison)
    return (largest(top) + total(poison)) / np.float32(INT16_MAX)


@kernel
def _round(x: Float32s, row: int, width: int, out: Rounded) -> None:
    for start in range(0, width, BLOCK):
        end = min(start + BLOCK, width)
        scale = int16_scale(x, row, start, end)
        out.scale[row, start // BLOCK] = scale
        for at in range(start, end, LANES):
            store_int16(out.values, (row, at), load(x, (row, at)) * splat(1.0 / scale))


@kernel
def round_rows(member: Member, x: Float32s, out: Rounded) -> None:
    begin(member, len(x))
    while claim(member):
        for row in claimed(member):
            _round(x, row, x.shape[1], out)


@kernel
def normalize(
    member: Member,
    x: Float32s,
    rows: Any,
    gains: Float32s,
    layer: int,
    width: int,
    eps: float,
    scratch: Float32s,
    out: Rounded,
) -> None:
    """RMS norm of the chosen rows of `x`."""
    begin(member, len(rows))
    while claim(member):
        for row in claimed(member):
            source, squares = np.int64(rows[row]), splat(0.0)
            for at in range(0, width, LANES):
                squares = fma(load(x, (source, at)), load(x, (source, at)), squares)
            factor = splat(1 / np.sqrt(total(squares) / width + eps))
            for at in range(0, width, LANES):
                store(scratch, (row, at), load(x, (source, at)) * factor * load(gains, (layer, at)))
            _round(scratch, row, x.shape[1], out)


@kernel
def swiglu(member: Member, gate_up: Float32s, out: Rounded) -> None:
    width = gate_up.shape[1] // 2
    begin(member, len(gate_up))
    while claim(member):
        for row in claimed(member):
            for at in range(0, width, LANES):
                gate, up = load(gate_up, (row, at)), load(gate_up, (row, width + at))
                fade = exp(splat(0.0) - maximum(splat(-80.0), gate))
                store(gate_up, (row, at), gate * up / (splat(1.0) + fade))
            _round(gate_up, row, width, out)
