"""Compiles what the Triton kernels would launch on a GPU that need not be here, and prints it as JSON.

    python -m tests.kernels.compile_cuda CAPABILITY PROCESSORS SHAPE...

Whole models run on tensors with no memory, and Triton binds each launch's arguments as it would on a GPU.
"""

import json
import sys
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from conversation.kernels import cuda
from conversation.kernels.operands import Linear
from conversation.model.graphs import GraphedModel
from conversation.model.spec import ModelSpec
from conversation.model.torch_model import TorchModel

META = torch.device("meta")
# The shape, whether it has biases, and whether it is in int8.
SHAPES = {
    "llama-8b": (ModelSpec(2, 4096, 14336, 32, 8, 128, 128256, 8192), False, True),
    "odd": (ModelSpec(2, 960, 1400, 14, 2, 80, 1001, 2048, qk_norm=True, sliding_window=99), True, True),
    "wide-heads": (ModelSpec(2, 1024, 2560, 4, 4, 256, 1024, 2048), False, False),
}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class EmptyWeights:
    def __init__(self, spec, dtype, biased, quantized):
        self.shapes, self.dtype, self.biased, self.quantized = spec.shapes(), dtype, biased, quantized

    def linear(self, *names):
        weight = torch.cat(
            [self.tensor(name, torch.int8 if self.quantized else self.dtype) for name in names]
        )
        floats = torch.empty(len(weight), device=META)
        return Linear(weight, floats if self.quantized else None, floats if self.biased else None)

    def tensor(self, name, dtype):
        return torch.empty(self.shapes[name], dtype=dtype, device=META)


def compile_kernels(capability, processors, shapes):
    compiled, launch = {}, JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = launch(function, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    driver.set_active(AbsentGpu(capability))
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(cuda.tiles, "gpu_of", lambda device: cuda.tiles.Gpu(capability, processors)),
    ):
        for spec, biased, quantized in map(SHAPES.get, shapes):
            model = GraphedModel(
                TorchModel(spec, EmptyWeights(spec, dtype, biased, quantized), META, dtype, cuda)
            )
            model.allocate(pages=64, max_batch=256)
            model.warm_up()
    return list(compiled.values())


if __name__ == "__main__":
    kernels = compile_kernels(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
