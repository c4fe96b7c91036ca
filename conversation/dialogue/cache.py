"""Remembers work done on a text, since each turn of a chat brings all the earlier ones again."""

from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ENTRY_OVERHEAD = 64


class TextCache(Generic[Value]):
    """Holds texts of about `characters` in all, and forgets the half that has gone unused longest.

    It takes no lock: a race between threads can only lose an entry, or miscount one.
    """

    def __init__(self, compute: Callable[[str], Value], characters: int) -> None:
        self._compute = compute
        self._half = characters // 2
        self._recent: dict[str, Value] = {}
        self._older: dict[str, Value] = {}
        self._size = 0

    def __call__(self, text: str) -> Value:
        if (value := self._recent.get(text)) is not None:
            return value
        if (value := self._older.get(text)) is None:
            value = self._compute(text)
        size = len(text) + _ENTRY_OVERHEAD
        if size <= self._half // 8:
            if self._size + size > self._half:
                self._older, self._recent, self._size = self._recent, {}, 0
            self._recent[text] = value
            self._size += size
        return value
