"""Between the QKV matrix and attention: head norms, RoPE, and the write to the KV cache."""

import numpy as np

from conversation.kernels.cpu.buffers import Float32s, Heads, Pages, Rows, shelf_of
from conversation.kernels.cpu.compiling import inlined, kernel
from conversation.kernels.cpu.crew import Member, begin, claim, claimed
from conversation.kernels.cpu.lanes import LANES, load, splat, store_int16
from conversation.kernels.cpu.rowwise import int16_scale
from conversation.kernels.operands import PAGE_TOKENS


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
            page = rows.page_table[rows.sequences[row], position // PAGE_TOKENS]
            for head in range(heads.keys):
                shelf = shelf_of(pages, page, layer * heads.keys + head)
                _store(qkv[row], heads, head, pages, shelf, position % PAGE_TOKENS, scratch)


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
    qkv: Float32s, heads: Heads, head: int, pages: Pages, shelf: int, token: int, scratch: Float32s
) -> None:
    width = pages.keys.shape[1] // PAGE_TOKENS
    for kind in range(2):
        # The copy is padded with zeros, as a head's width need not be whole vectors.
        start = (heads.queries + kind * heads.keys + head) * heads.width
        for at in range(width):
            scratch[0, at] = qkv[start + at] if at < heads.width else 0
        scale = int16_scale(scratch, 0, 0, width)
        pages.scales[shelf, kind * PAGE_TOKENS + token] = scale
        if kind == 0:
            for at in range(width):
                pages.keys[shelf, at * PAGE_TOKENS + token] = np.rint(scratch[0, at] / scale)
        else:
            for at in range(0, width, LANES):
                slot = (shelf, (at + token) * LANES)
                store_int16(pages.values, slot, load(scratch, (0, at)) / splat(scale))
