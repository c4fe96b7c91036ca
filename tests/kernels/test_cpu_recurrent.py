"""The CPU's recurrent kernels against torch's. No matrix rounds anything here."""

import numpy as np
import pytest
import torch

from conversation.kernels import recurrent
from conversation.kernels.blocks import DeltaRule, Norm
from conversation.kernels.cpu.attention import scratch_for
from conversation.kernels.cpu.buffers import BLOCK, Rows, padded
from conversation.kernels.cpu.compiling import entry_point
from conversation.kernels.cpu.crew import Crew, enter, leave
from conversation.kernels.cpu.recurrent import STRIP, Convolution, Delta, convolve, delta_rule
from conversation.kernels.step import Layout, pack, unpack
from tests.support.batches import Conversations, relative_error


@entry_point
def _run(member, projected, rows, convolution, delta, scratch, out):
    enter(member)
    convolve(member, projected, rows, convolution, np.bool_(False), out)
    delta_rule(member, projected, rows, delta, 1e-6, scratch[member.number], out)
    leave(member)


def among_nan(values, width):
    return np.pad(values.numpy(), ((0, 0), (0, width - values.shape[1])), constant_values=np.nan)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_width", "value_width"), [(2, 4, 12, 41), (1, 1, 128, 128)]
)
def test_the_delta_rule_equals_torch_among_stale_nan(key_heads, heads, key_width, value_width):
    torch.manual_seed(0)
    width, channels = heads * value_width, 2 * key_heads * key_width + heads * value_width
    rule = DeltaRule(
        torch.randn(4, channels),
        key_heads,
        torch.rand(heads),
        torch.randn(heads),
        Norm(torch.randn(value_width), 1e-6),
    )
    states = torch.empty(2, 3, channels), torch.empty(2, heads, key_width, value_width)
    taps = among_nan(torch.cat([rule.filter, torch.zeros(1, channels)]), padded(channels, BLOCK))
    convolution = Convolution(channels, taps, np.full((2, 3, taps.shape[1]), np.nan, np.float32))
    memory = np.full((2, heads, -(-value_width // STRIP), key_width * STRIP), np.nan, np.float32)
    steps = torch.stack([rule.rates, rule.step_bias], 1).numpy()
    delta = Delta(key_heads, key_width, value_width, rule.norm.gain.numpy(), steps, memory)
    chats = Conversations([80, 20], 9)
    for counts in ([70, 2], [1, 1], [0, 9], [5, 0]):
        batch, layout = chats.feed(counts), Layout(sum(counts), sum(counts), sum(counts), 1)
        x = torch.randn(sum(counts), channels + width + 2 * heads)
        expected = recurrent.delta_rule(
            x, rule, *states, unpack(torch.from_numpy(pack(batch, layout, 0)), layout, batch)
        )
        rows = Rows(
            batch.positions, batch.positions, batch.starts, batch.page_table, batch.positions, *batch.states
        )
        out, scratch = among_nan(x[:, :0], width + BLOCK), scratch_for(2, key_width * STRIP)
        Crew(2).run(_run, among_nan(x, x.shape[1] + BLOCK), rows, convolution, delta, scratch, out)
        gates = torch.nn.functional.silu(x[:, channels : channels + width])
        assert relative_error(torch.from_numpy(out[:, :width]) * gates, expected) < 1e-4
