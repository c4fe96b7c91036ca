"""The command line."""

import io
import sys

from conversation.cli.app import app
from conversation.cli.terminal import complain
from conversation.errors import ConversationError


def main() -> None:
    # A byte or character that the terminal's encoding lacks must not end a chat.
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="conversation")
    except ConversationError as error:
        complain(error)
        sys.exit(1)
