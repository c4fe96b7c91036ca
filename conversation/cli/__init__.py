"""The command line."""

import sys

from conversation.cli.app import app
from conversation.cli.terminal import complain
from conversation.errors import ConversationError


def main() -> None:
    try:
        app(prog_name="conversation")
    except ConversationError as error:
        complain(error)
        sys.exit(1)
