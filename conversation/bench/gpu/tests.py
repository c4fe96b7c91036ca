"""Runs the GPU tests in several processes, and saves each verdict at once. It is also their pytest plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from conversation.model.device import usable_cores

_MOST_PROCESSES = 6  # each holds a few layers of an 8B on the GPU
_PROCESSES_FOR_TOYS = 2
_GPU_BYTES_EACH = 8 << 30


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--share", nargs=2, type=int, help="this process's number, and how many there are")
    parser.addoption("--verdicts", type=Path, help="the file that gets a line of JSON for each test")


class _Share:
    """Takes every nth test. A test that began and has no verdict was stopped, or crashed."""

    def __init__(self, number: int, count: int, file: Path) -> None:
        self._mine, self._file = slice(number, None, count), file

    def pytest_collection_finish(self, session: Any) -> None:
        session.items[:] = session.items[self._mine]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._save(test=nodeid, outcome="began")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            seconds = round(report.duration, 1)
            self._save(test=report.nodeid, outcome=report.outcome, seconds=seconds, why=report.longreprtext)

    def _save(self, **verdict: object) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps(verdict) + "\n")


def pytest_configure(config: Any) -> None:
    number, count = config.getoption("share")
    config.pluginmanager.register(_Share(number, count, config.getoption("verdicts")))


def _processes() -> int:
    fitting = torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_EACH
    return max(1, min(_MOST_PROCESSES, fitting, usable_cores() // 2))


def main() -> int:
    verdicts, toy = Path(sys.argv[1]).with_suffix(".jsonl"), "--toy" in sys.argv
    verdicts.write_text("")
    # Other test files import packages that a bare machine lacks.
    files = [file for file in sorted(Path("tests").rglob("*.py")) if b"mark.gpu" in file.read_bytes()]
    command = [sys.executable, "-m", "pytest", "-q", "-p", __spec__.name, f"--verdicts={verdicts}", *files]
    command += ["-m", "gpu", *(["-k", "exactly or in_slices"] if toy else [])]
    count, environment = _PROCESSES_FOR_TOYS if toy else _processes(), os.environ | {"OMP_NUM_THREADS": "2"}
    running = [
        subprocess.Popen([*map(str, (*command, "--share", number, count))], env=environment)
        for number in range(count)
    ]
    return max(abs(process.wait()) for process in running)


if __name__ == "__main__":
    sys.exit(main())
