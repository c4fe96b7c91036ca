"""Runs the parts of a plan."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from conversation import __version__
from conversation.bench.suite import chats, closeness, machine, speculation, speed, start
from conversation.bench.suite.plan import Plan
from conversation.bench.suite.random_model import write_random_model
from conversation.bench.suite.report import OURS, Measure, Report
from conversation.bench.suite.session import Session
from conversation.bench.suite.workload import Workload
from conversation.errors import InputError
from conversation.model.device import pick_device, usable_cores
from conversation.model.files import find_model
from conversation.settings import Settings

BANDWIDTH = Measure("Memory bandwidth, measured", "GB/s")
SHARE = Measure("Decode's share of that bandwidth", "%")

_PRICED = {"one user": speed.DECODE, "many at once": speed.MANY, "replay": chats.REPLAY}
_LEAST_GPU_CACHE_TOKENS = 16_384
_TURN_TOKENS = 64  # a follow-up and its wrappers, at most


def run(plan: Plan, settings: Settings, report: Report, announce: Callable[[str], None]) -> None:
    """Fills the report as it goes, so that what was measured outlives a failure."""
    if not plan.random_8b:
        _measure(_open(plan, settings, report, announce))
        return
    with TemporaryDirectory() as folder:
        announce("Writing a random model in the shape of Llama 3 8B")
        write_random_model(Path(folder))
        session = _open(plan, settings.model_copy(update={"model": folder}), report, announce)
        report.setup["model"] = "Llama-3-8B shape, random weights"
        _measure(session)


def _open(plan: Plan, settings: Settings, report: Report, announce: Callable[[str], None]) -> Session:
    device, threads = pick_device(), settings.threads or usable_cores()
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    sizes = {"threads": threads, "max_batch": settings.max_batch or plan.conversations}
    sizes["max_conversations"] = max(settings.max_conversations, plan.conversations)
    if device.type == "cuda" and not settings.cache_tokens:  # leave room for the peers
        longest = plan.prompt_tokens + plan.turns * (plan.new_tokens + _TURN_TOKENS)
        sizes["cache_tokens"] = max(plan.conversations * longest, _LEAST_GPU_CACHE_TOKENS)
    defaults = settings.model_copy(update=sizes)
    plain = defaults.model_copy(update={"care": "off", "recall_tokens": 0, "speculation": False})
    workload = Workload(plain)
    if plan.prompt_tokens + max(plan.new_tokens, 2 * speed.WARM_TURN_TOKENS) > workload.context_length:
        raise InputError(
            f"The context is {workload.context_length} tokens: lower `--prompt-tokens` or `--new-tokens`."
        )
    workload.prompt(plan.prompt_tokens)  # refuses a size that the persona alone passes
    report.setup |= {"model": settings.model, "hardware": machine.describe(device, threads)}
    report.setup |= {
        name: str(value) if isinstance(value, Path) else value for name, value in asdict(plan).items()
    }
    report.setup["versions"] = {"conversation": __version__, **machine.versions()}
    files = find_model(settings.model, settings.revision, settings.trust_remote_code)
    return Session(plan, files, defaults, plain, threads, workload, report, announce)


def _measure(session: Session) -> None:
    parts = session.plan.parts
    windows = closeness.read_windows(session) if "closeness" in parts else None
    if "replay" in parts:  # first, while the process's peak memory is ours alone
        chats.measure_replay(session)
    if not {"speed", "many", "defaults"}.isdisjoint(parts):
        speed.measure_speed(session)
    _add_bandwidth(session.report)
    if session.plan.price:
        _add_prices(session.report, session.plan.price)
    if "long-chat" in parts:
        chats.measure_long_chat(session)
    if "speculation" in parts:
        speculation.measure_speculation(session)
    if windows is not None:
        closeness.measure_closeness(session, windows)
    if "start" in parts:
        start.measure_start(session)
    if "prompts" in parts:
        chats.measure_prompts(session)


def _add_bandwidth(report: Report) -> None:
    if OURS in report.samples.get(speed.DECODE, {}):
        bandwidth = machine.read_bandwidth(pick_device())
        report.add(BANDWIDTH, bandwidth / 1e9, "torch")
        report.add(SHARE, 100 * report.setup["weight_bytes"] * report.median(speed.DECODE) / bandwidth)


def _add_prices(report: Report, price: float) -> None:
    for name, measure in _PRICED.items():
        for runner in report.samples.get(measure, {}):
            dollars = price / 3600 / report.median(measure, runner) * 1e6
            report.add(Measure(f"A million new tokens, {name}", "$"), dollars, runner)
