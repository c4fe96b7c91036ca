"""Lore keys written `/like this/i`: JavaScript's regular expressions, kept from hanging or flooding us."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

import regex

from conversation.errors import LimitError

_SLASHED = re.compile(r"/(.+)/([dgimsuvy]*)", re.DOTALL)
_FLAGS = {"i": regex.IGNORECASE, "m": regex.MULTILINE, "s": regex.DOTALL}
# Recursion, verbose mode and the like: JavaScript has none, and they would get round the size estimate.
_FOREIGN_GROUP = re.compile(r"\(\?(?![:=!<]|i\))")
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+))")
_LONGEST = 500
# Sizes in characters, with repeats written out.
_MOST_IN_ONE = 1000
_MOST_IN_ALL = 25_000


def is_pattern(key: str) -> bool:
    return _SLASHED.fullmatch(key) is not None


def compiled(key: str) -> regex.Pattern[str] | None:
    """None for a pattern that is invalid or too costly."""
    return _compiled(key) if len(key) <= _LONGEST else None


@lru_cache(maxsize=128)
def _compiled(key: str) -> regex.Pattern[str] | None:
    source, _, flags = key[1:].rpartition("/")
    if _FOREIGN_GROUP.search(source) or _unrolled_size(source) > _MOST_IN_ONE:
        return None
    try:
        return regex.compile(source, sum(_FLAGS.get(flag, 0) for flag in set(flags)), cache_pattern=False)
    except Exception:  # besides its own error, the compiler lets out several built-in ones
        return None


def _unrolled_size(source: str) -> int:
    """An upper bound. Compiling has no timeout, and copies a repeat's body for each required turn."""
    repeats = [(bool(group), int(least or 1) + 1) for group, least in _REPEAT.findall(source)]
    flat = len(source) + sum(copies for group, copies in repeats if not group)
    return flat * prod(copies for group, copies in repeats if group)


def unusable(entries: Sequence[Sequence[str]], label: str) -> list[str]:
    """Names the patterns that will never match, given each lore entry's keys."""
    found = [(n, key) for n, keys in enumerate(entries, 1) for key in keys if is_pattern(key)]
    sizes = (min(_unrolled_size(key[:_LONGEST]), _MOST_IN_ONE) for _, key in found)
    if any(total > _MOST_IN_ALL for total in accumulate(sizes)):
        raise LimitError(f"The lore in {label} has too many regular expressions: use plain keys for some.")
    return [f"an invalid or too costly pattern in lore entry {n}" for n, key in found if not compiled(key)]
