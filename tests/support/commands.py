"""Runs the command line in this process, as a shell would."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from conversation.cli import main, terminal


@dataclass
class Ran:
    code: int
    out: str
    err: str


def conversation(*arguments, stdin=b""):
    def stream(data=b""):
        return io.TextIOWrapper(io.BytesIO(data), "utf-8", write_through=True)

    terminal.warn.cache_clear()
    with (
        patch.multiple(sys, argv=["conversation", *map(str, arguments)], stdin=stream(stdin)),
        redirect_stdout(stream()) as out,
        redirect_stderr(stream()) as err,
    ):
        try:
            main()
        except SystemExit as leaving:
            code = leaving.code
    return Ran(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
