"""The soak benchmark's requests. Each follows from its number alone, so it can be made again."""

import random
from typing import Any

from conversation.bench.traffic import Outcome, Shot

_WORDS = ("morning", "river", "deadline", "garden", "sister", "budget", "piano", "sleep", "letter", "exam")
_TURNS = 4
_TOKENS = 12
_BAD: tuple[dict[str, Any] | bytes, ...] = (
    b'{"inputs": "cut',
    b"[" * 5000,
    b"\xff\xfe\x00",
    {},
    {"inputs": 7, "messages": 7},
    {"inputs": None, "messages": [{"role": "user", "content": ""}]},
    {"inputs": "Hi", "parameters": {"temperature": "warm"}},
    {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": "("}}},
)


def kind_of(number: int) -> str:
    return random.Random(f"kind {number}").choices(("good", "leaves", "bad"), (8, 1, 1))[0]


def _messages(number: int) -> list[dict[str, str]]:
    """Neighbouring numbers are turns of one chat, so they share a prefix that nobody else has."""
    chat, turn = divmod(number, _TURNS)
    dice = random.Random(chat)
    texts = [f"{chat} {' '.join(dice.choices(_WORDS, k=dice.randint(3, 30)))}" for _ in range(2 * turn + 1)]
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def shot_for(number: int) -> Shot:
    dice, kind = random.Random(f"shot {number}"), kind_of(number)
    route = dice.choice(("/", "/v1/chat/completions", "/generate"))
    if kind == "bad":
        return Shot(route, dice.choice(_BAD))
    messages, stream = _messages(number), dice.random() < 0.5
    tokens = 20 * _TOKENS if kind == "leaves" else _TOKENS
    sampling = dice.choice(({"temperature": 0}, {"temperature": 0.5, "top_k": 8, "seed": number}))
    if route == "/v1/chat/completions":
        body: dict[str, Any] = {
            "messages": messages,
            "max_tokens": tokens,
            "n": dice.choice((1, 1, 2)),
            **sampling,
        }
    else:
        inputs = messages if route == "/" else f"{messages[0]['content']} {number}"
        body = {"inputs": inputs, "parameters": {"max_new_tokens": tokens, **sampling}}
    return Shot(route, body | {"stream": stream}, dice.uniform(0, 0.05) if kind == "leaves" else None)


def texts_of(outcome: Outcome) -> tuple[str, ...] | None:
    """The replies in an answer of any of these routes, or None if it failed."""
    texts: dict[int, str] = {}
    for event in outcome.events():
        if isinstance(event, list):
            return tuple(result["generated_text"] for result in event)
        if "error" in event:
            return None
        for choice in event.get("choices") or ():
            part = (choice.get("delta") or choice.get("message") or {}).get("content", "")
            texts[choice["index"]] = texts.get(choice["index"], "") + part
        if "choices" not in event:
            texts[0] = texts.get(0, "") + (
                event["token"]["text"] if "token" in event else event["generated_text"]
            )
    return tuple(text for _, text in sorted(texts.items()))
