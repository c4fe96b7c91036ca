"""The handler that Hugging Face Inference Endpoints calls."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from conversation.chat import Chat
from conversation.errors import EngineError, InputError
from conversation.protocols import endpoint, memory
from conversation.schema.reading import check_payload
from conversation.settings import load_settings

_Result = TypeVar("_Result")

_this_thread = threading.local()


def _after_fork() -> None:
    _this_thread.stand_in = ThreadPoolExecutor(1, "conversation-forked")


def _safely(work: Callable[[Any], _Result], argument: Any) -> _Result:
    """On the thread that forked, torch would wait for ever for its OpenMP threads, which stayed behind."""
    stand_in = getattr(_this_thread, "stand_in", None)
    return stand_in.submit(work, argument).result() if stand_in else work(argument)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class EndpointHandler:
    """A persona chatbot. It is safe to call from many threads, and calls made at once run as one batch."""

    def __init__(self, path: str | os.PathLike[str] | None = "", **settings: Any) -> None:
        """`path` is a folder or a Hub id. `settings` win over the environment and `conversation.toml`."""
        self._process = os.getpid()
        self._chat = _safely(Chat, load_settings(path, **settings))
        _safely(self._chat.warm_up, False)

    def __call__(self, data: Any) -> list[dict[str, Any]]:
        """Answer `{"inputs": …, "parameters": {…}}` with one result for each input and sample."""
        if self._process != os.getpid():
            raise EngineError("A handler does not survive a fork: make a new one in this process.")
        return _safely(self._answer, data)

    def _answer(self, data: Any) -> list[dict[str, Any]]:
        check_payload(data, self._chat.settings)
        if memory.speaks(data):
            return [self._chat.manage_memory(memory.parse(data, self._chat.settings))]
        call = endpoint.parse(data, self._chat.settings)
        if call.stream:
            raise InputError(
                "The handler can't stream: leave `stream` out, or run the server with `conversation serve`."
            )
        return endpoint.render(call, self._chat.start(call.requests).replies(), self._chat.info)

    def generate_response(self, user_prompt: str, additional_context: str | None = None) -> str:
        """The reply to one message. `additional_context` is a transcript of the earlier turns."""
        if not isinstance(user_prompt, str):
            raise InputError("`user_prompt` must be a string.")
        if not isinstance(additional_context, str | list | None):
            raise InputError("`additional_context` must be a transcript, as a string.")
        return self({"inputs": user_prompt, "parameters": {"history": additional_context}})[0][
            "generated_text"
        ]

    def close(self) -> None:
        """Stop the engine and free the model. Garbage collection does the same."""
        self._chat.close()
