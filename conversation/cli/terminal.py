"""Writes to the terminal. Text from a model, a user or a file is never markup or a control sequence."""

import logging
import re
from functools import cache

from rich.console import Console

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with no control character but tab and newline."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def write(text: str) -> None:
    """The bot's words, at once."""
    print(printable(text), end="", flush=True)


def remark(text: str, style: str = "dim") -> None:
    """A line that is ours and not the bot's, so it goes to stderr."""
    err.print(printable(text), style=style)


@cache
def warn(text: str) -> None:
    """Says each thing once, though every reply may repeat it."""
    remark(f"Warning: {text}", "yellow")


def complain(error: Exception) -> None:
    remark(f"Error: {error}", "red")


class _LoggedWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@cache
def show_logged_warnings() -> None:
    logging.getLogger("conversation").addHandler(_LoggedWarnings(logging.WARNING))
