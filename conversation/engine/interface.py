"""Ids in, tokens out: what both engines offer."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from conversation.types import EngineInfo, Sampling


@dataclass(frozen=True)
class EngineOptions:
    """The settings of the same names."""

    engine: Literal["auto", "fused", "transformers"] = "auto"
    quantization: Literal["int8", "none"] = "int8"
    kernels: Literal["auto", "torch"] = "auto"
    max_batch: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    speculation: bool = True
    threads: int | None = None


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes three times as long to make
class Token:
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    last: bool = False  # an end token, or the last that the job or the context has room for


class Listener(Protocol):
    """Hears of one job, on the engine's thread, so it must never block."""

    def started(self, cached_tokens: int) -> None:
        """Called once, before the first token."""

    def token(self, token: Token) -> bool:
        """Return False to end the job here."""

    def failed(self, error: Exception) -> None:
        """The job is over, and no token follows."""


class Constraint(Protocol):
    """Limits which token may come next."""

    @property
    def lagging(self) -> bool:
        """Whether `allowed` would hold a step up, so that the step had better go on without this job."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """One flag for each token of the model's vocabulary, or None while all are allowed."""

    def advance(self, token: int) -> None: ...


@dataclass(eq=False)
class Job:
    """One sample of one prompt."""

    prompt: Sequence[int]
    max_new_tokens: int
    listener: Listener
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    constraint: Constraint | None = None
    cache_salt: str = ""
    shared_prefixes: tuple[int, ...] = ()  # lengths up to which later prompts are likely to be the same
    token_text: Callable[[int], str] = lambda token: ""  # for DRY, whose sequence breakers are text
    forced: deque[int] = field(
        default_factory=deque
    )  # tokens that the listener wants next, whatever is likely
    key_name: str = ""  # seats are shared fairly among these, and then among the calls of each
    # Jobs with different owners share no more of the cache than their first `public_tokens`.
    owner: str = ""
    public_tokens: int = 0


@dataclass(frozen=True)
class EngineStats:
    waiting: int = 0
    running: int = 0
    pages_in_use: int = 0
    pages: int = 0
    steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Engine(Protocol):
    """Every method is safe to call from any thread."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def alive(self) -> bool: ...

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs together and return at once. Raises EngineError if the engine has stopped."""

    def cancel(self, job: Job) -> None:
        """Drop a job at the next step. Its listener may hear one more token, and then nothing."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...
