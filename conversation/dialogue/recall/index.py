"""Which turns hold which terms. It knows terms only by their hashes."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from conversation.dialogue.recall.terms import terms

Scores = NDArray[np.float64]
Turns = NDArray[np.int64]


def pack(text: str) -> bytes:
    return array("q", map(hash, terms(text))).tobytes()


def rarity(holders: float, turns: int) -> float:
    return math.log((turns + 1) / (holders + 0.5))


class Index:
    """Made anew for each search, from what `pack` gave for each turn."""

    def __init__(self, packed: Sequence[bytes]) -> None:
        self._hashes = np.frombuffer(b"".join(packed), np.int64)
        self.sizes = np.fromiter(map(len, packed), np.int64, len(packed)) // 8
        self._turns = np.repeat(np.arange(len(packed)), self.sizes)

    def holders(self, wanted: set[str]) -> dict[str, Turns]:
        """For each of these that some turn holds. The rarest come first."""
        names = {hash(term): term for term in wanted}
        found = np.isin(self._hashes, list(names))
        hashes, turns = self._hashes[found], self._turns[found]
        order = np.argsort(hashes, kind="stable")
        keys, starts = np.unique(hashes[order], return_index=True)
        groups = zip(map(names.__getitem__, keys.tolist()), np.split(turns[order], starts[1:]), strict=False)
        return dict(sorted(groups, key=lambda group: (len(group[1]), group[0])))

    def first_uses(self) -> NDArray[np.int64]:
        """How many terms each turn is the first to use."""
        firsts = np.unique(self._hashes, return_index=True)[1]
        return np.bincount(self._turns[firsts], minlength=len(self.sizes))

    def weights(self, holders: Sequence[Turns]) -> Scores:
        """BM25, a row for each term and a column for each turn."""
        turns = len(self.sizes)
        brevity = 2.2 / (1.6 + 0.6 * self.sizes / max(self.sizes.mean(), 1))
        weights = np.zeros((len(holders), turns))
        for row, indexes in zip(weights, holders, strict=True):
            row[indexes] = rarity(len(indexes), turns) * brevity[indexes]
        return weights
