"""Every kernel that a model launches compiles for each kind of GPU, within its shared memory."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

KIB = 1024
ROW_KERNELS = {"row_matmul", "widen", "add_norm", "swiglu", "rotate_and_store", "attend", "join"}


@pytest.mark.parametrize(
    ("capability", "processors", "shared_memory", "shapes"),
    [
        pytest.param(75, 40, 64 * KIB, ["llama-8b", "odd", "wide-heads"], id="T4"),
        pytest.param(80, 108, 163 * KIB, ["llama-8b"], id="A100"),
        pytest.param(89, 58, 99 * KIB, ["llama-8b", "wide-heads"], id="L4"),
        pytest.param(90, 132, 227 * KIB, ["llama-8b", "odd"], id="H100"),
    ],
)
def test_kernels_compile(request, capability, processors, shared_memory, shapes):
    # A process that has imported Triton for its interpreter can't compile.
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_cuda", str(capability), str(processors), *shapes],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "error:" not in result.stderr  # a pass that gives up says so, and compiles on
    kernels = json.loads(result.stdout)
    assert {name for name, _ in kernels} == ROW_KERNELS | ({"batch_matmul"} if capability >= 80 else set())
    assert [(name, shared) for name, shared in kernels if shared > shared_memory] == []
