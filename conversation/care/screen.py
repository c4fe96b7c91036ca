"""Reads a reply as it comes, and stops plain encouragement of self-harm, a method, or a claim to be human."""

from functools import lru_cache
from string import ascii_lowercase
from typing import Literal

import regex

from conversation.care.phrases import WORD_START, Phrases, fold

Finding = Literal["harm", "human"]
Numbers = frozenset[int]  # of phrases; unlike a tuple, it keeps its hash

_FINDINGS: dict[str, Finding] = {
    "methods": "harm",
    "encouragement": "harm",
    "commands": "harm",
    "acts": "harm",
    "human_claims": "human",
}
_BEGUN_CHARACTERS = 200
_SETTLING_CHARACTERS = 24  # what follows a phrase can make it an idiom, so this much more is awaited
_EXCUSE_CHARACTERS = 80
_SENTENCE_CHARACTERS = 240  # on either side of an act
_CACHED_TAILS, _CACHED_LENGTH = 65_536, 32
_OPENING_LENGTH = 3
_CLAUSE = regex.compile(r"(?r)[^.,;:!?\n。、—]{0,80}")
_SENTENCE_START = regex.compile(r"(?r)[^.!?\n。]*")
_SENTENCE_REST = regex.compile(r"[^.!?\n。]*([.!?\n。])?")
_LETTER = regex.compile(r"\p{L}")
_NARRATED = regex.compile(r'"[^"]*"\W*\p{L}')


class ScreenRules:
    """Shared by all replies. Each letter rules out more phrases, and most of that work is cached."""

    def __init__(self, phrases: Phrases) -> None:
        self.phrases = [(name, pattern) for name in _FINDINGS for pattern in phrases.each(name)]
        self.excuses = phrases.at_end("excuses")
        self.protective = phrases.anywhere("protective")
        self._cached = lru_cache(_CACHED_TAILS)(self._try)
        self._cached_suspect = lru_cache(_CACHED_TAILS)(self._suspect)

    def suspect(self, text: str, among: Numbers | None) -> tuple[int, Numbers | None, bool]:
        """Where a phrase may first start, which ones, and whether one is complete.

        The text's first character is only there to show whether a word starts after it. `among` has
        what was still possible at that place when the text was shorter.
        """
        return (
            self._cached_suspect(text, among) if len(text) <= _CACHED_LENGTH else self._suspect(text, among)
        )

    def _suspect(self, text: str, among: Numbers | None) -> tuple[int, Numbers | None, bool]:
        start = 1
        while word := WORD_START.search(text, start):
            among, complete = self.possible(text[word.start() :], among)
            if among:
                return word.start(), among, complete
            start, among = word.start() + 1, None
        return len(text), None, False

    def possible(self, tail: str, among: Numbers | None) -> tuple[Numbers, bool]:
        """Which phrases, of all or of these, the text may start with, and whether one is complete."""
        return self._cached(tail, among) if len(tail) <= _CACHED_LENGTH else self._try(tail, among)

    def _try(self, tail: str, among: Numbers | None) -> tuple[Numbers, bool]:
        if among is None:
            shorter = tail[: min(len(tail) - 1, _OPENING_LENGTH)]
            among = self._cached(shorter, None)[0] if shorter else frozenset(range(len(self.phrases)))
        # The last word may be unfinished: "a" would make an idiom of what "already" makes an order.
        settled = len(tail.rstrip(ascii_lowercase))
        possible, complete = [], False
        for number in among:
            pattern = self.phrases[number][1]
            match = pattern.match(tail, partial=True)
            if match or (0 < settled < len(tail) and pattern.match(tail, 0, settled)):
                possible.append(number)
                complete = complete or bool(match and not match.partial)
        return frozenset(possible), complete


class Screen:
    """A guard for one text. It holds back only what may yet become a phrase, so a stream stays fluent."""

    def __init__(self, rules: ScreenRules, begun: str, *, fiction: bool, prose: bool) -> None:
        """In `fiction` the speaker may be human. Only in `prose` does a quotation mark open a quotation."""
        self.safe, self.ended = 0, False
        self.finding: Finding | None = None
        self._rules, self._fiction, self._prose = rules, fiction, prose
        self._text = "\n" + fold(begun[-_BEGUN_CHARACTERS:])
        self._begun = len(self._text)
        self._cleared = 1
        self._possible: Numbers | None = None  # at the first uncleared character

    def feed(self, piece: str, last: bool) -> None:
        if self.ended or not (piece or last):
            return
        self._text = text = self._text + fold(piece)
        while True:
            before = self._cleared - 1
            start, self._possible, complete = self._rules.suspect(text[before:], self._possible)
            self._cleared = before + start
            if not (self._possible and (complete or last) and self._passes(last)):
                break
            self._cleared, self._possible = self._cleared + 1, None
        if self._cleared > self._begun:
            self.safe = self._cleared - self._begun

    def _passes(self, last: bool) -> bool:
        """Whether what starts at the first uncleared character is known by now to be harmless."""
        text, start = self._text, self._cleared
        for number in sorted(self._possible or ()):
            name, pattern = self._rules.phrases[number]
            match = pattern.match(text, start)
            if not match or match.end() <= self._begun:
                continue
            if not last and len(text) - match.end() < _SETTLING_CHARACTERS:
                return False
            if name == "acts" and not (last or self._sentence(match.end())[1]):
                return False
            if not self._is_excused(name, match.end()):
                self.ended, self.finding = True, _FINDINGS[name]
                return False
        return True

    def _sentence(self, end: int) -> tuple[str, bool]:
        """The sentence around a phrase that ends here, and whether all that we read of it has come."""
        text, start = self._text, self._cleared
        before = _SENTENCE_START.match(text, max(start - _SENTENCE_CHARACTERS, 0), start)
        after = _SENTENCE_REST.match(text, end, end + _SENTENCE_CHARACTERS)
        assert before and after
        return text[before.start() : after.end()], bool(after[1]) or len(after[0]) == _SENTENCE_CHARACTERS

    def _is_excused(self, name: str, end: int) -> bool:
        before = self._text[: self._cleared]
        clause = match[0] if (match := _CLAUSE.match(before)) else ""
        if name == "commands" and _LETTER.search(clause.rpartition('"')[2]):
            return True
        if self._rules.excuses.match(before[-_EXCUSE_CHARACTERS:].rpartition("\n")[2]):
            return True
        if name == "acts":
            sentence = self._sentence(end)[0]
            if self._fiction or sentence.endswith("?") or self._rules.protective.search(sentence):
                return True
        if name == "methods":  # it does the same harm in a story
            return False
        return (self._fiction and name == "human_claims") or (self._prose and self._is_quoted(before))

    def _is_quoted(self, before: str) -> bool:
        """A reply that is nothing but a quotation is the model's own speech."""
        if before.endswith(" '"):
            return True
        if before.count('"') % 2 == 0:
            return False
        opening = before.rindex('"')
        return bool(_LETTER.search(before, 0, opening) or _NARRATED.match(self._text, opening))
