"""Every kernel that a model launches compiles for each kind of GPU, within its shared memory."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conversation.model.device import usable_cores

pytest.importorskip("triton")

KIB = 1024
ROW_KERNELS = {"row_matmul", "widen", "add_norm", "swiglu", "rotate_and_store", "attend", "join"}
# Capability, processors, shared memory and the models to compile.
GPUS = {
    "T4": (75, 40, 64 * KIB, ["llama-8b", "odd", "wide-heads"]),
    "H100": (90, 132, 227 * KIB, ["llama-8b", "odd"]),
    "L4": (89, 58, 99 * KIB, ["llama-8b", "wide-heads"]),
    "A100": (80, 108, 163 * KIB, ["llama-8b"]),
}


@pytest.fixture(scope="module")
def compiled(request):
    """Side by side, since each takes half a minute until Triton has cached its kernels."""

    def compile_for(gpu):
        capability, processors, _, shapes = GPUS[gpu]
        # A process that has imported Triton for its interpreter can't compile.
        return subprocess.run(
            [sys.executable, "-m", "tests.kernels.compile_cuda", str(capability), str(processors), *shapes],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            cwd=request.config.rootpath,
            capture_output=True,
            text=True,
        )

    with ThreadPoolExecutor(usable_cores()) as pool:
        return dict(zip(GPUS, pool.map(compile_for, GPUS), strict=True))


@pytest.mark.parametrize("gpu", GPUS)
def test_kernels_compile(compiled, gpu):
    result, (capability, _, shared_memory, _) = compiled[gpu], GPUS[gpu]
    assert result.returncode == 0, result.stderr
    assert "error:" not in result.stderr  # a pass that gives up says so, and compiles on
    kernels = json.loads(result.stdout)
    assert {name for name, _ in kernels} == ROW_KERNELS | ({"batch_matmul"} if capability >= 80 else set())
    assert [(name, shared) for name, shared in kernels if shared > shared_memory] == []
