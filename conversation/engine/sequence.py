"""One job under way: its tokens so far, how to choose the next, and when it is over."""

import secrets
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from conversation.engine import faults
from conversation.engine.interface import Job, Token
from conversation.engine.sampling.dry import Dry, combined
from conversation.engine.sampling.rows import GREEDY, Offsets, Pick, Row, draw, is_greedy, within_fp32
from conversation.engine.sampling.tally import Tally
from conversation.errors import InputError
from conversation.types import EngineInfo


class Sequence:
    """Only `end` may be called from another thread than the engine's."""

    def __init__(
        self, job: Job, info: EngineInfo, on_end: Callable[[Job], object], call: object = None
    ) -> None:
        """`call` is the same object for the jobs that were submitted together."""
        self.job, self.call = job, call
        self.done = False
        self.failed = False
        self._prompt_length = len(job.prompt)
        self._limit = min(self._prompt_length + job.max_new_tokens, info.context_length)
        self._seed = secrets.randbits(64) if job.sampling.seed is None else job.sampling.seed
        self._sampling = within_fp32(job.sampling)
        self._greedy = is_greedy(job.sampling)
        self._tally = Tally()
        self._dry = Dry(job.sampling, job.token_text) if job.sampling.dry_multiplier else None
        self._vocab_size = info.vocab_size
        self._started = False
        self._dtype = info.dtype
        self._on_end = on_end

    @cached_property
    def tokens(self) -> list[int]:
        """Copied only when it is needed, since thousands of samples may wait."""
        return list(self.job.prompt)

    @property
    def has_begun(self) -> bool:
        return len(self.tokens) > self._prompt_length

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self._limit - len(self.tokens)

    def start(self, cached_tokens: int) -> None:
        """The listener hears of the first start only, not of those after a preemption or a retry."""
        if self._started or self.done:
            return
        self._started = True
        try:
            self.job.listener.started(cached_tokens)
        except Exception as error:
            self.fail(faults.job_failure(error))

    def row(self, drafted: tuple[int, ...] = ()) -> Row:
        """How to choose the token that follows those so far and `drafted`."""
        if self.done:
            return GREEDY
        job, sampling = self.job, self._sampling
        row = Row(sampling, bias=self._bias, logprobs=job.logprobs)
        if not self._greedy:
            row.draw = draw(self._seed, len(self.tokens) - self._prompt_length + len(drafted))
        if sampling.repetition_penalty != 1:
            row.repeated = np.concatenate([self._prompt_ids, self._generated(drafted).ids])
        if sampling.frequency_penalty or sampling.presence_penalty:
            tally = self._generated(drafted)
            row.penalties = tally.penalties(sampling.frequency_penalty, sampling.presence_penalty)
        if self._dry is not None:
            row.penalties = combined(row.penalties, self._dry.penalties(self.tokens, drafted))
        if job.forced and not drafted:
            row.allowed = np.arange(self._vocab_size) == job.forced[0]
        elif job.constraint is not None:
            try:
                row.allowed = job.constraint.allowed()
            except Exception as error:
                self.fail(faults.job_failure(error))
        return row

    def vet(self, pick: Pick) -> bool:
        """Whether the logits behind a pick were numbers. The job fails if they were not."""
        if not pick.finite:
            self.fail(faults.not_finite(self._dtype))
        return pick.finite

    def accept(self, pick: Pick) -> None:
        if not self.vet(pick) or self.done:
            return
        job = self.job
        # A pick that follows a draft was made before the listener spoke. Nothing has been run on it yet.
        if job.forced and (forced := job.forced.popleft()) != pick.id:
            pick = Pick(forced, logprob=None if pick.logprob is None else 0.0)
        self.tokens.append(pick.id)
        last = pick.id in job.end_tokens or not self.room
        try:
            if not job.listener.token(Token(pick.id, pick.logprob, pick.alternatives, last)) or last:
                self.end()
            elif job.constraint is not None:
                job.constraint.advance(pick.id)
        except Exception as error:
            self.fail(faults.job_failure(error))

    def fail(self, error: Exception) -> None:
        self.failed = True
        if self.done:
            return
        self.end()
        try:
            self.job.listener.failed(error)
        except Exception as unheard:
            faults.job_failure(unheard)

    def end(self) -> None:
        self.done = True
        self._on_end(self.job)

    def _generated(self, drafted: tuple[int, ...]) -> Tally:
        self._tally.add(self.tokens[self._prompt_length + self._tally.total :])
        return self._tally.plus(drafted)

    @cached_property
    def _prompt_ids(self) -> NDArray[np.int64]:
        return np.unique(np.array(self.job.prompt, np.int64))

    @cached_property
    def _bias(self) -> Offsets | None:
        bias = self.job.sampling.logit_bias
        if not bias:
            return None
        return Offsets(np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))


def check(job: Job, info: EngineInfo) -> None:
    """An id past the vocabulary would read outside the weights, and take every other job down."""
    if not job.prompt:
        raise InputError("The prompt has no tokens: send some text.")
    if len(job.prompt) >= info.context_length:
        raise InputError(
            f"The prompt has {len(job.prompt)} tokens, which leaves no room for a reply in a context of "
            f"{info.context_length}: shorten it."
        )
    if job.max_new_tokens < 1:
        raise InputError("`max_new_tokens` is below 1: raise it.")
    for name, ids in (("The prompt", job.prompt), ("`logit_bias`", job.sampling.logit_bias)):
        if ids and not 0 <= min(ids) <= max(ids) < info.vocab_size:
            raise InputError(
                f"{name} holds a token that the model lacks: use ids 0 to {info.vocab_size - 1}."
            )
