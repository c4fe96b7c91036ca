"""Loads a model with its personas, and starts replies on it."""

import copy
import json
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from functools import cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self

from conversation.chat.calls import compile_offer
from conversation.chat.generation import Generation
from conversation.chat.listener import Reading, ReplyListener, written
from conversation.chat.planner import Plan, Planner
from conversation.chat.retrieval import documents_of, new_retriever
from conversation.dialogue.recall import Past
from conversation.dialogue.reply import Detokenizer, token_text
from conversation.engine import choice
from conversation.engine.grammar import CompiledGrammar, Grammars
from conversation.engine.interface import Engine, EngineOptions, Job
from conversation.errors import EngineError, ForbiddenError, InputError, LimitError
from conversation.model.files import Progress, find_model
from conversation.personas import PersonaLibrary
from conversation.settings import Settings
from conversation.textfiles import well_formed
from conversation.turns import Turns
from conversation.types import (
    Caller,
    ChatRequest,
    Decoding,
    EngineInfo,
    MemoryRequest,
    Reply,
    Request,
    Sampling,
    Usage,
)

if TYPE_CHECKING:
    from conversation.chat.memory import Memory
    from conversation.chat.pending import PendingExchange

_NO_STORE = "Nothing was kept or recalled for `user_id`, because no `store` is set."
_SPAN_BYTES = 64  # of JSON, for one token with its place; each character may be one

_MOST_SKIPPED = 16  # characters of white space that a token may have swallowed

_Compiled = dict[int, tuple[CompiledGrammar, tuple[str, ...]]]


