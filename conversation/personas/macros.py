"""Fills in `{{char}}`, `{{user}}` and the other macros of character cards, in one pass."""

import re
from random import Random
from zlib import crc32

from conversation.errors import LimitError

_BRACES = re.compile(r"(\{\{(?!\{)|\}\})")
_CALL = re.compile(r"\s*(//|\w+)\s*(?:::?)?(.*)", re.DOTALL)
_DIE = re.compile(r"(?:1?d)?([1-9]\d{0,8})", re.IGNORECASE)
_OLD_STYLE = re.compile(r"<(?:(user)|bot|char)>", re.IGNORECASE)
_DEEPEST = 8
_MOST_ADDED = 1024 * 1024
# Stands for a comma that doesn't part two options. Unicode keeps it for such private use.
_KEPT_COMMA = "\ufdd0"


def with_braces(text: str) -> str:
    """A card's text with `\\n` line ends, and `{{user}}` and `{{char}}` for `<USER>` and `<BOT>`."""
    text = text.replace("\r\n", "\n").strip()
    return _OLD_STYLE.sub(lambda found: "{{user}}" if found[1] else "{{char}}", text)


class Macros:
    """Random choices follow from the text and `turn`, so that a prompt's start stays the same, and cached."""

    def __init__(self, char: str, user: str | None) -> None:
        self._names = {"char": char or "Assistant", "user": user or "User"}
        self._added = 0
        self.unknown: dict[str, None] = {}  # the macros that were left as they stand, in order

    def fill(self, text: str, *, turn: str = "", show_hidden_keys: bool = False) -> str:
        if "{{" not in text:
            return text
        picks, draws = Random(_digest(text)), Random(_digest(turn + text))
        levels: list[list[str]] = [[]]
        for piece in _BRACES.split(text):
            if piece == "{{" and len(levels) <= _DEEPEST:
                levels.append([])
            elif piece == "}}" and len(levels) > 1:
                body = "".join(levels.pop())
                value = self._value(body, picks, draws, show_hidden_keys)
                levels[-1].append("{{" + body + "}}" if value is None else value.replace(",", _KEPT_COMMA))
            else:
                levels[-1].append(piece)
        return "{{".join(map("".join, levels)).replace(_KEPT_COMMA, ",")

    def _value(self, body: str, picks: Random, draws: Random, show_hidden_keys: bool) -> str | None:
        if not (call := _CALL.fullmatch(body)):
            return None
        name, argument = call[1].lower(), call[2]
        if name in self._names and not argument:
            return self._counted(self._names[name])
        if name in ("random", "pick") and argument:
            options = argument.replace("\\,", _KEPT_COMMA).split("::" if "::" in argument else ",")
            return (picks if name == "pick" else draws).choice(options).strip()
        if name == "roll" and (die := _DIE.fullmatch(argument.strip())):
            return str(draws.randint(1, int(die[1])))
        if name == "reverse":
            return argument[::-1]
        if name == "hidden_key" and show_hidden_keys:
            return f" {argument} "
        if name in ("//", "comment", "hidden_key"):
            return ""
        self.unknown[name] = None
        return None

    def _counted(self, name: str) -> str:
        self._added += max(len(name) - len("{{char}}"), 0)
        if self._added > _MOST_ADDED:
            raise LimitError("The persona's macros add too much text: shorten its name, or `user_name`.")
        return name


def _digest(text: str) -> int:
    return crc32(text.encode(errors="replace"))
