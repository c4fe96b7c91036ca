"""Writes to the terminal. Text from a model, a user or a file is never markup or a control sequence."""

import re

from rich.console import Console

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with no control character but tab and newline."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def remark(text: str, style: str = "dim") -> None:
    """A line that is ours and not the bot's, so it goes to stderr."""
    err.print(printable(text), style=style)


def warn(text: str) -> None:
    remark(f"Warning: {text}", "yellow")


def complain(error: Exception) -> None:
    remark(f"Error: {error}", "red")
