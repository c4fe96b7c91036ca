"""Holds a reply's deltas until its guards let them through. What is never shown takes its tokens with it."""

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
        self._held: list[tuple[Delta, int, int]] = []  # each with where its text and reasoning end
        self._text_length = self._reasoning_length = 0
        self._thinking = False
        self.ended_by: Guard | None = None

    def feed(self, delta: Delta, last: bool) -> list[Delta]:
        """The deltas that may now be shown."""
        if self._reasoning_guard and (delta.reasoning or self._thinking):
            delta = self._read_reasoning(self._reasoning_guard, delta, last)
        text = delta.text
        self._text_length = safe = self._text_length + len(text)
        if text or delta.token or delta.reasoning:
            self._held.append((delta, safe, self._reasoning_length))
        for guard in self._guards:
            guard.feed(text, last)
            if guard.ended:
                return self._end(text, last, guard)
            if guard.safe < safe:
                safe = guard.safe
        return self._release(safe, last)

    def _read_reasoning(self, guard: Guard, delta: Delta, last: bool) -> Delta:
        self._thinking = not delta.text
        if not guard.ended:
            self._reasoning_length += len(delta.reasoning)
            guard.feed(delta.reasoning, last or not self._thinking)
        if not guard.ended:
            return delta
        self._held = [entry for entry in self._held if entry[0].text]
        self._reasoning_length = guard.safe
        return Delta(delta.index, delta.text)

    def _release(self, safe: int, last: bool) -> list[Delta]:
        screen, shown, count = self._reasoning_guard, [], 0
        for delta, text_end, reasoning_end in self._held:
            if text_end > safe or (delta.reasoning and screen and reasoning_end > screen.safe):
                break
            shown.append(delta)
            # A token with no text yet may have some later, so where there is a screen it waits for that.
            if delta.text or delta.reasoning or last or not screen:
                count = len(shown)
        del self._held[:count], shown[count:]
        return shown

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
