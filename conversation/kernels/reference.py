"""The kernels in plain torch: the definition that the others are held to, and the fallback on any device.

A layer's `cache` is [slots, 2, kv_heads, head_width]: keys, then values. Norm gains are in the compute type.
"""

import torch
from torch import Tensor
from torch.nn import functional

from conversation.kernels.operands import PAGE_TOKENS, Linear
from conversation.kernels.step import Norm, Projection, Residual, Span, Step

CAPTURABLE = False  # `attend` takes its lengths from the host

# What layers add to the residual stream can pass fp16's range, so it is computed this many times smaller.
_HEADROOM = 16


def tile_queries(device: torch.device) -> int:
    """How many query heads a tile of a prompt has for each key head, over all its tokens."""
    return 64


def project(residual: Residual, projection: Projection, cache: Tensor, step: Step) -> Tensor:
    """Stores each token's key and value, and returns its queries, [tokens, heads, head_width]."""
    _, _, kv_heads, head_width = cache.shape
    heads = _norm_linear(residual, projection.norm, projection.qkv).unflatten(1, (-1, head_width))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if projection.head_gains is not None:
        queries = _normalized(queries, projection.head_gains[0], projection.norm.eps)
        keys = _normalized(keys, projection.head_gains[1], projection.norm.eps)
    rotations = projection.rotations[step.positions, None]
    cache[step.slots] = torch.stack([_rotated(keys, rotations), values], dim=1).to(cache.dtype)
    return _rotated(queries, rotations).to(cache.dtype)


def attend(queries: Tensor, cache: Tensor, step: Step, window: int | None) -> Tensor:
    """[tokens, heads * head_width]. Rows of padding hold anything."""
    attended = torch.empty_like(queries)
    for span in step.spans:
        attended[span.tokens] = _attend_span(queries[span.tokens], cache, step.pages, span, window)
    return attended.flatten(1)


def swiglu(residual: Residual, norm: Norm, gate_up: Linear) -> Tensor:
    gate, up = _norm_linear(residual, norm, gate_up).chunk(2, dim=1)
    largest = torch.finfo(norm.gain.dtype).max
    return (functional.silu(gate) * up).clamp_(-largest, largest).to(norm.gain.dtype)


def add_linear(residual: Residual, x: Tensor, linear: Linear) -> None:
    weight = _in_floats(linear, x.dtype).T
    residual.values.add_(
        torch.addmm(x.new_empty(()), x, weight, beta=0, alpha=1 / _HEADROOM), alpha=_HEADROOM
    )
    if linear.bias is not None:
        residual.values += linear.bias


def logits(residual: Residual, norm: Norm, head: Linear) -> Tensor:
    return _norm_linear(residual, norm, head)


def _norm_linear(residual: Residual, norm: Norm, linear: Linear) -> Tensor:
    x = _normalized(residual.values, norm.gain, norm.eps).to(norm.gain.dtype)
    y = functional.linear(x, _in_floats(linear, x.dtype)).float()
    return y if linear.bias is None else y.add_(linear.bias)


def _in_floats(linear: Linear, dtype: torch.dtype) -> Tensor:
    if linear.scale is None:
        return linear.weight
    return torch.mul(linear.weight, linear.scale[:, None], out=torch.empty_like(linear.weight, dtype=dtype))


def _normalized(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), rotations.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _attend_span(queries: Tensor, cache: Tensor, pages: Tensor, span: Span, window: int | None) -> Tensor:
    count, kv_heads = len(queries), cache.shape[2]
    # Slots that no query sees are cut off, not masked: a stale NaN would survive a weight of zero.
    first = max(0, span.length - count + 1 - window) if window else 0
    stored = cache.unflatten(0, (-1, PAGE_TOKENS)).index_select(0, pages[span.pages]).flatten(0, 1)
    keys, values = stored[first : span.length, :, None].permute(1, 2, 3, 0, 4)

    # The heads that share a key count as more queries, so keys are not copied for each.
    grouped = queries.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    visible = None
    if count > 1:
        positions = torch.arange(first, span.length, device=cache.device)
        distance = positions[-count:, None] - positions
        visible = ((distance >= 0) & (distance < (window or span.length))).repeat(grouped.shape[1], 1)
    attended = functional.scaled_dot_product_attention(grouped.flatten(1, 2)[None], keys, values, visible)
    return attended[0].unflatten(1, (-1, count)).permute(2, 0, 1, 3).flatten(1, 2)
