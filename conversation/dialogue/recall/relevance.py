"""Ranks earlier turns by how much they bear on a message.

Each rare word of the message scores the turns that hold it, and fades over their neighbours: an answer often
shares no word with the question that drew it out. The speaker, the date and how much a turn tells that is new
then settle the order.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from conversation.dialogue.cache import TextCache
from conversation.dialogue.recall.dates import asked_days
from conversation.dialogue.recall.index import Index, Scores, Turns, pack, rarity
from conversation.dialogue.recall.reasons import asks, reasons_in
from conversation.dialogue.recall.speakers import bearer_of, meant_by_pronouns
from conversation.dialogue.recall.terms import terms
from conversation.types import Message, Role

_CACHED_CHARACTERS = 20_000_000  # half of it holds the largest request
_MOST_TERMS = 32
_MOST_NAMES = 8
_NAME = re.compile(r"\b[A-Z][a-z]{1,20}\b")

# A search needs a match as telling as one word that only this share of turns hold.
_TELLING_SHARE = 0.1
_TELLING_HOLDERS = 4  # in a short chat, this many turns
# A turn comes back only with this share of the best turn's score. Whatever comes back is prefilled anew, and
# most messages ask nothing, so those get only their closest matches.
_LEAST_SHARE, _LEAST_SHARE_UNASKED = 0.15, 0.8

# Weights in log odds, fitted on three of LoCoMo's chats and rounded.
_NEAR, _TOPIC, _ANSWER, _SPEAKER, _NEWS, _LENGTH, _DATE = 4.5, 3.0, 1.5, 2.5, 0.5, -0.25, 3.0


class Ranker:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._packed = TextCache(pack, _CACHED_CHARACTERS)

    def rank(self, history: Sequence[Message], cut: int, newest: Message) -> list[int]:
        """The turns before `cut` that are worth bringing back, best first."""
        text = newest.content
        if not (reasons := reasons_in(text, asked := terms(text))):
            return []
        index = Index([self._packed(turn.content) for turn in history])
        holders = index.holders(asked)
        speakers = _take_names(text, holders, history) or meant_by_pronouns(text)
        rarest = list(holders)[:_MOST_TERMS]
        weights = index.weights([holders[term] for term in rarest])
        near, dated = _share(_spread(weights, 0.7, 3)), _on_asked_days(history, newest)
        telling = _is_telling([holders[term] for term in rarest if term in reasons], len(history), cut)
        if asks(text):
            eligible = (telling & (near >= _LEAST_SHARE)) | (dated > 0)
        else:
            eligible = telling & (near >= _LEAST_SHARE_UNASKED * near[:cut].max(initial=0))
        candidates = np.flatnonzero(eligible[:cut])[::-1]  # of equals, the later is likelier to be still true
        if not candidates.size:
            return []
        scores = _NEAR * near + _DATE * dated + _lesser_cues(history, index, weights, speakers)
        return candidates[np.argsort(-scores[candidates], kind="stable")].tolist()


def _lesser_cues(history: Sequence[Message], index: Index, weights: Scores, speakers: set[Role]) -> Scores:
    """These order the turns that come back, and bring none back themselves."""
    scores = _TOPIC * _share(_spread(weights, 0.93, 15))
    scores += _SPEAKER * np.array([speakers == {turn.role} for turn in history])
    scores += _NEWS * np.log1p(index.first_uses()) + _LENGTH * np.log1p(index.sizes)
    matching_questions = np.array(["?" in turn.content for turn in history]) * _share(weights.sum(axis=0))
    scores[1:] += _ANSWER * matching_questions[:-1]
    return scores


def _is_telling(holders: Sequence[Turns], turns: int, cut: int) -> bool:
    """Whether any dropped turn matches by more than chance."""
    scores, few = np.zeros(turns), max(_TELLING_SHARE * turns, _TELLING_HOLDERS)
    for indexes in holders:
        if len(indexes) <= 2 * few:
            scores[indexes] += rarity(len(indexes), turns)
    best = scores[:cut].max(initial=0)
    return bool(best > 0 and best >= rarity(few, turns))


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


def _take_names(text: str, holders: dict[str, Turns], history: Sequence[Message]) -> set[Role]:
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
