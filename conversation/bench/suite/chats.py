"""Chats of many turns: several at once, and one that has outgrown its budget."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import mean, median

import numpy as np

from conversation.bench.prompt_building import history, seconds
from conversation.bench.suite.bot import Bot, new_salt, running
from conversation.bench.suite.probe import memory_in_use
from conversation.bench.suite.report import OURS, Measure
from conversation.bench.suite.session import DEFAULTS, Session
from conversation.bench.suite.texts import QUESTIONS
from conversation.bench.suite.workload import Messages, said, turn_text
from conversation.endpoint_handler import EndpointHandler
from conversation.types import Reply

REPLAY = Measure("Replay, prefill included", "tok/s")
REPLAY_FIRST = Measure("Replay, first token, median", "ms")
REPLAY_SLOW = Measure("Replay, first token, 95th percentile", "ms")
REPLAY_CACHED = Measure("Replay, share from the cache", "%")
REPLAY_MEMORY = Measure("Replay, peak memory", "GB")
LONG_CACHED = Measure("Long chat, share from the cache", "%")
LONG_FIRST = Measure("Long chat, first token, median", "ms")
PROMPT = Measure("Building a prompt from 10,000 turns", "ms")

_EARLIER_TURNS = 700
_FOLLOW_UPS = 40
_SHORT_REPLY_TOKENS = 32


def measure_replay(session: Session) -> None:
    plan, report = session.plan, session.report
    session.announce(f"Replaying {plan.conversations} chats at once")
    later = [f"{turn_text(turn)} {QUESTIONS[turn % len(QUESTIONS)]}" for turn in range(1, plan.turns)]
    with running(session.plain) as bot, ThreadPoolExecutor(plan.conversations) as users:
        bot.ask_cold([said("user", QUESTIONS[0])], 4)
        for _ in range(plan.repeats):
            openings = [
                session.workload.prompt(plan.prompt_tokens).messages for _ in range(plan.conversations)
            ]
            salt, start = new_salt(), time.perf_counter()
            chats = [
                users.submit(_converse, bot, opening, later, plan.new_tokens, salt) for opening in openings
            ]
            replies = [reply for chat in chats for reply in chat.result()]
            elapsed = time.perf_counter() - start
            usages, waits = [one.usage for one in replies], [1000 * one.timing.first_token for one in replies]
            report.add(REPLAY, sum(usage.completion_tokens for usage in usages) / elapsed)
            report.add(REPLAY_FIRST, median(waits))
            report.add(REPLAY_SLOW, float(np.percentile(waits, 95)))
            cached = sum(usage.cached_tokens for usage in usages)
            report.add(REPLAY_CACHED, 100 * cached / sum(usage.prompt_tokens for usage in usages))
        report.add(REPLAY_MEMORY, memory_in_use().peak / 1e9)


def measure_long_chat(session: Session) -> None:
    """Once only: the share from the cache doesn't vary, and the time is a median over the turns."""
    session.announce("Continuing a long chat")
    earlier = [said(("user", "assistant")[turn % 2], turn_text(turn)) for turn in range(_EARLIER_TURNS + 1)]
    later = [turn_text(len(earlier) + turn) for turn in range(_FOLLOW_UPS)]
    runners = {OURS: session.plain} | (
        {DEFAULTS: session.defaults} if "defaults" in session.plan.parts else {}
    )
    for runner, settings in runners.items():
        with running(settings) as bot:
            follow_ups = _converse(bot, earlier, later, _SHORT_REPLY_TOKENS, new_salt())[1:]
        shares = [reply.usage.cached_tokens / reply.usage.prompt_tokens for reply in follow_ups]
        session.report.add(LONG_CACHED, 100 * mean(shares), runner)
        session.report.add(
            LONG_FIRST, 1000 * median(reply.timing.first_token for reply in follow_ups), runner
        )


def measure_prompts(session: Session) -> None:
    session.announce("Building long prompts")
    settings = session.defaults.model_copy(update={"allow_dry_run": True})
    with closing(EndpointHandler(**settings.model_dump())) as handler:
        seconds(handler, history(1_000))
        for _ in range(session.plan.repeats):
            session.report.add(PROMPT, 1000 * seconds(handler, history(10_000)))
            session.report.add(PROMPT, 1000 * seconds(handler, history(1_000)), "from 1,000 turns")


def _converse(bot: Bot, messages: Messages, later: list[str], new_tokens: int, salt: str) -> list[Reply]:
    """As a client does: each reply goes back as text, with the next message."""
    replies = bot.ask([messages], new_tokens, salt)
    for text in later:
        messages = [*messages, said("assistant", replies[-1].text), said("user", text)]
        replies += bot.ask([messages], new_tokens, salt)
    return replies
