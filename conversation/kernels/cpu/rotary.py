"""Between the QKV matrix and attention: head norms, RoPE, and the write to the KV cache."""

from conversation.kernels.cpu.buffers import (
    KEYS_AT,
    SLAB_WORDS,
    VALUE_SCALES_AT,
    Float32s,
    Heads,
    Pages,
    Rows,
    values_at,
)
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.lanes import LANES, between, load, splat, store
from conversation.kernels.cpu.rowwise import int8_scale, int16_scale, inverse_rms, spread
from conversation.kernels.cpu.slabs import store_key, store_value
from conversation.kernels.operands import PAGE_TOKENS


@kernel
def rotate_and_store(
    member: Member, qkv: Float32s, rows: Rows, heads: Heads, pages: Pages, layer: int
) -> None:
    """Applies RoPE to queries and keys in place, and writes keys and values to their pages."""
    width = heads.width
    begin(member, len(qkv))
    while claim(member):
        for row in claimed(member):
            position, rotation = rows.positions[row], heads.rotations[rows.rotations[row]]
            keys = heads.keys if heads.stores else 0
            for head in range(heads.queries + keys):
                start, is_key = head * width, head >= heads.queries
                vector = qkv[row, start : start + width]
                if len(heads.gains):
                    factor = inverse_rms(qkv, row, start, width, heads.eps)
                    for at in range(width):
                        vector[at] *= factor * heads.gains[int(is_key), at]
                _rotate(vector, rotation, heads.span)
                if not is_key and rotation[-1] != 1:
                    _scale(vector, rotation[-1])
            page = rows.page_table[rows.sequences[row], position // PAGE_TOKENS]
            for head in range(keys):
                key, value = (heads.queries + head) * width, (heads.queries + keys + head) * width
                if heads.value_norm:
                    _scale(qkv[row, value : value + width], inverse_rms(qkv, row, value, width, heads.eps))
                shelf = pages.words[page, (layer * keys + head) * pages.shelf :]
                _store_key(qkv, row, key, width, shelf, position % PAGE_TOKENS)
                _store_value(qkv, row, value, width, shelf, position % PAGE_TOKENS)


@inlined
def _scale(vector: Float32s, factor: float) -> None:
    for at in range(len(vector)):
        vector[at] *= factor


@inlined
def _rotate(vector: Float32s, rotation: Float32s, span: int) -> None:
    pairs = len(rotation) // 2
    for at in range(0, pairs - LANES + 1, LANES):
        lows, highs = load(vector, (at,)), load(vector, (span + at,))
        cosines, sines = load(rotation, (at,)), load(rotation, (pairs + at,))
        store(vector, (at,), lows * cosines - highs * sines)
        store(vector, (span + at,), highs * cosines + lows * sines)
    for at in range(pairs - pairs % LANES, pairs):
        low, high, cosine, sine = vector[at], vector[span + at], rotation[at], rotation[pairs + at]
        vector[at], vector[span + at] = low * cosine - high * sine, high * cosine + low * sine


@inlined
def _store_key(x: Float32s, row: int, start: int, width: int, shelf: Float32s, token: int) -> None:
    shelf[token] = scale = int16_scale(x, row, start, width)
    for at in range(0, width, LANES):
        key = between(0, width - 1 - at, load(x, (row, start + at)) * splat(1 / scale), splat(0.0))
        store_key(shelf, (KEYS_AT + at // LANES * SLAB_WORDS,), token, key)


@inlined
def _store_value(x: Float32s, row: int, start: int, width: int, shelf: Float32s, token: int) -> None:
    spread(x, row, start, width)
    shelf[VALUE_SCALES_AT + token] = scale = int8_scale(x, row, start, width)
    for at in range(0, width, LANES):
        value = between(0, width - 1 - at, load(x, (row, start + at)) * splat(1 / scale), splat(0.0))
        store_value(shelf, (values_at(width) + at // LANES * (SLAB_WORDS // 2),), token, value)
