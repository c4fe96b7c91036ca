"""What two replicas do to the cache hit rate, and what killing one does to requests.

python -m conversation.bench.replicas --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil

from conversation.client import Client
from conversation.errors import ServiceError
from conversation.server.listen import bind

_TOPICS = ("sleep", "money", "running", "my thesis", "my sister", "a new job", "cooking", "moving house")
_START_SECONDS = 300


@dataclass(frozen=True)
class Served:
    url: str
    process: psutil.Popen

    def wait_for(self, replicas: int) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                with urlopen(f"{self.url}/health", timeout=_START_SECONDS) as response:
                    if json.load(response)["replicas"] == replicas:
                        return
            except OSError:
                pass
            time.sleep(0.2)
        raise ServiceError(f"The server did not get {replicas} replicas up: see its log.")

    def replica(self, number: int) -> psutil.Process:
        """Ray names each worker after its application. Only this server's own are looked at."""
        title = f"-{self.url.rpartition(':')[2]}-{number}:Replica"
        [worker] = [child for child in self.process.children(True) if title in " ".join(_command_of(child))]
        return worker


def _command_of(process: psutil.Process) -> list[str]:
    return process.as_dict(["cmdline"])["cmdline"] or []


@contextmanager
def served(replicas: int, *flags: str, log: Any = subprocess.DEVNULL) -> Iterator[Served]:
    with bind("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "conversation", "serve", "--host", "127.0.0.1", "--port", str(port)]
    with psutil.Popen([*command, "--replicas", str(replicas), *flags], stdout=log, stderr=log) as process:
        try:
            server = Served(f"http://127.0.0.1:{port}", process)
            server.wait_for(replicas)
            yield server
        finally:
            if process.poll() is None:
                process.terminate()


def follow_up_hits(url: str, chats: int, turns: int, at_once: int = 4) -> float:
    """The share of follow-ups whose cache covered all but the last page or two of the turn before."""

    def hit(number: int, turn: int) -> bool:
        client = clients[number]
        before = client.last.get("usage", {}).get("prompt_tokens", 0)
        topics = ", ".join(random.Random(f"{number} {turn}").choices(_TOPICS, k=12))
        client.send(f"Chat {number}, day {turn}. This week I keep thinking about {topics}. What comes first?")
        return client.last["usage"]["cached_tokens"] > before - 32

    clients, order = [Client(url, max_new_tokens=8) for _ in range(chats)], random.Random(0)
    with ThreadPoolExecutor(at_once) as pool:
        # Shuffled, so that taking turns between replicas can't pass for routing.
        rounds = [
            list(pool.map(hit, order.sample(range(chats), chats), [turn] * chats)) for turn in range(turns)
        ]
    return sum(map(sum, rounds[1:])) / (chats * (turns - 1))


def requests_around_a_kill(server: Served, streams: int, tokens: int) -> Counter[tuple[str, str]]:
    """Kills replica 0 under running streams. Counts how they end, and how requests sent right after do."""
    victim = server.replica(0)
    with ThreadPoolExecutor(streams) as pool:
        running = list(pool.map(lambda n: _stream(server.url, f"Story {n}", tokens), range(streams)))
        victim.kill()
        later = pool.map(lambda n: _ending(_stream(server.url, f"Later {n}", 4)), range(streams))
        outcomes = Counter(("sent after the kill", ending) for ending in later)
    return outcomes + Counter((f"running on {each.headers['x-replica']}", _ending(each)) for each in running)


def _stream(url: str, prompt: str, tokens: int) -> HTTPResponse | HTTPError:
    """Returns at the first token. The bias keeps the model from ending early."""
    payload = {"prompt": prompt, "max_tokens": tokens, "stream": True, "logit_bias": {"100": 100}}
    try:
        return urlopen(Request(f"{url}/v1/completions", json.dumps(payload).encode()), timeout=_START_SECONDS)
    except HTTPError as error:
        return error


def _ending(response: HTTPResponse | HTTPError) -> str:
    with response:
        last = response.read().strip().rpartition(b"\n")[2].removeprefix(b"data: ")
    return "finished" if last == b"[DONE]" else "error" if "error" in json.loads(last) else "cut short"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    flags = ("--model", arguments.model, "--care", "off", "--no-speculation")
    with served(1, *flags) as server:
        one = follow_up_hits(server.url, arguments.chats, arguments.turns)
    print(f"Follow-ups that hit the cache on one replica: {one:.0%}", flush=True)
    with served(2, *flags) as server:
        two = follow_up_hits(server.url, arguments.chats, arguments.turns)
        print(f"On two: {two:.0%}, which is {two / one:.2f} times as often", flush=True)
        for (group, ending), count in sorted(requests_around_a_kill(server, 8, 200).items()):
            print(f"Killing replica 0, requests {group}: {count} {ending}", flush=True)
        server.wait_for(2)
        print("The killed replica came back.")


if __name__ == "__main__":
    main()
