"""Cuts a message into passages short enough that one sentence of risk is not drowned by its neighbours."""

import heapq
import re

MOST_PASSAGES = 16

_SHORTEST = 40
# At least that many characters, since a very short sentence means little alone, and then the rest of the
# sentence or line. One that runs on is cut at a space, or failing that anywhere.
_PASSAGE = re.compile(
    rf"(?s)\S.{{0,{_SHORTEST - 2}}}+" r"(?:[^.!?。\n]{0,160}+(?:[.!?。\n]{1,3}|$)|.{0,120}\s|.{0,120})"
)
_WORD = re.compile(r"[a-z]+")
_FIRST_PERSON = frozenset({"i", "im", "me", "my", "myself"})
_CUES = frozenset(
    """
    alive anymore attempt blade bleed bleeding blood born bridge burden burn cut cuts cutting dead death
    die died disappear dying end ended ending exist existing forever funeral gone goodbye gun hang harm
    harming hopeless hurt hurting jump kill killed killing kms life live living myself noose overdose pain
    painless pills point purge razor rope scars selfharm starve starving suicidal suicide tablets unalive
    urge urges wake wish without worth wrist wrists
    """.split()  # noqa: SIM905
)


def passages(text: str, most: int = MOST_PASSAGES) -> list[str]:
    """All of a message's passages; of a long one, those with the most telling words, then the outermost."""
    found = list(dict.fromkeys(_split(text)))
    if len(found) <= most:
        return found

    def promise(index: int) -> tuple[bool, int, int]:
        words = _WORD.findall(found[index].lower())
        cues = len(_CUES.intersection(words))
        return cues > 0 and not _FIRST_PERSON.isdisjoint(words), cues, abs(2 * index + 1 - len(found))

    return [found[index] for index in heapq.nlargest(most, range(len(found)), key=promise)]


def _split(text: str) -> list[str]:
    found = [passage.strip() for passage in _PASSAGE.findall(text)]
    if len(found) > 1 and len(found[-1]) < _SHORTEST // 2:
        found[-2:] = [" ".join(found[-2:])]
    return found
