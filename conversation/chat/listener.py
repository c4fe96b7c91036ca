"""Makes one sample's events from its tokens. This runs on the engine's thread, so it must stay cheap."""

import time
from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import starmap
from typing import Protocol

from conversation.chat.calls import CallConstraint
from conversation.chat.gate import Gate
from conversation.chat.planner import Plan
from conversation.dialogue.endings import LoopGuard, SentenceGuard
from conversation.dialogue.reply import ReplyReader, token_text
from conversation.dialogue.vocabulary import Vocabulary
from conversation.engine.grammar import CompiledGrammar
from conversation.engine.interface import Constraint, Token
from conversation.types import Cut, Delta, Event, FinishReason, Reply, Timing, TokenInfo, Usage

_NEAR_THE_BOUND = 128  # tokens, which few sentences are longer than

_WARNINGS: dict[Cut | None, str] = {
    "loop": "The reply had begun to repeat itself, and was ended: `stop_loops` switches that off.",
    "screen": "Care stopped the model's reply, and wrote its end.",
}
_THOUGHT_CLOSED = "The model's thinking was cut short, so that it would answer: see `thinking_tokens`."
_UNFINISHED_CALL = "A tool call was unfinished when the reply ended, and was left out: see `max_new_tokens`."
_WHY_EMPTY: dict[FinishReason, str] = {
    "eos_token": "the model ended its turn without a word",
    "stop_sequence": "the model began with a stop string, or with another speaker's turn",
    "length": "its tokens ran out before any text: raise `max_new_tokens`, or shorten the prompt",
}

_shared_info = lru_cache(16_384)(TokenInfo)


class Sink(Protocol):
    """Takes a reply's events, as a `Generation` does."""

    def put(self, *events: Event) -> bool: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class Reading:
    """What the samples of one request have in common."""

    vocabulary: Vocabulary
    plan: Plan
    end_tokens: frozenset[int]
    arrival: float


def written(blank: Reply, text: str) -> list[Event]:
    """The events of a reply that code wrote. No length or stop applies to it."""
    return [Delta(blank.index, text), replace(blank, text=text, finish_reason="eos_token")]


