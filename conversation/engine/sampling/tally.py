"""How often each token has come, kept up as a reply grows so that penalties cost no recount."""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from conversation.engine.sampling.rows import Offsets


class Tally:
    def __init__(self) -> None:
        self.total = 0
        self._slots: dict[int, int] = {}
        self._ids = array("q")
        self._counts = array("f")

    @property
    def ids(self) -> NDArray[np.int64]:
        return np.array(self._ids)

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            slot = self._slots.setdefault(token, len(self._ids))
            if slot == len(self._ids):
                self._ids.append(token)
                self._counts.append(0)
            self._counts[slot] += 1
            self.total += 1

    def plus(self, tokens: tuple[int, ...]) -> "Tally":
        """Leaves this one as it is."""
        if not tokens:
            return self
        copy = Tally()
        copy.total, copy._slots = self.total, self._slots.copy()
        copy._ids, copy._counts = self._ids[:], self._counts[:]
        copy.add(tokens)
        return copy

    def penalties(self, frequency: float, presence: float) -> Offsets:
        return Offsets(self.ids, np.array(self._counts) * -frequency - presence)
