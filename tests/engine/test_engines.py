"""What callers can count on from either engine."""

import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from conversation.engine.choice import load_engine
from conversation.engine.interface import EngineOptions
from conversation.errors import EngineError, InputError
from conversation.types import Sampling
from tests.support.jobs import PATIENCE, finish, job, random_ids, reply, run, settle, wait_until

PROMPT = random_ids(70)


@pytest.fixture(params=["fused", "overlapped", "transformers"])
def kind(request):
    return request.param


def raising(error, *calls):
    def before(call):
        if not calls or call in calls:
            raise error

    return before


def test_a_reply_ends_at_an_end_token_at_its_limit_or_at_the_end_of_the_context(start, kind):
    engine = start(kind)
    whole = reply(engine, PROMPT)
    ended, limited, full = run(
        engine, job(PROMPT, end_tokens={whole[5]}), job(PROMPT, 1), job(random_ids(1020), 4096)
    )
    assert ended.ids == whole[: whole.index(whole[5]) + 1]
    assert limited.ids == whole[:1]
    assert [token.last for token in full.tokens] == [False, False, False, True]
    assert ended.tokens[-1].last and limited.tokens[-1].last
    assert settle(engine).pages_in_use == 0


def test_a_list_runs_as_one_batch_and_equals_its_members_alone(start, kind):
    engine = start(kind, prefix_cache=False, speculation=False)
    cases = [(random_ids(length, length), 10 + length % 7) for length in (1, 15, 16, 17, 33, 50)]
    alone = [reply(engine, *case) for case in cases]
    steps = settle(engine).steps
    assert [heard.ids for heard in run(engine, *(job(*case) for case in cases))] == alone
    assert settle(engine).steps - steps < sum(map(len, alone)) / 3


def test_callers_on_many_threads_each_get_their_own_reply(start, kind):
    engine, prompts = start(kind, max_batch=5), [PROMPT[:20] + random_ids(n, n) for n in range(1, 17)]
    alone = start(kind, prefix_cache=False)
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda prompt: reply(engine, prompt, 6), prompts))
    assert replies == [reply(alone, prompt, 6) for prompt in prompts]


def test_a_seed_repeats_among_unseeded_jobs_and_those_differ(start, kind):
    engine, seeded, unseeded = start(kind), Sampling(1.0, seed=0), Sampling(1.0)
    alone = reply(engine, PROMPT, sampling=seeded)
    first, among, last = run(engine, *(job(PROMPT, sampling=each) for each in (unseeded, seeded, unseeded)))
    assert among.ids == alone
    assert len({tuple(first.ids), tuple(last.ids), tuple(alone)}) == 3


def test_the_cache_never_crosses_requests(start, kind):
    other = [*PROMPT[:40], (PROMPT[40] + 1) % 256, *PROMPT[41:]]
    warm, cold = start(kind), start(kind, prefix_cache=False)
    cached = []
    for prompt in (PROMPT, other, PROMPT):
        (got,), (expected,) = (run(engine, job(prompt, logprobs=0)) for engine in (warm, cold))
        assert got.ids == expected.ids
        assert got.tokens[0].logprob == pytest.approx(expected.tokens[0].logprob, abs=1e-4)
        assert expected.starts == [0]
        cached += got.starts
    assert cached == ([0, 40, 69] if kind == "transformers" else [0, 32, 64])


def test_a_follow_up_reuses_the_last_prompt_and_reply_but_only_under_the_same_salt(start, kind):
    engine = start(kind)
    follow_up = [*PROMPT, *reply(engine, PROMPT, 27, cache_salt="a"), 1, 2, 3]
    heard = [run(engine, job(follow_up, cache_salt=salt))[0] for salt in ("b", "", "a")]
    assert [each.starts for each in heard] == [[0], [0], [96]]
    assert heard[0].ids == heard[2].ids


def test_jobs_submitted_together_read_their_common_start_once(start, kind):
    samples = run(start(kind), *(job(PROMPT, sampling=Sampling(1.0, seed=seed)) for seed in range(4)))
    assert [heard.starts[0] >= 64 for heard in samples] == [False, True, True, True]
    chats = run(start(kind), *(job(PROMPT[:48] + [n] * 300, 2) for n in range(3)))
    assert [heard.starts for heard in chats] == [[0], [48], [48]]


def test_nan_logits_fail_one_job_and_leave_nothing_in_the_cache(start, kind):
    engine, prompts = start(kind, speculation=False), [random_ids(40, seed) for seed in range(3)]
    expected = [reply(start(kind), prompt) for prompt in prompts]
    engine.tap.after = lambda call, logits: logits[0].fill_(math.nan) if call == 1 else None
    spoiled, *neighbours = run(engine, *map(job, prompts))
    assert isinstance(spoiled.error, EngineError) and "float32" in str(spoiled.error)
    assert spoiled.ids == []
    assert [heard.ids for heard in neighbours] == expected[1:]
    (again,) = run(engine, job(prompts[0]))
    assert (again.starts, again.ids) == ([0], expected[0])


def test_a_cancelled_job_stops_and_a_queued_one_never_starts(start, kind):
    engine = start(kind, max_batch=1, speculation=False)

    def leave(heard):
        if len(heard.ids) == 3:
            seen.append(engine.stats())
            engine.cancel(queued)
            engine.cancel(running)

    seen, running, queued = [], job(PROMPT, 500, leave), job(random_ids(9), 500)
    engine.submit([running, queued])
    stats = settle(engine)
    assert (seen[0].running, seen[0].waiting) == (1, 1)
    assert stats.steps <= 4 and stats.pages_in_use == 0
    assert reply(engine, PROMPT, 3) == running.listener.ids
    assert (queued.listener.starts, queued.listener.error, running.listener.error) == ([], None, None)


