"""The fixed table of tile sizes. Nothing is tuned at start, so a start is short and results repeat."""

from functools import cache
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

MOST_ATTENTION_PARTS = 32


class Gpu(NamedTuple):
    capability: int
    processors: int

    @property
    def has_dot(self) -> bool:
        """Whether `tl.dot` runs on tensor cores. Newer Tritons dropped them on a T4."""
        return self.capability >= 80

    @property
    def roomy(self) -> bool:
        """Whether a program may use 160 KB of shared memory. Others have 99 KB, and a T4 has 64."""
        return self.capability in (80, 90, 100)

    @property
    def most_single_rows(self) -> int:
        """Up to here, a matmul takes one row at a time."""
        return 1 if self.has_dot else 8

    @property
    def most_int8_rows(self) -> int:
        """Past this, it is quicker to widen the weights for cuBLAS."""
        return 256 if self.has_dot else self.most_single_rows


class RowTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int


class BatchTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    parts: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    parts: int
    stages: int


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(90, 4)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def row_tile(outputs: int, inputs: int, gated: bool) -> RowTile:
    """Each thread loads 16 inputs of every row, so that it reuses each value of x."""
    # The widest block that leaves at most an eighth of the lanes idle.
    block = next((block for block in (2048, 1024) if -inputs % block <= inputs // 8), 512)
    return RowTile(4 if gated or outputs < 4096 else 8, block, block // 512)


def batch_tile(gpu: Gpu, rows: int, outputs: int, inputs: int) -> BatchTile:
    block_rows = min(max(16, next_power_of_2(rows)), 128)
    block_outputs = 64 if block_rows <= 32 else 128
    block_inputs = 64 if block_rows == 128 else 128
    # Narrow matrices are split along their inputs, or most processors would have nothing to read.
    programs = cdiv(rows, block_rows) * cdiv(outputs, block_outputs)
    wanted = gpu.processors * (2 if block_rows <= 32 else 1)
    parts = 4 if programs < wanted and inputs >= 4 * block_inputs else 1
    warps = 8 if block_rows == 128 else 4
    return BatchTile(block_rows, block_outputs, block_inputs, parts, warps, 4 if gpu.roomy else 3)


def attention_tile(gpu: Gpu, programs: int, queries: int, head_width: int) -> AttentionTile:
    """`programs` is tiles times key heads. While they are too few to fill the GPU, the context is split."""
    block_queries = max(16, next_power_of_2(queries))
    wanted = gpu.processors * (3 if block_queries == 16 else 2)
    parts = min(cdiv(wanted, programs), MOST_ATTENTION_PARTS)
    if not gpu.has_dot:
        return AttentionTile(block_queries, 16, parts, 1)
    # Page numbers, then keys, then sums: Triton 3.1 can't schedule that in fewer than three stages.
    return AttentionTile(block_queries, 64 if head_width <= 128 and parts <= 8 else 32, parts, 3)
