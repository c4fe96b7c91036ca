"""The steps between generated text and a reply.

Each takes text in pieces of any size and holds back what the next piece could change, so that the result
never depends on how the text was split into tokens. With `last`, it lets go of what it holds.
"""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum

from conversation.dialogue.text import LINE_ENDS

THINK, END_THINK = "<think>", "</think>"
_TAG = re.compile(f"({THINK}|{END_THINK})")
_SENTENCE_ENDS = tuple(".!?…。！？")
_AFTER_SENTENCE = " \t\"'”’)]*_"


class Place(IntEnum):
    """Where a stop counts. Each place is also all those before it."""

    ANYWHERE = 0
    SENTENCE_START = 1
    LINE_START = 2


_STAND_INS = {Place.ANYWHERE: "a", Place.SENTENCE_START: ".", Place.LINE_START: "\n"}


def _place_after(text: str) -> Place:
    if text.rstrip(" \t")[-1] in LINE_ENDS:
        return Place.LINE_START
    return Place.SENTENCE_START if text.rstrip(_AFTER_SENTENCE).endswith(_SENTENCE_ENDS) else Place.ANYWHERE


class StopFilter:
    """Ends the text at the first stop to be completed."""

    def __init__(self, stops: Mapping[str, Place], *, keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._initials = re.compile("|".join({re.escape(stop[0]) for stop in stops}) or "(?!)")
        self._held = ""
        self._before = "\n"  # stands in for all the text that was let through
        self.stopped = False

    def feed(self, piece: str, last: bool) -> str:
        text = self._held + piece
        complete, begun = [], len(text)
        for initial in self._initials.finditer(text):
            start = initial.start()
            rest = text[start:]
            for stop, place in self._stops.items():
                whole = rest.startswith(stop)
                if (whole or stop.startswith(rest)) and _place_after(self._before + text[:start]) >= place:
                    if whole:
                        complete.append((start + len(stop), start))
                    elif not last:
                        begun = min(begun, start)
        if complete:
            self.stopped = True
            end, start = min(complete)
            return text[: end if self._keep_stop else start]
        self._held = text[begun:]
        self._before = _STAND_INS[_place_after(self._before + text[:begun])]
        return text[:begun]


class OpeningLabelFilter:
    """Removes the model's own label from the very start."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = sorted(labels, key=len, reverse=True)
        self._held = ""

    def feed(self, piece: str, last: bool) -> str:
        if not self._labels:
            return piece
        text, self._held, space = self._held + piece, "", ""
        while True:
            rest = text.lstrip()
            space += text[: len(text) - len(rest)]
            if not last and any(label.startswith(rest) and label != rest for label in self._labels):
                self._held = rest
                return space
            label = next((label for label in self._labels if rest.startswith(label)), None)
            if label is None:
                self._labels = []
                return space + rest
            text = rest[len(label) :]


class StripFilter:
    """Removes white space from both ends."""

    def __init__(self) -> None:
        self._held: str | None = None  # None until there is text

    def feed(self, piece: str) -> str:
        text = piece.lstrip() if self._held is None else self._held + piece
        body = text.rstrip()
        if text:
            self._held = text[len(body) :]
        return body


class ReasoningFilter:
    """Parts `<think>…</think>` from the answer."""

    def __init__(self, *, thinking: bool) -> None:
        self._thinking = thinking
        self._answered = False
        self._skip_space = False  # or a stop string such as "\n" would end the answer before it began
        self._held = ""

    def feed(self, piece: str, last: bool) -> list[tuple[bool, str]]:
        """Runs of text, each with whether it is reasoning."""
        text, self._held = self._held + piece, ""
        start = text.rfind("<")
        tail = text[start:] if start >= 0 else ""
        unfinished = tail not in ("", THINK, END_THINK) and (
            THINK.startswith(tail) or END_THINK.startswith(tail)
        )
        if unfinished:
            text = text[:start]
        runs = [run for part in _TAG.split(text) if (run := self._run(part))]
        if unfinished and not last:
            self._held = tail
        elif unfinished and not self._thinking:
            runs.append((False, tail))
        return runs

    def _run(self, part: str) -> tuple[bool, str] | None:
        if part in (THINK, END_THINK):
            self._thinking, self._skip_space = part == THINK, not self._answered
            return None
        if not self._thinking:
            part = part.lstrip() if self._skip_space and not self._answered else part
            self._answered = self._answered or bool(part.strip())
        return (self._thinking, part) if part else None
