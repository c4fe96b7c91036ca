"""How often recall brings back the turns that answer a question, on LoCoMo's long chats.

python -m conversation.bench.recall locomo10.json
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from conversation import EndpointHandler

BUDGET = {"history_tokens": 2048, "recall_tokens": 1024}
SMALL_TALK = (
    "Hi!", "Thanks, that helps.", "ok", "Good morning, how are you today?", "lol", "Sounds good to me",
    "Cool, see you tomorrow", "What's up?", "Haha, fair enough", "Nice weather today, isn't it?", "Go on",
    "I'm fine, and you?", "That makes sense.", "Have a great weekend!", "Sorry, I was away for a bit",
    "Tell me a joke", "Hmm, not sure", "Are you still there?", "You're the best", "Gotta run, bye",
    "Morning! Sleep well?", "No problem at all", "How have you been?", "That's hilarious", "Same here",
    "I'll give it a shot", "Wow, no way!", "How's it going?", "Alright, talk soon", "Yes please",
    "You made my day", "Oh I see", "Long time no see!", "Not bad, thanks", "That's so kind of you",
    "Can't complain", "Happy Friday!", "I'm a little bored", "Okay, will do", "Sweet dreams",
)  # fmt: skip

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class LongChat:
    messages: Messages
    questions: list[tuple[str, set[int]]]  # each with the indexes of its evidence


def read_chats(path: Path, *, timestamps: bool, names: bool) -> Iterator[LongChat]:
    """Questions count if they are of categories 1 to 4 and all their evidence is found."""
    for sample in json.loads(path.read_bytes()):
        chat, messages, indexes = sample["conversation"], list[dict[str, str]](), {}
        for session in (key for key in chat if re.fullmatch(r"session_\d+", key)):
            moment = datetime.strptime(chat[f"{session}_date_time"], "%I:%M %p on %d %B, %Y")
            for turn in chat[session]:
                indexes[turn["dia_id"]] = len(messages)
                role = "user" if turn["speaker"] == chat["speaker_a"] else "assistant"
                content = f"{turn['speaker']}: {turn['text']}" if names else turn["text"]
                stamp = {"timestamp": moment.isoformat()} if timestamps else {}
                messages.append({"role": role, "content": content, **stamp})
        questions = []
        for entry in sample["qa"]:
            evidence = re.findall(r"D\d+:\d+", " ".join(entry["evidence"]))
            if entry["category"] <= 4 and evidence and indexes.keys() >= set(evidence):
                questions.append((entry["question"], {indexes[turn] for turn in evidence}))
        yield LongChat(messages, questions)


def ask(handler: EndpointHandler, messages: Messages, text: str, **parameters: Any) -> dict[str, Any]:
    inputs = [*messages, {"role": "user", "content": text}]
    return handler({"inputs": inputs, "parameters": {"dry_run": True, **parameters}})[0]


def answerable(handler: EndpointHandler, chat: LongChat, **budget: int) -> list[bool]:
    """For each question, whether all its evidence is in the prompt."""
    found = []
    for question, evidence in chat.questions:
        report = ask(handler, chat.messages, question, **budget)["conversation"]
        found.append(all(turn >= report["dropped_turns"] or turn in report["recalled"] for turn in evidence))
    return found


def report_recall(handler: EndpointHandler, label: str, chats: list[LongChat], **budget: int) -> None:
    results = [answerable(handler, chat, **budget) for chat in chats]
    every = [found for result in results for found in result]
    each = " ".join(f"{statistics.mean(result):.0%}" for result in results)
    print(f"{label:32}{statistics.mean(every):6.1%} of {len(every)} questions (by chat: {each})")


def report_small_talk(handler: EndpointHandler, chats: list[LongChat]) -> None:
    reports = [
        ask(handler, chat.messages, text, **BUDGET)["conversation"] for chat in chats for text in SMALL_TALK
    ]
    share = statistics.mean(bool(report["recalled"]) for report in reports)
    print(f"{'small talk that recalls anything':32}{share:6.1%} of {len(reports)} messages")


def report_follow_ups(handler: EndpointHandler, chat: LongChat, turns: int = 60) -> None:
    """Replays the chat's end at the default budgets. What a prompt shares with the last is cached."""
    with_recall, without, shares, previous = [], [], [], list[int]()
    asked = [index for index, message in enumerate(chat.messages) if message["role"] == "user"][-turns:]
    for index in asked:
        earlier, text = chat.messages[:index], chat.messages[index]["content"]
        start = time.perf_counter()
        ids = ask(handler, earlier, text)["prompt_ids"]
        middle = time.perf_counter()
        ask(handler, earlier, text, recall_tokens=0)
        if previous:
            with_recall.append(middle - start)
            without.append(time.perf_counter() - middle)
            same = next(
                (n for n, pair in enumerate(zip(ids, previous, strict=False)) if pair[0] != pair[1]), 0
            )
            shares.append(same / len(ids))
        previous = ids
    print(
        f"follow-ups on a {len(chat.messages)}-turn chat: {statistics.mean(shares):.0%} of a prompt cached;",
        f"a dry run takes {1000 * statistics.median(with_recall):.1f} ms,",
        f"at worst {1000 * max(with_recall):.1f} ms,",
        f"and {1000 * statistics.median(without):.1f} ms with recall off",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("locomo", type=Path, help="LoCoMo's JSON file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--names", action="store_true", help="lead each turn with its speaker's name")
    arguments = parser.parse_args()
    handler = EndpointHandler(model=arguments.model, care="off")
    plain, dated = (
        list(read_chats(arguments.locomo, timestamps=stamps, names=arguments.names))
        for stamps in (False, True)
    )
    report_follow_ups(handler, max(dated, key=lambda chat: len(chat.messages)))
    report_small_talk(handler, plain)
    report_recall(handler, "newest turns only", plain, **BUDGET | {"recall_tokens": 0})
    report_recall(handler, "recall", plain, **BUDGET)
    report_recall(handler, "recall, with timestamps", dated, **BUDGET)


if __name__ == "__main__":
    main()
