"""Ranks earlier turns by how much they bear on a message.

Each rare word of the message scores the turns that hold it, and fades over their neighbours: an answer often
shares no word with the question that drew it out. The speaker, the date and how much a turn tells that is new
then settle the order.
"""

import math
import re
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from conversation.dialogue.cache import TextCache
from conversation.dialogue.recall.dates import asked_days
from conversation.dialogue.recall.speakers import bearer_of, meant_by_pronouns
from conversation.dialogue.recall.terms import is_small_talk, terms
from conversation.types import Message, Role

Scores = NDArray[np.float64]

_CACHED_CHARACTERS = 12_000_000
_MOST_TERMS = 32
_MOST_NAMES = 8
_NAME = re.compile(r"\b[A-Z][a-z]{1,20}\b")
_LOOKS_BACK = re.compile(
    r"\b(?:remember|recall|remind|mention|earlier|did (?:I|we|you)|what was|what(?: is|'s) my)", re.IGNORECASE
)

# A search needs a match as telling as one word that only this share of turns hold.
_TELLING_SHARE = 0.1
_TELLING_HOLDERS = 4  # in a short chat, this many turns
# A turn comes back only with this share of the best turn's score.
_LEAST_SHARE = 0.15

# Weights in log odds, fitted on three of LoCoMo's chats and rounded.
_NEAR, _TOPIC, _ANSWER, _SPEAKER, _NEWS, _LENGTH, _DATE = 4.5, 3.0, 1.5, 2.5, 0.5, -0.25, 3.0


class _Index:
    """Which turns hold which terms, by the terms' hashes."""

    def __init__(self, packed: Sequence[bytes]) -> None:
        self._hashes = np.frombuffer(b"".join(packed), np.int64)
        self.sizes = np.fromiter(map(len, packed), np.int64, len(packed)) // 8
        self._turns = np.repeat(np.arange(len(packed)), self.sizes)

    def holders(self, wanted: set[str]) -> dict[str, NDArray[np.int64]]:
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

    def weights(self, holders: Sequence[NDArray[np.int64]]) -> Scores:
        """BM25, a row for each term and a column for each turn."""
        turns = len(self.sizes)
        brevity = 2.2 / (1.6 + 0.6 * self.sizes / max(self.sizes.mean(), 1))
        weights = np.zeros((len(holders), turns))
        for row, indexes in zip(weights, holders, strict=True):
            row[indexes] = _rarity(len(indexes), turns) * brevity[indexes]
        return weights


class Ranker:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._packed = TextCache(
            lambda text: array("q", map(hash, terms(text))).tobytes(), _CACHED_CHARACTERS
        )

    def rank(self, history: Sequence[Message], cut: int, newest: Message) -> list[int]:
        """The turns before `cut` that are worth bringing back, best first."""
        asked = terms(newest.content)
        looks_back = bool(_LOOKS_BACK.search(newest.content))
        reasons = {term for term in asked if looks_back or not is_small_talk(term)}
        if not reasons:
            return []
        index = _Index([self._packed(turn.content) for turn in history])
        holders = index.holders(asked)
        speakers = _take_names(newest.content, holders, history) or meant_by_pronouns(newest.content)
        holders = dict(list(holders.items())[:_MOST_TERMS])
        weights = index.weights(list(holders.values()))
        telling = _is_telling(
            [indexes for term, indexes in holders.items() if term in reasons], len(history), cut
        )
        dated = _on_asked_days(history, newest)
        near, topic = _share(_spread(weights, 0.7, 3)), _share(_spread(weights, 0.93, 15))
        eligible = (telling & (near >= _LEAST_SHARE)) | ((dated > 0) & (looks_back or "?" in newest.content))
        if not eligible[:cut].any():
            return []
        asking = np.array(["?" in turn.content for turn in history]) * _share(weights.sum(axis=0))
        by_speaker = np.array([speakers == {turn.role} for turn in history])
        scores = _NEAR * near + _TOPIC * topic + _SPEAKER * by_speaker + _DATE * dated
        scores += _NEWS * np.log1p(index.first_uses()) + _LENGTH * np.log1p(index.sizes)
        scores[1:] += _ANSWER * asking[:-1]
        candidates = np.flatnonzero(eligible[:cut])[
            ::-1
        ]  # of equals, the later is more likely to be still true
        return candidates[np.argsort(-scores[candidates], kind="stable")].tolist()


def _rarity(holders: float, turns: int) -> float:
    return math.log((turns + 1) / (holders + 0.5))


def _is_telling(holders: Sequence[NDArray[np.int64]], turns: int, cut: int) -> bool:
    """Whether any dropped turn matches by more than chance."""
    scores, few = np.zeros(turns), max(_TELLING_SHARE * turns, _TELLING_HOLDERS)
    for indexes in holders:
        if len(indexes) <= 2 * few:
            scores[indexes] += _rarity(len(indexes), turns)
    best = scores[:cut].max(initial=0)
    return bool(best > 0 and best >= _rarity(few, turns))


def _spread(weights: Scores, fading: float, reach: int) -> Scores:
    """Each term counts once for a turn, from the nearest turn that holds it."""
    spread = weights.copy()
    for distance in range(1, reach + 1):
        faded = weights * fading**distance
        np.maximum(spread[:, distance:], faded[:, :-distance], out=spread[:, distance:])
        np.maximum(spread[:, :-distance], faded[:, distance:], out=spread[:, :-distance])
    return spread.sum(axis=0)


def _share(scores: Scores) -> Scores:
    return scores / (scores.max() or 1)


def _take_names(text: str, holders: dict[str, NDArray[np.int64]], history: Sequence[Message]) -> set[Role]:
    """The speakers whom the text names. Their names leave `holders`, as they say who and not what."""
    speakers = set()
    names = [
        (name, term) for name in dict.fromkeys(_NAME.findall(text)) for term in terms(name) if term in holders
    ]
    for name, term in names[:_MOST_NAMES]:
        if role := bearer_of(name, [history[index] for index in holders.get(term, ())]):
            speakers.add(role)
            del holders[term]
    return speakers


def _on_asked_days(history: Sequence[Message], newest: Message) -> Scores:
    """1 on the days that the message names, and less in the days after, when people tell of them."""
    latest = newest.timestamp or next((turn.timestamp for turn in reversed(history) if turn.timestamp), None)
    if latest is None or not (asked := asked_days(newest, latest)):
        return np.zeros(len(history))
    days = np.array([turn.timestamp.toordinal() if turn.timestamp else -math.inf for turn in history])
    later = np.maximum(days - asked[-1], 0)
    return np.where((days >= asked[0]) & (later <= 10), 0.9**later, 0)
