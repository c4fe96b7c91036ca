"""What happens to each row between matrices: norms, gates and rounding."""

from typing import Any

import numpy as np

from conversation.kernels.cpu.buffers import BLOCK, INT16_MAX, Float32s
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.emit import ROUNDER
from conversation.kernels.cpu.lanes import (
    LANES,
    between,
    fma,
    largest,
    load,
    maximum,
    power_of_two,
    splat,
    store,
    total,
)
from conversation.kernels.cpu.rounding import INT8_MAX, TINY, Rounded, rotate, round_block
from conversation.kernels.operands import Activation, Ints

_GELU, _SIGMOID = int(Activation.GELU), int(Activation.SIGMOID)


@inlined
def exp2(x: Any) -> Any:
    """2**x to four parts in a million, for x from -126 to 127. It is exact at 0."""
    rounded = x + splat(ROUNDER)
    rest, series = x - (rounded - splat(ROUNDER)), splat(0.0095701038)
    for coefficient in (0.055917876, 0.24024745, 0.69312181, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * power_of_two(rounded)


@inlined
def int16_scale(x: Float32s, row: int, start: int, width: int) -> np.float32:
    """The step at which the norm of these values fits an int16. It is finite only if they are."""
    return np.sqrt(squares(x, row, start, width) + np.float32(TINY)) * np.float32(1 / INT16_MAX)


@inlined
def spread(x: Float32s, row: int, start: int, width: int) -> None:
    """Rotates each whole block of a head, so that no outlier spoils its int8. A second time undoes it."""
    for block in range(start, start + width - BLOCK + 1, BLOCK):
        rotate(x, (row, block))
        for at in range(block, block + BLOCK, LANES):
            store(x, (row, at), load(x, (row, at)) * splat(BLOCK**-0.5))


@inlined
def int8_scale(x: Float32s, row: int, start: int, width: int) -> np.float32:
    """The step at which each of these values fits an int8. It is finite only if they are."""
    top = spoiled = zero = splat(0.0)
    for at in range(0, width, LANES):
        values = between(0, width - 1 - at, load(x, (row, start + at)), zero)
        top, spoiled = maximum(values * values, top), fma(values, zero, spoiled)
    return np.sqrt(largest(top) + total(spoiled) + np.float32(TINY)) * np.float32(1 / INT8_MAX)


@kernel
def round_rows(member: Member, x: Float32s, rows: Ints, width: int, out: Rounded) -> None:
    """Rounds the chosen rows of `x`, having filled their last blocks with zeros."""
    begin(member, len(rows))
    while claim(member):
        for row in claimed(member):
            source = np.int64(rows[row])
            x[source, width : width + -width % BLOCK] = 0
            for at in range(0, width, BLOCK):
                round_block(x, (source, at), out, row, at // BLOCK)


@kernel
def round_gated(
    member: Member,
    x: Float32s,
    gates: Float32s,
    columns: tuple[int, int, int],
    rows: Ints,
    activation: int,
    scratch: Float32s,
    out: Rounded,
) -> None:
    """Rounds `x * activation(gates)`. `columns` has the first of each, and how many there are."""
    x_at, gates_at, width = columns
    begin(member, len(rows))
    while claim(member):
        for row in claimed(member):
            source = np.int64(rows[row])
            for start in range(0, width, BLOCK):
                for at in range(start, start + BLOCK, LANES):
                    y = load(x, (source, x_at + at)) * activated(
                        load(gates, (source, gates_at + at)), activation
                    )
                    store(scratch, (0, at - start), between(0, width - 1 - at, y, splat(0.0)))
                round_block(scratch, (0, 0), out, row, start // BLOCK)


@kernel
def normalize(
    member: Member,
    x: Float32s,
    rows: Ints,
    gains: Float32s,
    width: int,
    eps: float,
    scratch: Float32s,
    out: Rounded,
) -> None:
    """Rounds the RMS norm of the chosen rows of `x`. They and the gains are whole blocks."""
    begin(member, len(rows))
    while claim(member):
        for row in claimed(member):
            source = np.int64(rows[row])
            factor = splat(inverse_rms(x, source, 0, width, eps))
            for start in range(0, width, BLOCK):
                for lane in range(0, BLOCK, LANES):
                    at = start + lane
                    store(scratch, (0, lane), load(x, (source, at)) * factor * load(gains, (at,)))
                round_block(scratch, (0, 0), out, row, start // BLOCK)


@kernel
def add_normed(
    member: Member,
    x: Float32s,
    rows: Ints,
    gains: Float32s,
    width: int,
    eps: float,
    scalar: float,
    out: Float32s,
) -> None:
    """Adds the RMS norm of the chosen rows of `x` to those of `out`, and multiplies these by `scalar`."""
    begin(member, len(rows))
    while claim(member):
        for number in claimed(member):
            row = np.int64(rows[number])
            factor = splat(inverse_rms(x, row, 0, width, eps))
            for at in range(0, width, LANES):
                y = fma(load(x, (row, at)) * factor, load(gains, (at,)), load(out, (row, at)))
                store(out, (row, at), y * splat(scalar))


@kernel
def add_normed_parts(
    member: Member, x: Float32s, gains: Float32s, width: int, parts: int, eps: float, out: Float32s
) -> None:
    """Adds `x` to `out`, with an RMS norm over each part of a row."""
    begin(member, len(x) * parts)
    while claim(member):
        for item in claimed(member):
            row, start = item // parts, item % parts * width
            factor = inverse_rms(x, row, start, width, eps)
            for at in range(width):
                out[row, start + at] += x[row, start + at] * factor * gains[at]


@inlined
def squares(x: Float32s, row: int, start: int, width: int) -> float:
    """The sum of the squares of some columns. It reads whole vectors."""
    sums = splat(0.0)
    for at in range(0, width, LANES):
        values = between(0, width - 1 - at, load(x, (row, start + at)), splat(0.0))
        sums = fma(values, values, sums)
    return total(sums)


@inlined
def inverse_rms(x: Float32s, row: int, start: int, width: int, eps: float) -> np.float32:
    return np.float32(1 / np.sqrt(squares(x, row, start, width) / width + eps))


@inlined
def activated(x: Any, activation: int) -> Any:
    """Each Activation is a sigmoid, and all but one are multiplied by x."""
    one, z = splat(1.0), x
    if activation == _GELU:
        z = x * fma(x * x, splat(0.044715), one) * splat(np.sqrt(8 / np.pi))
    power = maximum(splat(-100.0), maximum(splat(-80.0), z) * splat(-1 / np.log(2)))
    return (one if activation == _SIGMOID else x) / (one + exp2(power))
