"""The one way through: requests in, events out."""

from conversation.chat.facade import Chat
from conversation.chat.generation import Generation

__all__ = ["Chat", "Generation"]