class ReplyListener:
    def __init__(self, generation: Sink, blank: Reply, reading: Reading) -> None:
        """`blank` is the reply, as far as it is known before any token."""
        plan = reading.plan
        self._generation, self._blank, self._reading = generation, blank, reading
        self._bounds, self._oversight = plan.bounds, plan.oversight
        self._withholds = plan.oversight.replaces
        self._offer = plan.offer
        self._reader = ReplyReader(reading.vocabulary, plan.rules)
        self._screen = plan.oversight.screen()
        self._loops = LoopGuard(plan.rules.begun, not plan.bounds.given) if plan.bounds.stop_loops else None
        self._sentences = SentenceGuard() if plan.bounds.whole_sentences else None
        guards = [guard for guard in (self._screen, self._loops, self._sentences) if guard]
        self._gate = Gate(guards, plan.oversight.screen())
        self.forced: deque[int] = deque()  # the engine takes its next tokens from here
        self._deltas: list[Delta] = []
        self._tokens = self._thought_tokens = self._cached_tokens = 0
        self._closed_thought = False
        self._first_token = 0.0

    def constraint(self, grammar: CompiledGrammar) -> Constraint:
        """`grammar` is that of the offered tools, if there are any."""
        if self._offer is None:
            return grammar.constraint()
        return CallConstraint(grammar, self._reader, self._reading.vocabulary, self._offer.held_from_start)

    def started(self, cached_tokens: int) -> None:
        self._cached_tokens = cached_tokens

    def token(self, token: Token) -> bool:
        if not self._tokens:
            self._first_token = time.perf_counter() - self._reading.arrival
        self._tokens += 1
        reader, bounds = self._reader, self._bounds
        left = min(bounds.total, bounds.answer + self._thought_tokens) - self._tokens
        is_end, was_thinking = token.id in self._reading.end_tokens, reader.thinking
        at_bound = token.last or (left <= 0 and not was_thinking)
        own, text, reasoning = reader.feed(token.id, is_end=is_end, last=at_bound)
        if was_thinking or reader.thinking:
            self._count_thought()
        if (offer := self._offer) and reader.call_texts:
            if offer.held_from_start and text:  # only more calls may follow
                text, is_end = "", True
            is_end = is_end or not offer.several
        reason: FinishReason | None = (
            "stop_sequence" if reader.stopped else "eos_token" if is_end else "length" if at_bound else None
        )
        if self._sentences and left <= _NEAR_THE_BOUND:
            self._sentences.near, self._sentences.at_bound = True, reason == "length"
        special = token.id in self._reading.vocabulary.special
        if token.logprob is None:
            info = _shared_info(token.id, own, special)
        else:
            alternatives = tuple(starmap(self._alternative, token.alternatives))
            info = TokenInfo(token.id, own, special, token.logprob, alternatives)
        shown = self._gate.feed(Delta(self._blank.index, text, reasoning, info), reason is not None)
        self._deltas += shown
        if reason is None and self._gate.ended_by is None:
            return self._withholds or not shown or self._generation.put(*shown)
        self._generation.put(*self._ending(shown, reason))
        return False

    def failed(self, error: Exception) -> None:
        self._generation.fail(error)

    def _count_thought(self) -> None:
        self._thought_tokens += 1
        bounds = self._bounds
        spent = self._thought_tokens >= bounds.thought or self._tokens >= bounds.thought_until
        if spent and self._reader.thinking and not self.forced:
            self.forced += self._reading.vocabulary.encode(self._reader.end_of_thought)
            self._closed_thought = True

    def _alternative(self, token: int, logprob: float) -> TokenInfo:
        vocabulary = self._reading.vocabulary
        return TokenInfo(token, token_text(vocabulary, token), token in vocabulary.special, logprob)

    def _ending(self, shown: list[Delta], reason: FinishReason | None) -> list[Event]:
        text = "".join(delta.text for delta in self._deltas)
        reply = replace(
            self._blank,
            usage=Usage(self._blank.usage.prompt_tokens, self._cached_tokens, self._tokens),
            timing=Timing(self._first_token, time.perf_counter() - self._reading.arrival),
        )
        if self._withholds:
            return written(reply, self._oversight.replacement(text))
        cut = self._cut(reason)
        reason = reason if reason and cut in (None, "length") else "stop_sequence"
        care, added = self._oversight.ending(
            text, self._screen.finding if self._screen and cut == "screen" else None
        )
        warnings = [_WARNINGS.get(cut), self._closed_thought and _THOUGHT_CLOSED]
        spans = [self._offer.calls_in(each) for each in self._reader.call_texts] if self._offer else []
        calls = tuple(call for span in spans for call in span if cut != "screen")
        if not all(spans):
            warnings.append(_UNFINISHED_CALL)
        elif not (text or added or calls):
            thinking = self._reader.thinking and reason != "length"
            why = "the model ended while it was still thinking" if thinking else _WHY_EMPTY[reason]
            warnings.append(f"The reply is empty, because {why}.")
        reply = replace(
            reply,
            text=text + added,
            finish_reason="eos_token" if calls else reason,
            tool_calls=calls,
            reasoning_tokens=self._thought_tokens,
            cut=cut,
            care=care,
            warnings=(*reply.warnings, *(warning for warning in warnings if isinstance(warning, str))),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            tokens=tuple(one.token for one in self._deltas if one.token and one.token.logprob is not None),
        )
        return [*shown, *([Delta(reply.index, added)] if added else []), reply]

    def _cut(self, reason: FinishReason | None) -> Cut | None:
        guard = self._gate.ended_by
        if guard is not None and guard is not self._sentences:
            return "screen" if guard is self._screen else "loop"
        return "length" if reason == "length" else None
