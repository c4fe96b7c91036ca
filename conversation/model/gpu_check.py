"""Finds which parts of the GPU path work on this machine, by trials in another process."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from conversation.kernels.torch_ops import TorchKernels
from conversation.model.gpu import GRAPHS
from conversation.model.gpu_trial import Case

TRIAL_SECONDS = 300.0  # for one process, which may compile fifty kernels on a single core
TOTAL_SECONDS = 600.0
TRIAL_CODE = "from conversation.model.gpu_trial import main; main()"

_PACKAGE = Path(__file__).resolve().parent.parent
_TIMED_OUT = "it did not finish in time"
_PASSING = (_TIMED_OUT, "out of memory", "status -9")  # these may not happen at the next start


def find_faults(case: Case, device: torch.device) -> dict[str, str]:
    """Each part that must not be used, with the reason. The answer is kept for later starts."""
    file = _cache_file(case, device)
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    faults = _search(case)
    if not any(sign in reason for sign in _PASSING for reason in faults.values()):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(faults))
    return faults


def parts_of(case: Case) -> list[str]:
    """In the order in which they are added to a model that works."""
    if not case.triton:
        return [*TorchKernels.PARTS, GRAPHS]
    from conversation.kernels.cuda.kernel_set import TritonKernels

    *kernels, overlap = TritonKernels.PARTS
    return [*kernels, GRAPHS, overlap]


def _search(case: Case) -> dict[str, str]:
    """Tries all parts at once. If that fails, it adds them one by one, and leaves out each that fails."""
    faults: dict[str, str] = {}
    deadline, untried = time.monotonic() + TOTAL_SECONDS, parts_of(case)
    if _run(case, [[]], deadline)[0]:
        return {}
    while untried:
        trials = [[*faults, *untried[n + 1 :]] for n in range(len(untried))]
        passed, reason = _run(case, trials, deadline)
        faults |= dict.fromkeys(untried[passed : passed + 1], reason)
        untried = untried[passed + 1 :]
    return faults


def _run(case: Case, trials: Sequence[Sequence[str]], deadline: float) -> tuple[int, str]:
    """How many of the trials passed, and why the next did not. A trial names the parts that it leaves out."""
    if (seconds := min(TRIAL_SECONDS, deadline - time.monotonic())) <= 0:
        return 0, _TIMED_OUT
    path = os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)])
    with psutil.Popen(
        [sys.executable, "-P", "-c", TRIAL_CODE], env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(pickle.dumps((case, trials)), seconds)[0]
            reason = f"its process ended with status {process.returncode}"
        except subprocess.TimeoutExpired as hang:
            output, reason = hang.stdout or b"", _TIMED_OUT
            kill_with_children(process)
    # Libraries print too.
    verdicts = [json.loads(line)["fault"] for line in output.splitlines() if line.startswith(b'{"fault"')]
    return verdicts.count(None), next(filter(None, verdicts), reason)


def kill_with_children(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()


def _cache_file(case: Case, device: torch.device) -> Path:
    """Named for the model's shape, the GPU, its driver, the libraries and our own code."""
    versions = [torch.__version__, *(found.version for found in metadata.distributions(name="triton"))]
    digest = hashlib.sha256(repr((case, versions, _gpu_name(device))).encode())
    for source in sorted([*_PACKAGE.glob("kernels/**/*.py"), *_PACKAGE.glob("model/*.py")]):
        digest.update(source.read_bytes())
    folder = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")  # noqa: PTH111
    return Path(folder, f"conversation-check-{digest.hexdigest()[:32]}.json")


def _gpu_name(device: torch.device) -> str:
    from conversation.kernels.cuda import driver

    return f"{torch.cuda.get_device_name(device)}, CUDA {driver.version()}"
