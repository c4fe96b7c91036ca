"""Each persona is one of OpenAI's models."""

import time
from typing import TYPE_CHECKING, Any

from conversation.personas import greetings_for

if TYPE_CHECKING:
    from conversation.chat import Chat

_CREATED = int(time.time())


def persona_for(model: str | None, chat: "Chat") -> str:
    """Clients send whatever name they were written for, so an unknown one gets the default persona."""
    return model if model is not None and model in chat.personas else chat.personas.default_name


def describe_model(model: str, chat: "Chat") -> dict[str, Any]:
    name = persona_for(model, chat)
    persona = chat.personas.choose(name)
    return {
        "id": name,
        "object": "model",
        "created": _CREATED,
        "owned_by": "conversation",
        "root": chat.model_name,
        "max_model_len": chat.context_length,
        "description": persona.description,
        "greeting": greetings_for(persona)[0],
    }


def list_models(chat: "Chat") -> dict[str, Any]:
    return {"object": "list", "data": [describe_model(name, chat) for name in chat.personas.names()]}
