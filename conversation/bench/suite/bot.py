"""Our side of the benchmark: the handler's own steps, with the timings that its result leaves out."""

import gc
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from conversation.bench.suite.workload import Messages
from conversation.chat import Chat
from conversation.errors import EngineError
from conversation.model.files import find_model
from conversation.protocols import endpoint
from conversation.settings import Settings
from conversation.types import Reply


class Bot:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        settings = chat.settings
        self._end_tokens = find_model(
            settings.model, settings.revision, settings.trust_remote_code
        ).end_tokens

    def ask(
        self,
        chats: Sequence[Messages],
        new_tokens: int,
        salt: str,
        *,
        endless: bool = False,
        **parameters: Any,
    ) -> list[Reply]:
        """Greedy unless told otherwise. `endless` bars the end tokens, as the peers' are barred."""
        parameters = {"max_new_tokens": new_tokens, "cache_salt": salt, "temperature": 0, **parameters}
        call = endpoint.parse({"inputs": list(chats), "parameters": parameters}, self.chat.settings)
        requests = call.requests
        if endless:
            asked = {**requests[0].decoding.asked, "logit_bias": dict.fromkeys(self._end_tokens, -100.0)}
            requests = tuple(replace(one, decoding=replace(one.decoding, asked=asked)) for one in requests)
        replies = self.chat.start(requests).replies()
        endpoint.render(call, replies, self.chat.info)
        return replies

    def ask_cold(self, messages: Messages, new_tokens: int, salt: str = "", **options: Any) -> Reply:
        """With nothing cached, not even the persona."""
        [reply] = self.ask([messages], new_tokens, salt or new_salt(), **options)
        if reply.usage.cached_tokens:
            raise EngineError("A prompt that was to be cold came from the cache.")
        return reply


def new_salt() -> str:
    return secrets.token_hex(8)


@contextmanager
def running(settings: Settings) -> Iterator[Bot]:
    free_memory()
    with closing(Chat(settings)) as chat:
        chat.warm_up(grammars=False)  # as the handler does
        yield Bot(chat)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
