"""`python -m conversation.bench.gpu`: tests and measures the GPU path, on random weights.

Each stage has a process and a file of its own, so one that fails or runs out of time costs only itself.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import psutil
import torch

from conversation.model.gpu_check import kill_with_children

# Each stage's most seconds. Together they stay under ten minutes.
STAGES = {"tests": 150, "steps": 120, "benchmark": 170, "sweep": 150}


def run_stage(stage: str, folder: Path, toy: bool) -> bool:
    command = [f"{__package__}.{stage}", str(folder / f"{stage}.json"), *(["--toy"] if toy else [])]
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    environment = os.environ | interpreter | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    print(f"== {stage}", flush=True)
    start = time.perf_counter()
    with psutil.Popen([sys.executable, "-m", *command], env=environment) as process:
        try:
            ending = "failed" if process.wait(STAGES[stage]) else "ended"
        except psutil.TimeoutExpired:
            ending = "was stopped"
            kill_with_children(process)  # or they would share the GPU with the next stage
    print(f"== {stage} {ending} after {time.perf_counter() - start:.0f} s", flush=True)
    return ending == "ended"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the results")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--toy", action="store_true", help="tiny shapes, which need no GPU and mean nothing")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU: use a build for CUDA, or pass --toy")
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = [run_stage(stage, arguments.out, arguments.toy) for stage in arguments.stages]
    print(f"The results are in {arguments.out}.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
