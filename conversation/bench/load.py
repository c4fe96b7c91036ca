"""What the server costs beside the handler, and how it behaves under a crowd.

python -m conversation.bench.load --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import operator
import statistics
import time
import uuid
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conversation.bench.loopback import serving
from conversation.bench.traffic import Outcome, Shot, client_processes, fire, fire_all
from conversation.server.app import create_app
from conversation.server.options import ServerOptions
from conversation.server.service import keep_responsive

if TYPE_CHECKING:
    from conversation import EndpointHandler

_LEAST_SHARE = 0.95
_SLOWEST_HEALTH_SECONDS = 0.1
_PROBE_SECONDS = 0.02
_PLACES = ("a harbour", "a library", "a glacier", "a market", "a vineyard", "a station", "a desert", "a zoo")


def _payloads(count: int, tokens: int, stream: bool = False) -> list[dict[str, Any]]:
    """The same greedy replies every time. A new salt keeps a run from reusing the cache of the last."""
    parameters = {"max_new_tokens": tokens, "cache_salt": uuid.uuid4().hex}
    asks = [f"Write a long story about {_PLACES[n % len(_PLACES)]}, part {n + 1}." for n in range(count)]
    return [{"inputs": ask, "parameters": parameters, "stream": stream} for ask in asks]


def _result(outcome: Outcome) -> dict[str, Any]:
    last = outcome.events()[-1]
    return last[0] if isinstance(last, list) else last


def _speed(results: list[dict[str, Any]], seconds: float) -> float:
    return sum(result["usage"]["completion_tokens"] for result in results) / seconds


def _handler_speed(handler: "EndpointHandler", payloads: list[dict[str, Any]]) -> float:
    with ThreadPoolExecutor(len(payloads)) as threads:
        start = time.perf_counter()
        results = [result for (result,) in threads.map(handler, payloads)]
        return _speed(results, time.perf_counter() - start)


def _server_speed(clients: Executor, url: str, payloads: list[dict[str, Any]]) -> float:
    shots = [Shot("/", payload) for payload in payloads]
    outcomes, seconds = clients.submit(fire_all, url, shots, len(shots)).result()
    return _speed([_result(outcome) for outcome in outcomes], seconds)


def compare(
    handler: "EndpointHandler", clients: Executor, url: str, users: int, tokens: int, rounds: int
) -> bool:
    ways = {
        "handler": lambda: _handler_speed(handler, _payloads(users, tokens)),
        "server": lambda: _server_speed(clients, url, _payloads(users, tokens)),
        "streamed": lambda: _server_speed(clients, url, _payloads(users, tokens, stream=True)),
    }
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds):
        for name in reversed(ways) if number % 2 else ways:
            speeds[name].append(ways[name]())
    shares = []
    for name, values in speeds.items():
        # Round by round, so that a machine whose speed drifts favours neither.
        shares.append(statistics.median(map(operator.truediv, values, speeds["handler"])))
        speed = f"{statistics.median(values):7.1f} tok/s ({min(values):.1f} to {max(values):.1f})"
        print(f"{users:3} at once, {name:8} {speed}, {shares[-1]:.1%} of the handler's")
    return min(shares) >= _LEAST_SHARE


def crowd(clients: Executor, url: str, users: int, tokens: int) -> bool:
    half = users // 2
    shots = [
        Shot("/", each) for each in _payloads(half, tokens) + _payloads(users - half, tokens, stream=True)
    ]
    answers = clients.submit(fire_all, url, shots, users)
    probes: list[Outcome] = []
    while not probes or not answers.done():
        probes.append(clients.submit(fire, url, Shot("/health")).result())
        time.sleep(_PROBE_SECONDS)
    outcomes, seconds = answers.result()
    counts = Counter(map(_verdict, outcomes))
    waits = sorted(probe.seconds for probe in probes)
    print(f"{users:3} at once, in {seconds:.1f} s: {', '.join(f'{n} {what}' for what, n in counts.items())}")
    print(
        f"/health meanwhile, {len(waits)} calls: median {1000 * statistics.median(waits):.1f} ms, "
        f"slowest {1000 * waits[-1]:.1f} ms"
    )
    healthy = all(probe.status == 200 for probe in probes) and waits[-1] <= _SLOWEST_HEALTH_SECONDS
    return healthy and "failed" not in counts


def _verdict(outcome: Outcome) -> str:
    if outcome.status == 200 and _result(outcome).get("generated_text") is not None:
        return "answered"
    return "told to retry (429)" if outcome.status == 429 and outcome.retry_after else "failed"


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    users: Annotated[list[int] | None, typer.Option(min=1, help="Compare at these loads (1 and 8)")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Longest reply")] = 64,
    rounds: Annotated[int, typer.Option(min=0, help="Runs of each kind; 0 skips the comparison")] = 21,
    crowd_size: Annotated[int, typer.Option(min=0, help="Clients in the crowd; 0 skips it")] = 200,
    crowd_tokens: Annotated[int, typer.Option(min=1, help="Longest reply in the crowd")] = 16,
) -> None:
    """Ends with status 1 if a target is missed."""
    from conversation import EndpointHandler  # here, so that the client processes don't import torch

    handler = EndpointHandler(model=model, speculation=False)
    chat = handler._chat  # one engine for both, so that only the server differs
    keep_responsive()  # as the server does when it loads a model itself
    print(f"{model}, {chat.info.engine} {chat.info.quantization} on {chat.info.device}")
    with serving(create_app(chat.settings, ServerOptions(), chat)) as url, client_processes(2) as clients:
        list(clients.map(fire, [url] * 2, [Shot("/", each) for each in _payloads(2, tokens)]))
        met = [compare(handler, clients, url, each, tokens, rounds) for each in users or (1, 8) if rounds]
        met += [crowd(clients, url, crowd_size, crowd_tokens)] if crowd_size else []
    handler.close()
    print("Every target is met." if all(met) else "A target is missed.")
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    typer.run(main)
