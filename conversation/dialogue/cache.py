"""Remembers work done on a text, since each turn of a chat brings all the earlier ones again."""

import secrets
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ENTRY_OVERHEAD = 64
_SALT = secrets.token_hex(8)  # so that nobody can work out two texts with one key


class TextCache(Generic[Value]):
    """Holds results for texts of about `characters` in all, and forgets the half that was used least lately.

    It keeps a hash of each text, not the text. It takes no lock: a race can only lose or miscount an entry.
    """

    def __init__(self, compute: Callable[[str], Value], characters: int) -> None:
        self._compute = compute
        self._half = characters // 2
        self._recent: dict[int, Value] = {}
        self._older: dict[int, Value] = {}
        self._size = 0

    def __call__(self, text: str) -> Value:
        key = hash(_SALT + text)
        if (value := self._recent.get(key)) is not None:
            return value
        if (value := self._older.get(key)) is None:
            value = self._compute(text)
        size = len(text) + _ENTRY_OVERHEAD
        if size <= self._half // 8:
            if self._size + size > self._half:
                self._older, self._recent, self._size = self._recent, {}, 0
            self._recent[key] = value
            self._size += size
        return value
