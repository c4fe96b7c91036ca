"""Carries news from the engine's thread to the event loop, in few wake-ups.

Each wake-up takes the interpreter's lock, and on a CPU a core, from the engine. So tokens in mid-stream are
collected on a beat, for all streams together. A first token and an ending go at once.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

# A beat costs a write for each stream, so it slows as streams are added.
_SECONDS_A_STREAM, _SLOWEST_BEAT_SECONDS = 0.075, 0.15


class Wakeups:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[Callable[[], None], None] = {}
        self._beating = False
        self._hurried = False

    def call(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None], *, urgent: bool) -> None:
        """From any thread. A callback that is already pending runs only once."""
        with self._lock:
            self._pending[callback] = None
            hurry, start = urgent and not self._hurried, not urgent and not self._beating
            self._hurried |= hurry
            self._beating |= start
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            if hurry:
                loop.call_soon_threadsafe(self._run_pending)
            elif start:
                loop.call_soon_threadsafe(self._beat, loop)

    def _beat(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            streams = len(self._pending)
            self._beating = streams > 0
        if streams:
            loop.call_later(min(streams * _SECONDS_A_STREAM, _SLOWEST_BEAT_SECONDS), self._beat, loop)
            self._run_pending()

    def _run_pending(self) -> None:
        with self._lock:
            callbacks, self._pending, self._hurried = self._pending, {}, False
        for callback in callbacks:
            callback()
