"""Speculation by prompt lookup: guess that the text goes on as it did when its last tokens came before."""

from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

MOST_ROWS = 16

# The chance that a guess is right, by how many tokens match before it, until a sequence shows otherwise.
_FIRST_CHANCES = (0.0, 0.12, 0.33, 0.45, 0.6, 0.7, 0.75, 0.8, 0.88)
_LONGEST_MATCH = len(_FIRST_CHANCES) - 1
_LEARNING_RATE = 0.1
_COPYING_MATCH = 5  # from this length on, a match is a passage that is being copied
_EDIT_TOKENS = 6  # the most that an edit is expected to leave out of such a passage
_RESUMED_MATCH = 3  # what taking the passage up again counts as
_CATCH_UP_TOKENS = 32
_WORTHWHILE = 1.05


class StepCost:
    """What a step costs by its rows, on straight lines between the `known` ones. One row costs 1."""

    def __init__(self, known: dict[int, float], drafting: float = 0.0) -> None:
        self.by_rows = np.interp(range(MOST_ROWS + 1), [1, *known], [1, *known.values()]).tolist()
        self.drafting = drafting  # for having any draft at all


class Drafter:
    """Follows one sequence. Every guess is scored, drafted or not, so backing off costs no steps."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._text = ""  # a character for each token, because strings are searched in C
        self._source = 0  # where the guess for the next token stands
        self._match = 0
        self._copied_to = 0  # where the last copied passage broke off
        self._chances = list(_FIRST_CHANCES)
        self._first_unscored = len(tokens)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all those before it are right."""
        self._catch_up()
        if not self._match:
            return
        chance = 1.0
        # A source that runs into the end of the text is a loop, so it starts over.
        for ahead, token in enumerate(cycle(self._tokens[self._source : self._source + MOST_ROWS])):
            chance *= self._chances[min(self._match + ahead, _LONGEST_MATCH)]
            yield token, chance

    def _catch_up(self) -> None:
        skip_to = max(self._first_unscored, len(self._tokens) - _CATCH_UP_TOKENS)
        if len(self._text) < skip_to:
            self._text += "".join(map(chr, self._tokens[len(self._text) : skip_to]))
            self._search()
        for token in self._tokens[len(self._text) :]:
            self._text += chr(token)
            right = bool(self._match) and token == self._tokens[self._source]
            self._chances[self._match] += _LEARNING_RATE * (right - self._chances[self._match])
            if right:
                self._source += 1
                self._match = min(self._match + 1, _LONGEST_MATCH)
                if self._match >= _COPYING_MATCH:
                    self._copied_to = self._source
            else:
                self._search()
                self._resume()

    def _resume(self) -> None:
        """After a small edit, a copied passage likely goes on just past where it broke off."""
        if self._copied_to and self._match < _RESUMED_MATCH:
            end = min(self._copied_to + _EDIT_TOKENS, len(self._text) - 1)
            if (found := self._text.find(self._text[-1], self._copied_to, end)) >= 0:
                self._source = self._copied_to = found + 1
                self._match = _RESUMED_MATCH

    def _search(self) -> None:
        """Finds the latest place where the longest run of the last tokens came before."""
        self._match, end = 0, len(self._text) - 1
        for length in range(1, _LONGEST_MATCH + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            self._match, self._source = length, start + length
            end = self._source


def choose_drafts(drafters: list[tuple[Drafter, int]], cost: StepCost) -> list[tuple[int, ...]]:
    """For each decoding sequence and the most it may draft, the draft that makes the step fastest."""
    rows = len(drafters)
    expected = float(rows)
    speed = _WORTHWHILE * expected / cost.by_rows[rows]
    drafts = []
    for drafter, most in drafters:
        guessed: list[int] = []
        best, gain, best_gain = 0, 0.0, 0.0
        for token, chance in islice(drafter.guesses(), max(min(most, MOST_ROWS - rows), 0)):
            guessed.append(token)
            gain += chance
            if (faster := (expected + gain) / (cost.by_rows[rows + len(guessed)] + cost.drafting)) > speed:
                speed, best, best_gain = faster, len(guessed), gain
        rows, expected = rows + best, expected + best_gain
        drafts.append(tuple(guessed[:best]))
    return drafts