class Chat:
    """Safe to use from any thread. Without a store, it keeps nothing about a user but bounded caches."""

    def __init__(
        self,
        settings: Settings,
        *,
        progress: Progress | None = None,
        engine: Engine | None = None,
        load_engine: bool = True,
    ) -> None:
        """With `load_engine` false it reads no weights, and serves only dry runs."""
        self.settings = settings
        self.model_name = settings.model
        # Whatever can be wrong in the settings shows before the long wait for weights.
        self.personas = PersonaLibrary(settings.persona, settings.persona_dir, settings)
        self._files = find_model(
            settings.model, settings.revision, settings.trust_remote_code, settings.adapter
        )
        retriever = new_retriever(settings)
        self._planner = Planner(settings, self._files, retriever, documents_of(self.personas, retriever))
        self._memory: Memory | None = None
        if settings.store:
            from conversation.chat import memory  # only a store needs SQLAlchemy, which is slow to import

            location = settings.store.get_secret_value()
            self._memory = memory.Memory(location, settings.store_days, retriever, self._planner.care)
        self._vocabulary, self._end_tokens = self._planner.vocabulary, self._planner.end_tokens
        self._token_text = cache(partial(token_text, self._vocabulary))
        self.caller, self._abandoned, self._turns = Caller(), threading.Event(), Turns()
        if engine is None and load_engine:
            options = {field.name: getattr(settings, field.name) for field in fields(EngineOptions)}
            engine = choice.load_engine(self._files, EngineOptions(**options), progress)
        self._engine = engine
        self.context_length = engine.info.context_length if engine else self._files.context_length
        # A tokenizer of its own, since the vocabulary has changed ours.
        vocab_size = engine.info.vocab_size if engine else 0
        self._grammars = Grammars(self._files.load_tokenizer, vocab_size, self._end_tokens)

    def for_caller(self, caller: Caller, abandoned: threading.Event | None = None) -> Self:
        """The same bot, held to what `caller` may do. Once `abandoned` is set, it begins no more work."""
        view = copy.copy(self)
        view.caller, view._abandoned = caller, abandoned or threading.Event()
        view.personas = self.personas.for_caller(caller)
        return view

    def turn(self, heavy: bool) -> AbstractContextManager[None]:
        """Waits for this caller's turn at a piece of work that the engine doesn't do."""
        return self._turns.take(self.caller.name, self._abandoned, heavy)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise EngineError("No model was loaded, so only dry runs are possible.")
        return self._engine

    @property
    def info(self) -> EngineInfo:
        return self.engine.info

    def warm_up(self, grammars: bool = True) -> None:
        """For a service, which would rather start a little later than keep its first users waiting."""
        if self._planner.care:
            self._planner.care.warm_up()
        if grammars:
            self._grammars.warm_up()

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._grammars.close()
        if self._memory:
            self._memory.close()

    def count_tokens(self, text: str) -> int:
        return self._vocabulary.count(well_formed(text))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[tuple[int, str, int, int]]:
        """Each token of a raw prompt: its id, its text, and where that starts and stops, in characters."""
        if len(text) > (most := self.settings.max_response_bytes // _SPAN_BYTES):
            raise LimitError(
                f"At most {most:,} characters are tokenized at a time: "
                "send fewer, or raise `max_response_bytes`."
            )
        text = well_formed(text)
        spans, opening = self._vocabulary.spans(text), self._vocabulary.opening
        if add_special_tokens and [span[0] for span in spans[: len(opening)]] != opening:
            spans = [*((token, 0, 0) for token in opening), *spans]
        return [(token, text[start:stop], start, stop) for token, start, stop in spans]

    def locate(self, ids: Sequence[int], text: str) -> list[tuple[int, str, int, int]]:
        """As `tokenize`, for a chat's prompt, whose text alone doesn't show what was typed."""
        detokenizer, tokens, stop = Detokenizer(self._vocabulary), [], 0
        for token in ids:
            piece = self._vocabulary.special.get(token) or detokenizer.feed(token)
            piece = piece if text.startswith(piece, stop) else piece.lstrip()  # the tokenizer added the space
            start = text.find(piece, stop, stop + len(piece) + _MOST_SKIPPED)
            start, stop = (stop, stop) if start < 0 else (start, start + len(piece))
            tokens.append((token, text[start:stop], start, stop))
        return tokens

    def start(self, requests: Sequence[Request]) -> Generation:
        """Returns at once. If any request is wrong, it raises InputError and starts none."""
        arrival = time.perf_counter()
        if not (self.caller.raw_routes or all(isinstance(request, ChatRequest) for request in requests)):
            raise ForbiddenError("This API key allows no raw prompts: use a chat route.")
        requests, exchanges = self._with_memory(requests)
        pasts = [exchange.past if exchange else Past() for exchange in exchanges]
        plans = self._planner.plans(requests, self.context_length, self.personas, pasts, self.turn)
        verdicts = [plan.oversight.verdict for plan in plans if plan.oversight.verdict]
        generation = Generation(sum(len(plan.samplings) for plan in plans), verdicts, self.settings)
        samples = [
            (
                request.decoding,
                plan,
                sampling,
                None if number else exchange,
            )  # the first sample is the one kept
            for request, plan, exchange in zip(requests, plans, exchanges, strict=True)
            for number, sampling in enumerate(plan.samplings)
        ]
        jobs, endings = [], []
        compiled: _Compiled = {}
        for index, (decoding, plan, sampling, exchange) in enumerate(samples):
            blank = self._blank_reply(index, plan, sampling)
            sink = self._memory.keeping(exchange, generation) if self._memory and exchange else generation
            if plan.dry_run:
                generation.put(blank)
            elif exchange and exchange.earlier_reply:
                blank = replace(blank, tool_calls=exchange.earlier_reply.tool_calls)
                generation.put(*written(blank, exchange.earlier_reply.content.removeprefix(exchange.begun)))
            elif not plan.oversight.needs_model:
                endings.append((sink, written(blank, plan.oversight.replacement())))
            else:
                reading = Reading(self._vocabulary, plan, self._end_tokens, arrival)
                grammar, warnings = self._grammar(decoding, plan, compiled)
                listener = ReplyListener(sink, replace(blank, warnings=blank.warnings + warnings), reading)
                jobs.append(self._job(decoding, plan, sampling, listener, grammar))
        for sink, events in endings:  # only now, when no request can be refused any more
            sink.put(*events)
        if jobs:
            generation.run(self.engine, jobs)
        return generation

    def manage_memory(self, request: MemoryRequest) -> dict[str, Any]:
        """Adds, exports or forgets, and returns when that is done."""
        if self._memory is None:
            raise InputError("`memory` needs a store, and none is set: set `store`.")
        persona = self.personas.key_of(request.persona) if request.action == "add" else ""
        return self._memory.manage(request, self.caller.name, persona, self.turn)

    def _with_memory(
        self, requests: Sequence[Request]
    ) -> tuple[list[Request], list["PendingExchange | None"]]:
        """The requests with the turns that the store supplies, and for each what is to be kept of it."""
        whole, exchanges = list(requests), list["PendingExchange | None"]([None] * len(requests))
        for number, request in enumerate(requests):
            if not isinstance(request, ChatRequest):
                continue
            if request.chat_id and (not request.user_id or len(requests) > 1):
                raise InputError("`chat_id` takes one conversation and a `user_id`.")
            if request.user_id and not self._memory:
                whole[number] = replace(request, warnings=(*request.warnings, _NO_STORE))
            elif request.user_id and self._memory:
                if request.request_id and number:
                    request = replace(request, request_id=f"{request.request_id}\n{number}")
                exchange = self._memory.open(request, self.caller.name, self.personas.key_of(request.persona))
                whole[number], exchanges[number] = exchange.request, exchange
        return whole, exchanges

    def _blank_reply(self, index: int, plan: Plan, sampling: Sampling) -> Reply:
        prompt = plan.prompt
        return Reply(
            index,
            text="",
            finish_reason="length",
            usage=Usage(prompt_tokens=len(prompt.ids)),
            seed=sampling.seed,
            dropped_turns=prompt.dropped_turns,
            recalled=prompt.recalled,
            remembered=prompt.remembered,
            sources=prompt.sources,
            shortened=prompt.shortened,
            care=plan.oversight.verdict,
            warnings=(*plan.warnings, *(self._engine.info.warnings if self._engine else ())),
            prompt=prompt.text if plan.dry_run else None,
            prompt_ids=tuple(prompt.ids) if plan.dry_run else None,
        )

    def _job(
        self,
        decoding: Decoding,
        plan: Plan,
        sampling: Sampling,
        listener: ReplyListener,
        grammar: CompiledGrammar | None,
    ) -> Job:
        owner = (self.caller.name, plan.user or decoding.user)
        return Job(
            plan.prompt.ids,
            plan.bounds.total,
            listener,
            sampling,
            self._end_tokens,
            decoding.logprobs,
            listener.constraint(grammar) if grammar else None,
            decoding.cache_salt,
            shared_prefixes=plan.prompt.shared_prefixes,
            token_text=self._token_text,
            forced=listener.forced,
            key_name=self.caller.name,
            owner=sha256(json.dumps(owner).encode()).hexdigest() if any(owner) else "",
            public_tokens=plan.public_tokens,
        )

    def _grammar(
        self, decoding: Decoding, plan: Plan, compiled: _Compiled
    ) -> tuple[CompiledGrammar | None, tuple[str, ...]]:
        """What holds a reply, with warnings. It is compiled once for all the samples that share it."""
        compile_one = partial(self._grammars.compile, owner=self.caller.name, turn=self.turn)
        key = id(plan.offer or decoding.grammar)
        if key not in compiled and plan.offer:
            compiled[key] = compile_offer(plan.offer, self._vocabulary, self._end_tokens, compile_one)
        elif key not in compiled and decoding.grammar:
            compiled[key] = compile_one(decoding.grammar), ()
        return compiled.get(key, (None, ()))
