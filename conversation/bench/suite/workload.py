"""Conversations of an exact size in tokens."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from conversation.bench.suite.texts import QUESTIONS, SENTENCES
from conversation.chat import Chat
from conversation.errors import InputError
from conversation.protocols import endpoint
from conversation.settings import Settings

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Prompt:
    messages: Messages
    ids: tuple[int, ...]  # what the model sees, for the peers


def said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


class Workload:
    """It has its own tokenizer and caches, so sizing a prompt does none of the measured bot's work."""

    def __init__(self, settings: Settings) -> None:
        self._chat = Chat(settings.model_copy(update={"allow_dry_run": True}), load_engine=False)
        self._seeds = count()
        self.context_length = self._chat.context_length

    def prompt(self, tokens: int, earlier: Sequence[dict[str, str]] = ()) -> Prompt:
        """A new one each time, and the same series in each run."""
        seed = next(self._seeds)
        shuffler, question = random.Random(seed), QUESTIONS[seed % len(QUESTIONS)]
        copies = tokens // len(SENTENCES) // 8 + 1  # a sentence has over 8 tokens
        text = " ".join(line for _ in range(copies) for line in shuffler.sample(SENTENCES, len(SENTENCES)))
        return self.fitted(text, question, tokens, earlier)

    def fitted(self, text: str, request: str, tokens: int, earlier: Sequence[dict[str, str]] = ()) -> Prompt:
        """As much of `text` as makes the whole prompt `tokens` long, and then the request."""
        ends = [0, *(stop for *_, stop in self._chat.tokenize(text, add_special_tokens=False))]
        kept, tried = 0, []
        for _ in range(4):  # tokens can merge at the cut, so the first guess may be a little off
            tried.append(self._built([*earlier, said("user", f"{text[: ends[kept]]}\n\n{request}")]))
            kept = min(max(kept + tokens - len(tried[-1].ids), 0), len(ends) - 1)
        if not earlier and len(tried[0].ids) > tokens:
            raise InputError(
                f"The persona and a question take more: set `--prompt-tokens` to {len(tried[0].ids)}."
            )
        return min(tried, key=lambda prompt: abs(len(prompt.ids) - tokens))

    def _built(self, messages: Messages) -> Prompt:
        parameters = {"dry_run": True, "max_new_tokens": 1, "history_tokens": self.context_length}
        call = endpoint.parse({"inputs": messages, "parameters": parameters}, self._chat.settings)
        return Prompt(messages, self._chat.start(call.requests).replies()[0].prompt_ids or ())


def turn_text(number: int) -> str:
    """A short message of a long chat. The number keeps each one different."""
    return f"Day {number}: {SENTENCES[number * 11 % len(SENTENCES)]}"
