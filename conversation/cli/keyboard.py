"""Reads a chat's messages from the keyboard, or from a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from conversation.cli.terminal import err, remark

_FENCE = '"""'


def messages_from_stdin() -> Iterator[str]:
    """One a line, or several lines between two of `\"\"\"`. Empty ones are passed over."""
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):  # importing it gives `input` line editing, and Windows has none
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")
    while True:
        try:
            if text := _message(interactive):
                yield text
        except EOFError:
            if interactive:
                err.print()
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            remark("\nCtrl-D leaves.")


def _message(interactive: bool) -> str:
    if interactive:
        err.print()
    first = input("You: " if interactive else "").lstrip("\ufeff").strip()
    if first != _FENCE:
        return first
    lines = []
    with suppress(EOFError):
        while (line := input("...  " if interactive else "").rstrip("\r")).strip() != _FENCE:
            lines.append(line)
    return "\n".join(lines).strip()
