"""Our side of the benchmark: the handler's own steps, with the timings that its result leaves out."""

import gc
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from conversation.bench.suite.workload import Messages
from conversation.chat import Chat
from conversation.errors import EngineError
from conversation.model.files import find_model
from conversation.protocols import endpoint
from conversation.settings import Settings
from conversation.types import Reply


@dataclass(frozen=True)
class Pass:
    """Prompts that were answered together. Times are in seconds from the request."""

    sequences: int
    new_tokens: int  # in all
    first_token: float
    last_token: float

    @property
    def decode_rate(self) -> float:
        """Each sequence's first token is the prefill's work, so it doesn't count."""
        if self.new_tokens == self.sequences:
            raise EngineError("Every reply ended at its first token, so there is no decoding to time.")
        return (self.new_tokens - self.sequences) / (self.last_token - self.first_token)

    @classmethod
    def of(cls, replies: Sequence[Reply]) -> "Pass":
        return cls(
            len(replies),
            sum(reply.usage.completion_tokens for reply in replies),
            min(reply.timing.first_token for reply in replies),
            max(reply.timing.last_token for reply in replies),
        )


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
        yield Bot(chat)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
