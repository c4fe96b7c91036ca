"""Launches the matmul that suits the number of rows."""

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from conversation.kernels.cuda import matmul, tiles
from conversation.kernels.operands import Linear
from conversation.kernels.step import Norm

_WIDEN_BLOCK = 2048
# A vocabulary is widened in slices, or its scratch would take a gigabyte.
_MOST_WIDENED = 1 << 27


def by_rows(
    x: Tensor, linear: Linear, y: Tensor, norm: Norm | None = None, gated: bool = False, add: bool = False
) -> Tensor:
    (rows, inputs), outputs = x.shape, y.shape[-1]
    tile = tiles.row_tile(outputs, inputs, gated)
    matmul.row_matmul[(rows * cdiv(outputs, tile.outputs),)](
        x, norm.gain if norm else None, linear.weight, linear.scale, linear.bias, y,
        rows, outputs, norm.eps if norm else 0.0,
        INPUTS=inputs, BLOCK_N=tile.outputs, BLOCK_K=tile.inputs, GATED=gated, ADD=add,
        num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return y


def on_cublas(x: Tensor, linear: Linear) -> bool:
    return linear.scale is None or len(x) > tiles.gpu_of(x.device).most_int8_rows


def in_parts(x: Tensor, linear: Linear, split: bool = True) -> Tensor:
    """[parts, rows, outputs], which add up to the product."""
    if on_cublas(x, linear):
        return _widened_product(x, linear)[None]
    (rows, inputs), outputs = x.shape, len(linear.weight)
    tile = tiles.batch_tile(tiles.gpu_of(x.device), rows, outputs, inputs)
    y = x.new_empty(tile.parts if split else 1, rows, outputs, dtype=torch.float32)
    matmul.batch_matmul[(cdiv(rows, tile.rows), cdiv(outputs, tile.outputs), len(y))](
        x, linear.weight, linear.scale, linear.bias, y, rows, outputs, inputs,
        BLOCK_M=tile.rows, BLOCK_N=tile.outputs, BLOCK_K=tile.inputs, RAGGED=inputs % tile.inputs != 0,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y


def widened(linear: Linear, dtype: torch.dtype, rows: slice = slice(None)) -> Linear:
    weight, bias = linear.weight[rows], None if linear.bias is None else linear.bias[rows]
    if linear.scale is None:
        return Linear(weight, None, bias)
    wide, (outputs, inputs) = torch.empty_like(weight, dtype=dtype), weight.shape
    matmul.widen[(outputs, cdiv(inputs, _WIDEN_BLOCK))](
        weight, linear.scale[rows], wide, inputs, BLOCK=_WIDEN_BLOCK
    )
    return Linear(wide, None, bias)


def _widened_product(x: Tensor, linear: Linear) -> Tensor:
    outputs, inputs = linear.weight.shape
    step = outputs if linear.scale is None else _MOST_WIDENED // inputs // 16 * 16
    products = []
    for start in range(0, outputs, step):
        wide = widened(linear, x.dtype, slice(start, start + step))
        products.append(
            functional.linear(x, wide.weight, None if wide.bias is None else wide.bias.to(x.dtype))
        )
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)
