"""Ranks earlier turns by how much they bear on a message."""

import math
from collections import Counter
from collections.abc import Sequence

from conversation.dialogue.cache import TextCache
from conversation.dialogue.terms import terms
from conversation.types import Message

_CACHED_CHARACTERS = 8_000_000


class Ranker:
    def __init__(self) -> None:
        self._terms = TextCache(lambda text: tuple(set(terms(text))), _CACHED_CHARACTERS)

    def rank(self, history: Sequence[Message], cut: int, newest: Message) -> list[int]:
        """Indexes below `cut`, best first."""
        asked = set(terms(newest.content))
        matches = [asked.intersection(self._terms(turn.content)) for turn in history]
        holders = Counter(term for match in matches for term in match)
        scores = [sum(math.log(len(history) / holders[term]) for term in match) for match in matches[:cut]]
        return sorted((index for index in range(cut) if scores[index] > 0), key=lambda index: -scores[index])
