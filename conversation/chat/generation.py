"""Carries the events of running replies from the engine's thread to their caller."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from conversation.answer_size import answer_bytes, check_answer
from conversation.engine.interface import Engine, Job
from conversation.errors import EngineError, LimitError
from conversation.settings import Limits
from conversation.types import CareVerdict, Event, Reply


class Generation:
    """The replies to one call. If one fails, the others are dropped and the caller gets the error.

    It has one reader, who iterates, or calls `replies`, or calls `take` when notified. Any thread may cancel.
    """

    def __init__(
        self, replies: int, verdicts: Sequence[CareVerdict] = (), limits: Limits | None = None
    ) -> None:
        self._limits = limits or Limits()
        self.size = 0  # of the answer so far, in bytes
        self._lock = threading.Lock()
        self.verdicts = verdicts
        self._opening: Sequence[Event] = verdicts
        self._events: list[Event] = []
        self._unfinished = replies
        self._failure: Exception | None = None
        self._cancelled = False
        self._callback: Callable[[], object] | None = None
        self._every_token = False
        self._engine: Engine | None = None
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()  # weak, so that a finished job is freed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        """Care's verdicts come at once, for a reader who stops before the first token."""
        opening, self._opening = self._opening, ()
        with self:
            yield from opening
            yield from self._follow(every_token=True)

    def replies(self) -> list[Reply]:
        """Wait for them all."""
        replies = [event for event in self._follow(every_token=False) if isinstance(event, Reply)]
        if self._cancelled:
            raise EngineError("The reply was cancelled before it was finished.")
        return sorted(replies, key=lambda reply: reply.index)

    @property
    def over(self) -> bool:
        """Whether the engine has no more to do for it."""
        return not self._unfinished

    @property
    def done(self) -> bool:
        """Whether no more is to come. Read it before `take`: if it is true, that take is the last."""
        with self._lock:
            return not self._unfinished and self._failure is None

    def notify(self, callback: Callable[[], object], *, every_token: bool) -> None:
        """Have `callback` called, from any thread, when there is something to take. It must not block."""
        with self._lock:
            self._callback, self._every_token = callback, every_token
            waiting = not self._unfinished or any(
                every_token or type(event) is Reply for event in self._events
            )
        if waiting:
            callback()

    def take(self) -> list[Event]:
        """The events so far, led by care's verdicts. A failure is raised once those before it are taken."""
        with self._lock:
            events, self._events, failure = self._events, [], self._failure
            if failure and not events:
                self._failure = None
                raise failure
            if events:
                events, self._opening = [*self._opening, *events], ()
        if failure:
            self._wake()
        return events

    def cancel(self) -> None:
        self._stop(None)

    def run(self, engine: Engine, jobs: Sequence[Job]) -> None:
        self._engine, self._jobs = engine, weakref.WeakSet(jobs)
        engine.submit(jobs)

    def put(self, *events: Event) -> bool:
        """Add events, of which only the last may be a Reply. Returns whether anybody still wants them."""
        finished = type(events[-1]) is Reply
        try:
            with self._lock:
                if not self._unfinished:
                    return False
                for event in events:
                    self.size += answer_bytes(event)
                check_answer(self.size, self._limits)
                # A reader who has not yet taken the last events has been woken already.
                wake = finished or (self._every_token and not self._events)
                if self._every_token or self._callback is None:
                    self._events += events
                elif finished:
                    self._events.append(events[-1])
                self._unfinished -= finished
        except LimitError as error:
            self.fail(error.with_traceback(None))
            return False
        if wake:
            self._wake()
        return True

    def fail(self, error: Exception) -> None:
        self._stop(error)

    def _stop(self, failure: Exception | None) -> None:
        with self._lock:
            if not self._unfinished:
                return
            self._unfinished, self._failure, self._cancelled = 0, failure, failure is None
            jobs = list(self._jobs)
        if self._engine is not None:
            for job in jobs:
                self._engine.cancel(job)
        self._wake()

    def _wake(self) -> None:
        if self._callback is not None:
            self._callback()

    def _follow(self, *, every_token: bool) -> Iterator[Event]:
        ready = threading.Event()
        self.notify(ready.set, every_token=every_token)
        done = False
        with self:
            while not done:
                ready.wait()
                ready.clear()
                done = self.done
                yield from self.take()
