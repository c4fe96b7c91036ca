"""Holds a reply's deltas until its guards let them through. What is never shown takes its tokens with it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from conversation.types import Delta


class Guard(Protocol):
    """Reads a text in pieces. Its first `safe` characters may be shown, and once `ended`, no more may."""

    safe: int
    ended: bool

    def feed(self, piece: str, last: bool) -> None: ...


class Gate:
    def __init__(self, guards: Sequence[Guard], reasoning_guard: Guard | None = None) -> None:
        """A `reasoning_guard` that ends hides the rest of the reasoning, and the reply goes on."""
        self._guards, self._reasoning_guard = guards, reasoning_guard
        self._held: deque[tuple[Delta, int, int]] = deque()  # each with where its text and reasoning end
        self._text_length = self._reasoning_length = 0
        self._thinking = False
        self.ended_by: Guard | None = None

    def feed(self, delta: Delta, last: bool) -> list[Delta]:
        """The deltas that may now be shown."""
        if self._reasoning_guard and (delta.reasoning or self._thinking):
            delta = self._read_reasoning(self._reasoning_guard, delta, last)
        text, held = delta.text, self._held
        self._text_length = safe = self._text_length + len(text)
        if text or delta.token or delta.reasoning:
            held.append((delta, safe, self._reasoning_length))
        for guard in self._guards:
            guard.feed(text, last)
            if guard.ended:
                return self._end(text, last, guard)
            if guard.safe < safe:
                safe = guard.safe
        if len(held) == 1 and text and not delta.reasoning:  # most tokens
            return [held.pop()[0]] if safe == self._text_length else []
        return self._release(safe, last)

    def _read_reasoning(self, guard: Guard, delta: Delta, last: bool) -> Delta:
        self._thinking = not delta.text
        if not guard.ended:
            self._reasoning_length += len(delta.reasoning)
            guard.feed(delta.reasoning, last or not self._thinking)
        if not guard.ended:
            return delta
        self._held = deque(entry for entry in self._held if entry[0].text)
        self._reasoning_length = guard.safe
        return Delta(delta.index, delta.text)

    def _release(self, safe: int, last: bool) -> list[Delta]:
        thought = self._reasoning_guard.safe if self._reasoning_guard else self._reasoning_length
        count = 0
        for number, (delta, text_end, reasoning_end) in enumerate(self._held, 1):
            if text_end > safe or (delta.reasoning and reasoning_end > thought):
                break
            # A token with no text yet may have some later, so where there is a screen it waits for that.
            if delta.text or delta.reasoning or last or not self._reasoning_guard:
                count = number
        return [self._held.popleft()[0] for _ in range(count)]

    def _end(self, piece: str, last: bool, first: Guard) -> list[Delta]:
        """Each other guard still has its say on what it holds. The earliest cut wins."""
        position = self._guards.index(first)
        for number, guard in enumerate(self._guards):
            if number > position or (number < position and not last):
                guard.feed(piece if number > position else "", True)
        self.ended_by = min((guard for guard in self._guards if guard.ended), key=lambda guard: guard.safe)
        shown = self._release(self.ended_by.safe, last=False)
        if self._held:
            delta, end, _ = next((entry for entry in self._held if entry[0].text), self._held[0])
            if start := delta.text[: max(self.ended_by.safe - end + len(delta.text), 0)].rstrip():
                shown.append(replace(delta, text=start, token=None))
        return shown
