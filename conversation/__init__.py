"""A persona chatbot on any causal language model. The names in `__all__` are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from conversation.errors import ConversationError, EngineError, InputError, ModelError

if TYPE_CHECKING:
    from conversation.client import Client
    from conversation.endpoint_handler import EndpointHandler

__version__ = "0.1.0"
__all__ = ["Client", "ConversationError", "EndpointHandler", "EngineError", "InputError", "ModelError"]

# Imported on first use, so that light commands don't wait for torch.
_LAZY = {"Client": "conversation.client", "EndpointHandler": "conversation.endpoint_handler"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'conversation' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)
