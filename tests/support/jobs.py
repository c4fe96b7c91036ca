"""Jobs for driving an engine with no dialogue above it."""

import random
import threading
import time

from conversation.engine.interface import Job

PATIENCE = 60  # seconds; only a test that would otherwise hang waits this long


class Recorder:
    """A listener that keeps what it hears. `on_token(recorder)` may return False to end the job."""

    def __init__(self, on_token=None):
        self.tokens = []
        self.starts = []
        self.error = None
        self.over = threading.Event()
        self._on_token = on_token

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    def started(self, cached_tokens):
        self.starts.append(cached_tokens)

    def token(self, token):
        self.tokens.append(token)
        goes_on = self._on_token is None or self._on_token(self) is not False
        if token.last or not goes_on:
            self.over.set()
        return goes_on

    def failed(self, error):
        self.error = error
        self.over.set()


def job(prompt, max_new_tokens=12, on_token=None, **more):
    return Job(list(prompt), max_new_tokens, Recorder(on_token), **more)


def finish(*jobs):
    for each in jobs:
        assert each.listener.over.wait(PATIENCE)
    return [each.listener for each in jobs]


def run(engine, *jobs):
    """Submits the jobs together, and gives their listeners once they are over."""
    engine.submit(jobs)
    return finish(*jobs)


def reply(engine, prompt, max_new_tokens=12, **more):
    (heard,) = run(engine, job(prompt, max_new_tokens, **more))
    assert heard.error is None
    return heard.ids


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def settle(engine):
    """The engine's stats once it has no more work."""
    wait_until(lambda: not engine.stats().running and not engine.stats().waiting)
    return engine.stats()


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)
