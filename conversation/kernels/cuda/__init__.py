"""The functions of `kernels.reference`, in Triton. None of them waits for the device."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from conversation.kernels import reference
from conversation.kernels.cuda import attention, linear, rowwise, tiles
from conversation.kernels.operands import NO_WINDOW, PAGE_TOKENS, Linear
from conversation.kernels.step import MOST_GRAPH_TOKENS, Norm, Projection, Residual, Step

CAPTURABLE = True

_ROTATED_HEADS = 8
_SWIGLU_BLOCK = 1024


def tile_queries(device: torch.device) -> int:
    return 64 if tiles.gpu_of(device).has_dot else 16  # more would overflow a T4's shared memory


def project(residual: Residual, projection: Projection, cache: Tensor, step: Step) -> Tensor:
    qkv = _norm_linear(residual, projection.norm, projection.qkv)
    (parts, tokens, outputs), (_, _, kv_heads, head_width) = qkv.shape, cache.shape
    heads = outputs // head_width - 2 * kv_heads
    queries = cache.new_empty(tokens, heads, head_width)
    rowwise.rotate_and_store[(tokens, cdiv(heads + 2 * kv_heads, _ROTATED_HEADS))](
        qkv, projection.head_gains, projection.rotations, step.positions, step.slots, queries, cache,
        projection.norm.eps, HEADS=heads, KV_HEADS=kv_heads, HEAD_WIDTH=head_width,
        BLOCK_H=_ROTATED_HEADS, BLOCK_D=next_power_of_2(head_width // 2), PARTS=parts,
    )  # fmt: skip
    return queries


def attend(queries: Tensor, cache: Tensor, step: Step, window: int | None) -> Tensor:
    (tokens, heads, head_width), kv_heads, gpu = queries.shape, cache.shape[2], tiles.gpu_of(cache.device)
    if not gpu.has_dot and tokens > MOST_GRAPH_TOKENS:  # torch's attention does use a T4's tensor cores
        return reference.attend(queries, cache, step, window)
    group, block_width = heads // kv_heads, max(16, next_power_of_2(head_width))
    tile = tiles.attention_tile(gpu, len(step.tiles) * kv_heads, step.tile_tokens * group, block_width)
    attended = partial = torch.empty_like(queries)
    log_totals = None
    if tile.parts > 1:
        partial = queries.new_empty(tokens, heads, tile.parts, head_width, dtype=torch.float32)
        log_totals = partial.new_empty(tokens, heads, tile.parts)
    attention.attend[(len(step.tiles), kv_heads, tile.parts)](
        queries, cache, step.tiles, step.positions, step.pages, partial, log_totals,
        min(window or NO_WINDOW, NO_WINDOW), head_width**-0.5,
        KV_HEADS=kv_heads, GROUP=group, HEAD_WIDTH=head_width, PAGE=PAGE_TOKENS,
        BLOCK_Q=tile.queries, BLOCK_T=tile.keys, BLOCK_D=block_width, num_stages=tile.stages,
    )  # fmt: skip
    if tile.parts > 1:
        attention.join[(tokens * heads,)](
            partial, log_totals, attended, tile.parts,
            HEAD_WIDTH=head_width, BLOCK_P=tiles.MOST_ATTENTION_PARTS, BLOCK_D=block_width, num_warps=2,
        )  # fmt: skip
    return attended.flatten(1)


def swiglu(residual: Residual, norm: Norm, gate_up: Linear) -> Tensor:
    tokens, width = len(residual.values), len(gate_up.weight) // 2
    y = norm.gain.new_empty(tokens, width)
    if _takes_rows(residual):
        return linear.by_rows(residual.values, gate_up, y, norm, gated=True)
    parts = linear.in_parts(_normalized(residual, norm), gate_up)
    rowwise.swiglu[(tokens, cdiv(width, _SWIGLU_BLOCK))](
        parts, y, width, BLOCK=_SWIGLU_BLOCK, PARTS=len(parts)
    )
    return y


def add_linear(residual: Residual, x: Tensor, weights: Linear) -> None:
    if _takes_rows(residual):
        linear.by_rows(x, weights, residual.values, add=True)
    elif x.dtype == torch.float16 and linear.on_cublas(x, weights):  # the product could overflow fp16
        reference.add_linear(residual, x, linear.widened(weights, x.dtype))
    else:
        residual.pending = linear.in_parts(x, weights)


def logits(residual: Residual, norm: Norm, head: Linear) -> Tensor:
    return _norm_linear(residual, norm, head, split=False)[0].float()


def _takes_rows(residual: Residual) -> bool:
    return len(residual.values) <= tiles.gpu_of(residual.values.device).most_single_rows


def _norm_linear(residual: Residual, norm: Norm, weights: Linear, split: bool = True) -> Tensor:
    if _takes_rows(residual):
        y = residual.values.new_empty(1, len(residual.values), len(weights.weight))
        return linear.by_rows(residual.values, weights, y, norm)
    return linear.in_parts(_normalized(residual, norm), weights, split)


def _normalized(residual: Residual, norm: Norm) -> Tensor:
    (tokens, width), pending = residual.values.shape, residual.pending
    y, block = norm.gain.new_empty(tokens, width), next_power_of_2(width)
    rowwise.add_norm[(tokens,)](
        residual.values, pending, norm.gain, y, width, norm.eps,
        BLOCK=block, PARTS=0 if pending is None else len(pending), num_warps=min(cdiv(block, 256), 8),
    )  # fmt: skip
    residual.pending = None
    return y