def test_what_a_cancelled_job_leaves_in_the_cache_is_sound(start, kind):
    engine, cancelled = start(kind, speculation=False), job(PROMPT, 500)
    engine.tap.before = lambda call: engine.cancel(cancelled) if call == 15 else None
    engine.submit([cancelled, job([1, 2], 30)])
    settle(engine)
    follow_up = [*PROMPT, *cancelled.listener.ids, 5]
    (warm,), (cold,) = (run(each, job(follow_up, logprobs=0)) for each in (engine, start(kind)))
    assert warm.starts[0] >= 80 and warm.ids == cold.ids
    assert warm.tokens[0].logprob == pytest.approx(cold.tokens[0].logprob, abs=1e-4)


def test_a_long_prompt_can_be_cancelled_while_it_is_read(start, kind):
    engine, long = start(kind), job(random_ids(1000))
    engine.tap.before = lambda _: engine.cancel(long)
    engine.submit([long])
    assert settle(engine).pages_in_use == 0
    engine.close()
    assert (len(engine.tap.calls), long.listener.ids) == (1, [])


def test_a_listener_may_end_its_job_and_its_fault_stays_its_own(start, kind, caplog):
    def crash(heard):
        raise KeyError(" ".join(["private", "words"]))

    engine = start(kind)
    jobs = job(PROMPT, on_token=lambda heard: len(heard.ids) < 2), job(PROMPT, on_token=crash), job(PROMPT)
    short, crashed, whole = run(engine, *jobs)
    assert (short.ids, len(whole.ids)) == (whole.ids[:2], 12)
    assert isinstance(crashed.error, EngineError)
    assert "KeyError" in caplog.text and "private words" not in caplog.text + str(crashed.error)


@pytest.mark.parametrize("call", [1, 3, 5])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_step_that_runs_out_of_memory_is_tried_again(start, kind, call, error):
    engine, sampling = start(kind), Sampling(1.0, seed=3, frequency_penalty=0.5)
    engine.tap.after = lambda number, _: raising(error, call)(number)
    heard = run(engine, job(PROMPT, sampling=sampling), job(PROMPT[5:], sampling=sampling))
    fresh = start(kind)
    assert [each.ids for each in heard] == [reply(fresh, p, sampling=sampling) for p in (PROMPT, PROMPT[5:])]
    assert [len(each.starts) for each in heard] == [1, 1]


@pytest.mark.parametrize(("error", "words"), [(MemoryError(), "out of memory"), (IndexError(), "IndexError")])
def test_a_fault_that_lasts_fails_the_jobs_and_the_next_reply_is_sound(start, kind, error, words):
    engine = start(kind)
    engine.tap.before = lambda call: raising(error)(call) if call >= 3 else None
    for heard in run(engine, job(PROMPT), job(PROMPT[9:])):
        assert isinstance(heard.error, EngineError) and words in str(heard.error)
    assert settle(engine).pages_in_use == 0
    engine.tap.before = lambda _: None
    assert reply(engine, PROMPT) == reply(start(kind), PROMPT)


def test_when_the_thread_dies_every_caller_hears_of_it(start, kind):
    engine = start(kind, max_batch=1)
    engine.tap.before = raising(SystemExit(), 3)
    for heard in run(engine, job(PROMPT), job(PROMPT)):
        assert isinstance(heard.error, EngineError)
    assert not engine.alive
    with pytest.raises(EngineError, match="restart"):
        engine.submit([job(PROMPT)])


def test_a_device_that_does_not_recover_ends_the_engine(start, kind, monkeypatch):
    engine = start(kind)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: raising(RuntimeError("illegal memory access"))(0))
    engine.tap.before = raising(RuntimeError("illegal memory access"))
    assert run(engine, job(PROMPT))[0].error
    wait_until(lambda: not engine.alive)


def test_closing_fails_what_is_under_way(start, kind):
    engine = start(kind)
    running = job(PROMPT, 500, lambda _: engine.close())
    engine.submit([running])
    assert "closed" in str(finish(running)[0].error)
    engine.close()
    assert not engine.alive


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (job([]), "no tokens"),
        (job([1] * 1024), "context of 1024"),
        (job([1, 10**6]), "prompt holds"),
        (job([-1]), "prompt holds"),
        (job([1], 0), "max_new_tokens"),
        (job([1], sampling=Sampling(logit_bias={10**6: 1.0})), "logit_bias"),
    ],
)
def test_a_bad_job_is_refused_before_any_is_queued(start, bad, named):
    engine, good = start("fused"), job(PROMPT)
    with pytest.raises(InputError, match=named):
        engine.submit([good, bad])
    assert reply(engine, PROMPT)
    assert good.listener.starts == []


def test_the_thread_ends_with_the_last_reference_to_its_engine(llama):
    others = set(threading.enumerate())
    engine = load_engine(llama, EngineOptions(quantization="none"))
    (thread,) = (each for each in set(threading.enumerate()) - others if "engine" in each.name)
    reply(engine, PROMPT)
    del engine
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_the_interpreter_exits_cleanly_in_the_middle_of_a_reply(llama, pytestconfig):
    script = f"""
from conversation.engine.choice import EngineOptions, load_engine
from conversation.model.files import find_model
from tests.support.jobs import job, wait_until
engine = load_engine(find_model({llama.name!r}), EngineOptions(threads=2))
jobs = [job([n], 1000) for n in range(200)]
engine.submit(jobs)
wait_until(lambda: jobs[0].listener.ids)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, done.stderr
