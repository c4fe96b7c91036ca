"""The fused int8 model on a CPU: lays out each batch for the compiled step."""

import numpy as np
import torch
from torch import Tensor

from conversation.kernels.cpu.attention import scratch_for
from conversation.kernels.cpu.buffers import BLOCK, Rows, aligned, padded
from conversation.kernels.cpu.crew import Crew
from conversation.kernels.cpu.recurrent import STRIP
from conversation.kernels.cpu.rounding import Rounded
from conversation.kernels.cpu.step import MLP, Network, Work, step
from conversation.kernels.cpu.table import Table
from conversation.kernels.operands import NO_STATE, PAGE_TOKENS, Batch, Ints
from conversation.model.cpu_blocks import pack_blocks, pack_table, pack_vectors, with_caches
from conversation.model.interface import Profile
from conversation.model.weights import Weights


class CpuModel:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, weights: Weights, threads: int) -> None:
        self.spec = spec = weights.spec
        self._embedding = pack_table(weights, "embedding")
        self._head = self._embedding if spec.tied_head else pack_table(weights, "head")
        self._inputs = pack_table(weights, "inputs.embedding") if spec.input_width else None
        self._gains, self._blocks = pack_vectors(weights, "norm"), pack_blocks(weights)
        self._crew, self._short_length = Crew(threads), spec.short_length
        self.weight_bytes = spec.step_parameters
        unfused = [each for each in self._blocks if each.kind != MLP]
        # Kernels read whole blocks from any column, so rows have one to spare.
        self._projected_width = BLOCK + max(self._gains.size, *(each.first.scale.size for each in unfused))
        self._mixed_width = BLOCK + padded(max(each.width for each in unfused), BLOCK)
        self._inner_width = max(each.width for each in self._blocks)
        widest = max(max(each.heads.width, each.delta.key_width * STRIP) for each in unfused)
        self._scratch = scratch_for(threads, widest)
        self.allocate(1, 1)

    def allocate(self, pages: int, max_batch: int, states: int = 0) -> Profile:
        self._page_count, self._slot_count = pages, max(states, 1)
        self._blocks, self.page_bytes = with_caches(self.spec, self._blocks, pages, self._slot_count)
        last_mixer = max(number for number, block in enumerate(self._blocks) if block.kind < MLP)
        self._network = Network(
            self.spec.width,
            float(self.spec.norm_eps),
            Table.of(self._blocks),
            last_mixer,
            self._gains,
            self._head,
        )
        return Profile()

    def forward(self, batch: Batch, sampled: Tensor | None = None) -> Tensor:
        tokens = batch.tokens
        if sampled is not None:
            tokens = np.where(tokens < 0, sampled.numpy()[np.maximum(-1 - tokens, 0)], tokens)
        sequences = np.repeat(np.arange(len(batch.starts) - 1), batch.counts)
        places: list[np.ndarray] = [batch.positions, sequences, batch.starts, batch.page_table]
        rows = Rows._make(map(_int32, [*places, batch.rotary_rows(self._short_length), *batch.state_slots()]))
        self._check(tokens, rows)
        work = self._work(_int32(tokens), batch)
        self._crew.run(step, self._network, rows, work)
        logits = work.logits[:, : self.spec.vocab_size]
        if cap := self.spec.logit_cap:
            np.multiply(np.tanh(logits / cap), cap, out=logits)
        return torch.from_numpy(logits)

    def _check(self, tokens: Ints, rows: Rows) -> None:
        """The kernels check no bounds, so a fault here would corrupt memory instead of raising."""
        positions = min(self.spec.context_length, self._page_count * PAGE_TOKENS)
        limits = [
            ("token", tokens, 0, self.spec.vocab_size),
            ("position", rows.positions, 0, min(positions, rows.page_table.shape[1] * PAGE_TOKENS)),
            ("page", rows.page_table, 0, self._page_count),
            ("state", np.concatenate([rows.reads, rows.writes]), NO_STATE, self._slot_count),
        ]
        if self._short_length and positions <= self._short_length:  # the table then has no long rows
            limits.append(("rotation", rows.rotations, 0, positions))
        for name, values, start, end in limits:
            if values.min() < start or values.max() >= end:
                raise IndexError(f"A {name} of this batch is outside 0 to {end - 1}.")

    def _work(self, tokens: Ints, batch: Batch) -> Work:
        count, hidden = len(tokens), self._embedding.rows(tokens)
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        return Work(
            all_rows=np.arange(count, dtype=np.int32),
            logit_rows=_int32(batch.logit_rows),
            hidden=hidden,
            inputs=np.pad(self._inputs.rows(tokens), ((0, 0), (0, BLOCK))) if self._inputs else hidden,
            projected=aligned((count, self._projected_width)),
            mixed=aligned((count, self._mixed_width)),
            rounded=Rounded.empty(count, self.spec.width),
            gated=Rounded.empty(count, self._inner_width),
            scratch=self._scratch,
            logits=aligned((len(batch.logit_rows), self._head.scale.size)),
        )


def _int32(values: np.ndarray) -> Ints:
    # Any other type or layout would compile the step again.
    return np.require(values, np.int32, ["C", "A", "W"])
