"""Reads from a conversation what care needs: the user's latest turns, and whether a notice is due."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from conversation.types import Message

NOTICE_INTERVAL = timedelta(hours=3)

Turn = list[Message]


def user_turns(messages: Sequence[Message]) -> list[Turn]:
    """The user's messages, grouped where no reply came between them."""
    turns: list[Turn] = []
    answered = True
    for message in messages:
        if message.role == "assistant":
            answered = True
        elif message.role == "user":
            if answered:
                turns.append([])
            turns[-1].append(message)
            answered = False
    return turns


def reminder_is_due(messages: Sequence[Message]) -> bool:
    """Whether three hours have passed since the last notice, found by replaying the timestamps."""
    noticed: datetime | None = None
    due = answered = False
    for message in messages:
        if message.role == "user" and answered:
            due = answered = False
        answered |= message.role == "assistant"
        if message.timestamp is None:
            continue
        moment = message.timestamp if message.timestamp.tzinfo else message.timestamp.replace(tzinfo=UTC)
        noticed = noticed or moment
        if message.role == "user" and moment - noticed >= NOTICE_INTERVAL:
            noticed, due = moment, True
    return due
