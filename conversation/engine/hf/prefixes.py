"""The KV caches of recent sequences, for prompts that begin as they did."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conversation.engine.hf import caches
from conversation.engine.hf.caches import Layers

_MOST_ENTRIES = 128  # each prompt is compared with them all


@dataclass(eq=False)
class _Entry:
    salt: str
    tokens: NDArray[np.int64]
    layers: Layers

    def shared(self, salt: str, tokens: NDArray[np.int64]) -> int:
        if salt != self.salt:
            return 0
        length = min(len(tokens), len(self.tokens))
        differences = np.flatnonzero(tokens[:length] != self.tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixStore:
    """Holds up to `capacity` tokens, and drops the least recently used sequence first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[_Entry] = []

    def find(self, salt: str, tokens: list[int]) -> tuple[int, Layers]:
        """How many of these tokens, from the first, are held, and their cache."""
        wanted = np.array(tokens, np.int64)
        lengths = [entry.shared(salt, wanted) for entry in self._entries]
        if not (length := max(lengths, default=0)):
            return 0, []
        entry = self._entries.pop(lengths.index(length))
        self._entries.append(entry)
        return length, caches.cut(entry.layers, slice(None), slice(length))

    def keep(self, salt: str, tokens: list[int], layers: Layers) -> None:
        if len(tokens) > self._capacity:
            return
        new = _Entry(salt, np.array(tokens, np.int64), layers)
        self._entries = [old for old in self._entries if old.shared(salt, new.tokens) < len(old.tokens)]
        self._entries = [*self._entries, new][-_MOST_ENTRIES:]
        while sum(len(entry.tokens) for entry in self._entries) > self._capacity:
            del self._entries[0]

    def clear(self) -> None:
        self._entries = []
