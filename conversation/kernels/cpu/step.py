"""A whole forward pass as one compiled function, so that no Python runs between layers."""

from typing import Any, NamedTuple

import numpy as np

from conversation.kernels.cpu.attention import attend
from conversation.kernels.cpu.buffers import Float32s, Heads, Matrix, Pages, Rounded, Rows
from conversation.kernels.cpu.compiling import entry_point, sources_digest
from conversation.kernels.cpu.crew import Member, enter, leave
from conversation.kernels.cpu.matmul import multiply
from conversation.kernels.cpu.rotary import rotate_and_store
from conversation.kernels.cpu.rowwise import normalize, round_rows, swiglu
from conversation.kernels.operands import Ints


class Network(NamedTuple):
    width: int
    heads: Heads
    gains: Float32s  # two norms for each layer, and the last one
    qkv: Matrix
    attention_out: Matrix
    gate_up: Matrix
    down: Matrix
    head: Matrix


class Work(NamedTuple):
    """One step's arrays, a row for each token."""

    all_rows: Ints
    logit_rows: Ints
    hidden: Float32s  # the embeddings, to which each layer adds
    normed: Float32s
    qkv: Float32s
    attended: Float32s
    gate_up: Float32s
    rounded: Rounded
    scratch: Float32s  # a matrix for each thread
    logits: Float32s


def _compiled() -> Any:
    digest = sources_digest()

    def step(member: Member, net: Network, pages: Pages, rows: Rows, work: Work) -> int:
        x, hidden, normed, scratch = work.rounded, work.hidden, work.normed, work.scratch[member.number]
        layers, width, eps = len(net.qkv.panels), net.width, net.heads.eps
        # As numpy values, because numba compiles a function again for each literal it is called with.
        write, add, only = np.bool_(False), np.bool_(True), np.int64(0)
        enter(member)
        for layer in range(layers):
            normalize(member, hidden, work.all_rows, net.gains, 2 * layer, width, eps, normed, x)
            multiply(member, x, net.qkv, layer, work.qkv, write)
            rotate_and_store(member, work.qkv, rows, net.heads, pages, layer, scratch)
            attend(member, work.qkv, rows, net.heads, pages, layer, scratch, work.attended)
            round_rows(member, work.attended, x)
            multiply(member, x, net.attention_out, layer, hidden, add)
            normalize(member, hidden, work.all_rows, net.gains, 2 * layer + 1, width, eps, normed, x)
            multiply(member, x, net.gate_up, layer, work.gate_up, write)
            swiglu(member, work.gate_up, x)
            multiply(member, x, net.down, layer, hidden, add)
        normalize(member, hidden, work.logit_rows, net.gains, 2 * layers, width, eps, normed, x)
        multiply(member, x, net.head, only, work.logits, write)
        leave(member)
        return digest

    return entry_point(step)


step = _compiled()
