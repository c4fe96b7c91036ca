"""Writes the best of the dropped turns into a passage for the prompt."""

from collections.abc import Sequence

from conversation.dialogue.formats import Format
from conversation.dialogue.recall.dates import MONTHS
from conversation.dialogue.recall.relevance import Ranker
from conversation.dialogue.text import label_pattern
from conversation.types import Message, Role

_HEADING = "[Earlier in this chat]"
_SHORT_HEADING = "[Earlier]"  # for when the best turn has room only beside this
_ENDING = "[Now]"
# A model may copy these into its reply, so they are the labels that a reply is cut at.
_LABELS: dict[Role, str] = {"user": "User", "assistant": "Assistant", "system": "Note"}
_TYPED_LABEL = label_pattern(_LABELS.values())
_JOIN_TOKENS = 2  # between these turns and what follows them
_MOST_MISFITS = 32


class Recall:
    def __init__(self, prompt_format: Format) -> None:
        self._format = prompt_format
        self._ranker = Ranker()

    def bring_back(
        self, history: Sequence[Message], cut: int, newest: Message, room: int
    ) -> tuple[tuple[int, ...], str]:
        """Which turns before `cut` come back, and their text, safe and within `room` tokens."""
        room -= _JOIN_TOKENS
        if room <= self._frame(_SHORT_HEADING) or not (ranked := self._ranker.rank(history, cut, newest)):
            return (), ""
        fitting = (
            heading
            for heading in (_HEADING, _SHORT_HEADING)
            if self._fill(history, ranked[:1], room - self._frame(heading))
        )
        heading = next(fitting, _HEADING)
        chosen = self._fill(history, ranked, room - self._frame(heading))
        while chosen:
            text = self._write(heading, [history[index] for index in sorted(chosen)])
            if len(self._format.vocabulary.encode(text)) <= room:
                return tuple(sorted(chosen)), text
            chosen.pop()
        return (), ""

    def _frame(self, heading: str) -> int:
        return self._format.vocabulary.count(f"{heading}\n{_ENDING}")

    def _fill(self, history: Sequence[Message], ranked: Sequence[int], room: int) -> list[int]:
        count = self._format.vocabulary.count
        chosen, days, years, misfits, left = [], set(), set(), 0, room
        for index in ranked:
            turn, moment = history[index], history[index].timestamp
            cost = self._format.size(turn.content, max(room, 0)) + count(f"{_LABELS[turn.role]}:\n")
            if moment and moment.date() not in days:
                cost += count(f"{_day(turn, with_year=moment.year not in years)}\n")
            if cost <= left:
                chosen.append(index)
                left -= cost
                if moment:
                    days.add(moment.date())
                    years.add(moment.year)
            elif (misfits := misfits + 1) > _MOST_MISFITS:
                break
        return chosen

    def _write(self, heading: str, turns: Sequence[Message]) -> str:
        """A date heads the turns of its day, and has a year when that changes."""
        lines, last = [heading], None
        for turn in turns:
            day = turn.timestamp.date() if turn.timestamp else None
            if day != last:
                lines.append(_day(turn, with_year=not (day and last and day.year == last.year)))
            last = day
            text = self._format.safe(_TYPED_LABEL.sub(r"\g<0> ", turn.content))
            lines.append(f"{_LABELS[turn.role]}: {text}")
        return "\n".join([*lines, _ENDING])


def _day(turn: Message, *, with_year: bool) -> str:
    if (moment := turn.timestamp) is None:
        return "Undated"
    return f"{moment.day} {MONTHS[moment.month - 1]}" + (f" {moment.year}" if with_year else "")
