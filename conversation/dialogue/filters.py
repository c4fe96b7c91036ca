"""The steps between generated text and a reply.

Each takes text in pieces of any size and holds back what the next piece could change, so that the result
never depends on how the text was split into tokens. With `last`, it lets go of what it holds.
"""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum

from conversation.dialogue.text import LINE_ENDS

_SENTENCE_ENDS = tuple(".!?…。！？")
_AFTER_SENTENCE = " \t\"'”’)]*_"


class Place(IntEnum):
    """Where a stop counts. Each place is also all those before it."""

    ANYWHERE = 0
    SENTENCE_START = 1
    LINE_START = 2


_MID_SENTENCE = "a"
_STAND_INS = {Place.ANYWHERE: _MID_SENTENCE, Place.SENTENCE_START: ".", Place.LINE_START: "\n"}


def _place_after(text: str) -> Place:
    if text.rstrip(" \t")[-1] in LINE_ENDS:
        return Place.LINE_START
    return Place.SENTENCE_START if text.rstrip(_AFTER_SENTENCE).endswith(_SENTENCE_ENDS) else Place.ANYWHERE


class StopFilter:
    """Ends the text at the first stop to be completed."""

    def __init__(self, stops: Mapping[str, Place], *, keep_stop: bool = False, begun: str = "") -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._initials = re.compile("|".join({re.escape(stop[0]) for stop in stops}) or "(?!)")
        self._held = ""
        # It stands in for all the text that was let through.
        self._before = _STAND_INS[_place_after(f"\n{begun[-64:]}")]
        self.stopped = False

    def feed(self, piece: str, last: bool) -> str:
        if not self._held and piece[-1:].isalnum() and not self._initials.search(piece):  # most tokens
            self._before = _MID_SENTENCE
            return piece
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
    """Removes white space from both ends, or with `keep_leading` from the end only."""

    def __init__(self, *, keep_leading: bool = False) -> None:
        self._held: str | None = "" if keep_leading else None  # None while leading space is dropped

    def feed(self, piece: str) -> str:
        if self._held == "" and not piece[-1:].isspace():  # most tokens
            return piece
        text = piece.lstrip() if self._held is None else self._held + piece
        body = text.rstrip()
        if text:
            self._held = text[len(body) :]
        return body
