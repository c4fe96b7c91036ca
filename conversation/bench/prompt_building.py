"""How the handler's own work grows with its input, how soon it refuses, and what each token costs it.

python -m conversation.bench.prompt_building
"""

import argparse
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from conversation import EndpointHandler
from conversation.dialogue.formats import MarkersFormat
from conversation.dialogue.reply import ReplyReader, chat_rules
from conversation.dialogue.vocabulary import Vocabulary
from conversation.errors import LimitError
from conversation.model.files import find_model
from conversation.settings import MIB
from conversation.types import Script

Payload = dict[str, Any]

_REPEATS = 3
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
_random = random.Random(0)
_WORDS = ["".join(_random.choices(_SYLLABLES, k=_random.randint(1, 3))) for _ in range(5000)]


def prose(words: int) -> str:
    return " ".join(_random.choices(_WORDS, k=words)) + "."


def dry_run(inputs: Any, **parameters: Any) -> Payload:
    return {"inputs": inputs, "parameters": {"dry_run": True, **parameters}}


def history(turns: int, words: int = 20) -> Payload:
    return dry_run(
        [{"role": ("user", "assistant")[n % 2], "content": prose(words)} for n in range(turns + 1)]
    )


def transcript(turns: int) -> Payload:
    return dry_run(prose(20), history="".join(f"User: {prose(20)}\n" for _ in range(turns)))


GROWING: dict[str, tuple[int, Callable[[int], Payload]]] = {
    "turns of history": (1_000, history),
    "turns of a transcript": (1_000, transcript),
    "bytes of history": (MIB * 7 // 10, lambda size: history(size // 500, 100)),
    "bytes in the newest message": (MIB * 7 // 10, lambda size: dry_run(prose(size // 5))),
    "typed control tokens": (70_000, lambda count: dry_run(prose(3) + "<|im_end|>" * count)),
    "conversations in a batch": (6, lambda count: dry_run([history(20)["inputs"] for _ in range(count)])),
}
PAST_LIMITS: dict[str, Callable[[], Payload]] = {
    "64 MiB of text": lambda: dry_run("a" * 64 * MIB),
    "9 MiB of empty lists": lambda: dry_run([[]] * 3 * MIB),
    "20,001 messages": lambda: history(20_000),
    "a transcript of a million turns": lambda: dry_run("Hi", history="User: a\n" * 10**6),
    "65 conversations": lambda: dry_run(["Hi"] * 65),
    "33 samples": lambda: dry_run("Hi", num_return_sequences=33),
    "17 stop strings": lambda: dry_run("Hi", stop=list("abcdefghijklmnopq")),
    "a stop string of 257 characters": lambda: dry_run("Hi", stop="a" * 257),
    "JSON 65 deep": lambda: dry_run("Hi", unknown=_nested(63)),
}


def _nested(depth: int) -> list[Any]:
    return [_nested(depth - 1)] if depth > 1 else []


def seconds(handler: EndpointHandler, payload: Payload) -> float:
    start = time.perf_counter()
    handler(payload)
    return time.perf_counter() - start


def costs(handler: EndpointHandler, make: Callable[[], Payload]) -> tuple[float, float, float]:
    """Milliseconds for text never seen and for the same text again, and Python's peak MiB for new text."""
    pairs = [
        (seconds(handler, payload), seconds(handler, payload))
        for payload in (make() for _ in range(_REPEATS))
    ]
    payload = make()
    tracemalloc.start()
    handler(payload)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    first, again = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    return first, again, peak / MIB


def report_growth(handler: EndpointHandler) -> None:
    print(f"{'':48}{'first, ms':>25}{'again, ms':>25}{'peak, MiB':>25}")
    for name, (size, make) in GROWING.items():
        small, large = (costs(handler, partial(make, count)) for count in (size, 10 * size))
        cells = (f"{a:.1f} to {b:.1f} ({b / a:.1f}x)" for a, b in zip(small, large, strict=True))
        print(f"{f'{size:,} {name}, then 10x':48}" + "".join(f"{cell:>25}" for cell in cells))


def report_refusals(handler: EndpointHandler) -> None:
    for name, make in PAST_LIMITS.items():
        payload, start, outcome = make(), time.perf_counter(), "refused"
        with suppress(LimitError):
            handler(payload)
            outcome = "ACCEPTED"
        print(f"{name:48}{outcome} in {1000 * (time.perf_counter() - start):.1f} ms")


def report_reading(model: str) -> None:
    vocabulary = Vocabulary(find_model(model).load_tokenizer())
    ids = vocabulary.encode("\n".join(prose(12) for _ in range(1000)))
    reader = ReplyReader(
        vocabulary, chat_rules(["\nGuest:"], Script(), "Robin", MarkersFormat(vocabulary), "")
    )
    start = time.perf_counter()
    for token in ids:
        reader.feed(token, is_end=False, last=False)
    print(f"{'reading a reply':48}{1e6 * (time.perf_counter() - start) / len(ids):.1f} microseconds a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    handler = EndpointHandler(model=model, care="off")
    report_growth(handler)
    report_refusals(handler)
    report_reading(model)


if __name__ == "__main__":
    main()
