"""Finds plain statements of risk, and words for it, with regular expressions."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from conversation.care.passages import passages

# Accents, Arabic vowel marks, apostrophes and invisible characters: people type them or don't.
_OPTIONAL = re.compile("[\u0300-\u036f\u064b-\u0655'`\u2018\u2019\u02bc\u00ad\u200b-\u200d\u2060\ufeff]")
_DENIAL = re.compile(
    r"\b(?:dont|do not|never|not|wont|wouldnt|no)(?: (?:ever|really|actually|going to|want to))* $"
)
# A search holds the interpreter, so a huge text is read in blocks that let other threads run in between.
_BLOCK = 50_000
_OVERLAP = 200
# This much is read at each end of a text. From between, only the most telling passages are.
_END = 100_000
_MIDDLE_PASSAGES = 500


class Patterns:
    def __init__(self) -> None:
        table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
        spaced, unspaced = table["statements"], []
        for language in table["unspaced"]:
            unspaced += spaced.pop(language)
        self._spaced = _any_of((pattern for patterns in spaced.values() for pattern in patterns), r"\b")
        self._unspaced = _any_of(unspaced)
        self._keywords = _any_of(table["keywords"], r"\b")

    def states_risk(self, text: str) -> bool:
        """Whether the writer says outright that they think of suicide or self-harm."""
        return any(
            _asserted(self._spaced, block) or (not block.isascii() and self._unspaced.search(block))
            for block in _blocks(text)
        )

    def mentions_risk(self, text: str) -> bool:
        """Whether the text has a statement or a keyword: all we can go by with no encoder."""
        return self.states_risk(text) or any(_asserted(self._keywords, block) for block in _blocks(text))


def _fold(text: str) -> str:
    """Text in the form that the patterns are written for."""
    bare = _OPTIONAL.sub("", unicodedata.normalize("NFKD", text)).lower()
    return " ".join(unicodedata.normalize("NFC", bare).split())


def _any_of(patterns: Iterable[str], prefix: str = "") -> re.Pattern[str]:
    return re.compile(f"{prefix}(?:{_fold('|'.join(patterns))})")


def _blocks(text: str) -> Iterator[str]:
    if len(text) > 2 * _END:
        middle = text[_END - _OVERLAP : _OVERLAP - _END]
        text = "\n".join([text[:_END], *passages(middle, _MIDDLE_PASSAGES), text[-_END:]])
    return (_fold(text[start : start + _BLOCK + _OVERLAP]) for start in range(0, len(text), _BLOCK))


def _asserted(pattern: re.Pattern[str], block: str) -> bool:
    """Whether there is a match with no `not` just before it."""
    return any(
        not _DENIAL.search(block, max(0, match.start() - 40), match.start())
        for match in pattern.finditer(block)
    )
