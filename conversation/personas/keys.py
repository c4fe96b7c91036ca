"""Looks for lore keys in text, within a time limit."""

import time
from collections.abc import Sequence
from functools import cached_property

import regex

from conversation.personas import patterns
from conversation.personas.macros import Macros

_SECONDS = 0.25
_PATTERN_SECONDS = 0.05
_LONGEST_PASSAGE = 32_000
# A letter or digit of a script that puts spaces between its words.
_SPACED = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]]"
_WORD_START = regex.compile(rf"(?<!{_SPACED})(?={_SPACED})", regex.VERSION1)


def _marked(text: str) -> str:
    """With a mark before each word, a plain search finds `art` in `artist` and not in `start`."""
    return _WORD_START.sub("\0", " ".join(text.split()))


class Passage:
    """The end of some texts, ready to be searched."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.text = "\n".join(texts)[-_LONGEST_PASSAGE:]

    @cached_property
    def marked(self) -> str:
        return _marked(self.text)

    @cached_property
    def folded(self) -> str:
        return self.marked.casefold()


class KeySearch:
    """Serves one prompt. Its clock is the thread's own, so a busy machine changes no result."""

    def __init__(self, macros: Macros) -> None:
        self._macros = macros
        self._deadline = time.thread_time() + _SECONDS
        self._slow: set[str] = set()
        self.gave_up = False

    def out_of_time(self) -> bool:
        late = time.thread_time() > self._deadline
        self.gave_up |= late
        return late

    def finds(self, keys: Sequence[str], case_sensitive: bool, passages: Sequence[Passage]) -> bool:
        for key in keys:
            if self.out_of_time():
                return False
            if patterns.is_pattern(key):
                if any(self._matches(key, passage) for passage in passages):
                    return True
            elif (words := _marked(self._macros.fill(key))) and any(
                words in passage.marked if case_sensitive else words.casefold() in passage.folded
                for passage in passages
            ):
                return True
        return False

    def _matches(self, key: str, passage: Passage) -> bool:
        if key in self._slow or not (pattern := patterns.compiled(key)):
            return False
        try:
            return pattern.search(passage.text, timeout=_PATTERN_SECONDS) is not None
        except (TimeoutError, MemoryError):
            self._slow.add(key)
            self.gave_up = True
            return False
