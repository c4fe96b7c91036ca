"""Runs the scheduler's steps on a fused model, and hands out the tokens.

With overlap, a step is queued on the device before the tokens of the one before have reached the host:

    forward(n + 1), wait for n, hand out n, sample(n + 1), plan(n + 2), forward(n + 2), …

So the host works while the device does, and yet penalties and grammars know every earlier token.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from conversation.engine import faults, sampling
from conversation.engine.interface import EngineStats
from conversation.engine.sampling.rows import GREEDY, Pick, Picks, Row
from conversation.engine.scheduler import Chunk, Entry, Scheduler
from conversation.engine.sequence import Sequence
from conversation.kernels.operands import NO_STATE, Batch, Ints, States
from conversation.kernels.reference import Draw
from conversation.model.interface import FusedModel


@dataclass(frozen=True)
class _Step:
    chunks: list[Chunk]
    picks: Picks


class Runner:
    """The fused engine's `Worker`."""

    def __init__(
        self, model: FusedModel, scheduler: Scheduler, overlap: bool, sampler: Draw | None = None
    ) -> None:
        self._sampler = sampler
        self._model = model
        self._scheduler = scheduler
        self._overlap = overlap
        self._in_flight: _Step | None = None
        self._most_tokens = sys.maxsize  # lowered when memory runs out
        self._steps = self._drafted = self._accepted = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._in_flight)

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._scheduler.add(sequence)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            running=len(scheduler.running),
            pages_in_use=scheduler.pool.in_use,
            pages=scheduler.pool.size,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def step(self) -> None:
        if self._in_flight and self._scheduler.would_draft():
            self._land()  # a draft follows from the newest token
        self._scheduler.drop_finished()
        chunks = self._scheduler.plan(self._most_tokens)
        if chunks:
            self._launch(chunks)
        # After a draft, the next step's positions depend on how much of it was right.
        if not (self._overlap and chunks) or any(chunk.draft for chunk in chunks):
            self._land()

    def _launch(self, chunks: list[Chunk]) -> None:
        batch = pack(chunks)
        try:
            logits = self._model.forward(batch, self._in_flight.picks.ids if self._in_flight else None)
        except Exception as error:
            self._land()
            self._recover(error, chunks)
            return
        self._land()
        self._sample(logits, chunks)

    def _sample(self, logits: Tensor, chunks: list[Chunk]) -> None:
        rows = _rows(chunks)
        try:
            self._in_flight = _Step(chunks, sampling.pick(logits, rows, self._sampler))
        except Exception as error:
            self._recover(error, chunks)
            return
        row = 0
        for chunk in chunks:
            chunk.entry.computed = chunk.stop
            chunk.entry.awaited_row = row if chunk.samples else None
            row += 1 + len(chunk.draft)
        self._steps += 1
        self._most_tokens = min(self._most_tokens + self._most_tokens // 16 + 1, sys.maxsize)

    def _land(self) -> None:
        """Waits for the step in flight, if there is one. This is a step's only sync with the device."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        picks = iter(step.picks.wait())
        for chunk in step.chunks:
            self._hand_out(chunk, picks)
        self._scheduler.drop_finished()

    def _hand_out(self, chunk: Chunk, picks: Iterator[Pick]) -> None:
        """Takes as many of the picks as the chunk has rows."""
        entry, sequence = chunk.entry, chunk.entry.sequence
        entry.awaited_row = None
        if not chunk.samples:
            if sequence.vet(next(picks)):
                self._scheduler.publish(entry, chunk.stop)
            return
        sequence.accept(next(picks))
        if chunk.draft:
            self._check_draft(entry, chunk.draft, list(islice(picks, len(chunk.draft))))
        if not sequence.failed:
            self._scheduler.publish(entry, len(sequence.tokens) - 1)

    def _check_draft(self, entry: Entry, draft: tuple[int, ...], picks: list[Pick]) -> None:
        """The pick after a drafted token counts only if that token is the one that was picked before it."""
        for guess, pick in zip(draft, picks, strict=True):
            if entry.sequence.done or guess != entry.sequence.tokens[-1]:
                break
            entry.sequence.accept(pick)
            entry.computed += 1
            self._accepted += 1
        self._drafted += len(draft)

    def _recover(self, error: Exception, chunks: list[Chunk]) -> None:
        """Nothing has been counted as computed, so a step that ran out of memory is planned again, halved."""
        if faults.is_out_of_memory(error) and self._most_tokens > 1:
            self._most_tokens = max(sum(chunk.stop - chunk.start for chunk in chunks) // 2, 1)
        else:
            self._most_tokens = sys.maxsize
            failure = faults.step_failure(error)
            for chunk in chunks:
                chunk.entry.sequence.fail(failure)
        self._scheduler.abandon(chunks)
        faults.recover_device()


def _rows(chunks: list[Chunk]) -> list[Row]:
    rows = []
    for chunk in chunks:
        sequence = chunk.entry.sequence
        # In the middle of a prompt, a row is picked only to see that the logits are numbers.
        rows.append(sequence.row() if chunk.samples else GREEDY)
        if chunk.draft:
            rows += [sequence.row(chunk.draft[: ahead + 1]) for ahead in range(len(chunk.draft))]
    return rows


def pack(chunks: list[Chunk]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    starts = [0]
    for chunk in chunks:
        entry = chunk.entry
        if entry.awaited_row is not None:  # all its other tokens are computed, and it has no draft
            logit_rows.append(len(tokens))
            tokens.append(-1 - entry.awaited_row)
            positions.append(chunk.start)
        else:
            tokens += entry.sequence.tokens[chunk.start : chunk.stop]
            logit_rows += range(len(tokens) - 1, len(tokens) + len(chunk.draft))
            tokens += chunk.draft
            positions += range(chunk.start, chunk.stop + len(chunk.draft))
        starts.append(len(tokens))
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        starts=np.array(starts, np.int32),
        page_table=_page_table(chunks),
        logit_rows=np.array(logit_rows, np.int32),
        states=_states(chunks, starts) if chunks[0].entry.states else None,
        lengths=np.array([chunk.entry.length for chunk in chunks], np.int32),
    )


def _page_table(chunks: list[Chunk]) -> Ints:
    rows = [chunk.entry.pages.tobytes() for chunk in chunks]
    size = max(map(len, rows))
    table = bytearray().join([row.ljust(size, b"\0") for row in rows])
    return np.frombuffer(table, np.int32).reshape(len(rows), -1)


def _states(chunks: list[Chunk], starts: list[int]) -> States:
    writes = np.full(starts[-1], NO_STATE, np.int32)
    for chunk, first in zip(chunks, starts, strict=False):
        for position, slot in chunk.writes.items():
            writes[first + position - chunk.start - 1] = slot
    return States(np.array([chunk.read for chunk in chunks], np.int32), writes)
