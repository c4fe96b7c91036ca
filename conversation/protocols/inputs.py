"""Every form that the handler's `inputs` may take."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from conversation.dialogue.transcript import parse_transcript
from conversation.errors import InputError
from conversation.protocols.fields import Fields, as_text, check_count
from conversation.protocols.messages import read_messages
from conversation.settings import Limits
from conversation.types import Message

Conversation = tuple[Message, ...]


def read_inputs(inputs: Any, parameters: Fields, limits: Limits) -> list[Conversation]:
    """The conversations to answer. `parameters.history` comes before each."""
    if _is_batch(inputs):
        check_count(len(inputs), "inputs", "conversations", limits, "max_conversations")
        named = {f"inputs[{index}]": item for index, item in enumerate(inputs)}
    else:
        named = {"inputs": inputs}
    history = _read_history(*parameters.find("history"), limits)
    conversations = []
    for field, item in named.items():
        messages = _read_conversation(item, field, limits)
        if not messages:
            raise InputError(f"`{field}` is empty: give a message to answer.")
        check_count(len(history) + len(messages), field, "messages", limits, "max_messages")
        conversations.append(history + messages)
    return conversations


def _is_batch(inputs: Any) -> bool:
    if not isinstance(inputs, list | tuple) or not inputs:
        return False
    first = inputs[0]
    if not isinstance(first, Mapping):
        return True
    return "role" not in first and "content" not in first and ("messages" in first or "text" in first)


def _read_history(field: str, history: Any, limits: Limits) -> Conversation:
    if not isinstance(history, str):
        return () if history is None else read_messages(history, field, limits)
    messages = parse_transcript(history, limits.max_messages)
    check_count(len(messages), field, "messages", limits, "max_messages")
    return messages


def _read_conversation(item: Any, field: str, limits: Limits) -> Conversation:
    if isinstance(item, str):
        return (Message("user", as_text(item, field)),)
    if isinstance(item, list | tuple):
        return read_messages(item, field, limits)
    if isinstance(item, Mapping) and item.get("messages") is not None:
        return read_messages(item["messages"], f"{field}.messages", limits)
    if isinstance(item, Mapping) and item.get("text") is not None:
        return _read_conversational(Fields(item, field), field, limits)
    raise InputError(
        f"`{field}` must be a string, a list of messages, an object with `messages` or `text`, or a batch."
    )


def _read_conversational(fields: Fields, field: str, limits: Limits) -> Conversation:
    """The Hub's older shape, with each side's turns in a list of its own."""
    asked, answered = fields.texts("past_user_inputs"), fields.texts("generated_responses")
    check_count(len(asked) + len(answered), field, "messages", limits, "max_messages")
    messages = []
    for question, answer in zip_longest(asked, answered):
        messages += [] if question is None else [Message("user", question)]
        messages += [] if answer is None else [Message("assistant", answer)]
    return (*messages, Message("user", fields.text("text") or ""))
