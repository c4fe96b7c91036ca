"""Matmuls on int8 weights. Every offset that can pass 2**31 is computed in 64 bits."""

import triton
import triton.language as tl

from conversation.kernels.cuda.rowwise import gated


@triton.jit
def _floats(weights):
    if weights.dtype == tl.int8:
        # Put the byte into the mantissa of 2**23, and subtract. The conversion instruction runs at an eighth
        # of the rate of arithmetic, which is about as slow as the memory of an H100.
        bits = weights.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080
        result = bits.to(tl.float32, bitcast=True) - 8388736.0
    else:
        result = weights.to(tl.float32)
    return result


@triton.jit
def _by_thread(products):
    """Sums each run of 16, which is what one thread loads. Fewer live sums leave room for more programs."""
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // 16, 16)), 2)


@triton.jit
def _scaled(sums, scale, bias, n, live):
    if scale is not None:
        sums *= tl.load(scale + n, mask=live, other=0.0)
    if bias is not None:
        sums += tl.load(bias + n, mask=live, other=0.0)
    return sums


@triton.jit(do_not_specialize=["rows", "outputs"])
def row_matmul(
    x,
    gain,
    weight,
    scale,
    bias,
    y,
    rows,
    outputs,
    eps,
    INPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
):
    """One row of x times BLOCK_N rows of weights, with no tensor cores.

    With a `gain`, x is normalised first. GATED weights are the gate's rows and then as many more, and y is
    their SwiGLU. With ADD, the result is added to y.
    """
    # Programs that read the same weights are neighbours, so all but one find them in the L2 cache.
    row = tl.program_id(0) % rows
    n = tl.program_id(0) // rows * BLOCK_N + tl.arange(0, BLOCK_N)
    live = n < outputs
    # Rows past the end repeat the last one, which spares the loop a mask.
    first = tl.minimum(n, outputs - 1).to(tl.int64)[:, None]
    sums = tl.zeros((BLOCK_N, BLOCK_K // 16), tl.float32)
    up_sums = tl.zeros((BLOCK_N, BLOCK_K // 16), tl.float32)
    squares = tl.zeros((BLOCK_K,), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inside = (k < INPUTS) | (INPUTS % BLOCK_K == 0)
        at = weight + first * INPUTS + k[None, :]
        weights = tl.load(at, mask=inside[None, :], other=0, eviction_policy="evict_first")
        if GATED:
            at = weight + (first + outputs) * INPUTS + k[None, :]
            up_weights = tl.load(at, mask=inside[None, :], other=0, eviction_policy="evict_first")
        values = tl.load(x + row * INPUTS + k, mask=inside, other=0.0).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= tl.load(gain + k, mask=inside, other=0.0).to(tl.float32)
        sums += _by_thread(_floats(weights) * values[None, :])
        if GATED:
            up_sums += _by_thread(_floats(up_weights) * values[None, :])

    norm = 1.0
    if gain is not None:
        norm = 1.0 / tl.sqrt(tl.sum(squares, 0) / INPUTS + eps)
    result = _scaled(tl.sum(sums, 1) * norm, scale, bias, n, live)
    if GATED:
        up = _scaled(tl.sum(up_sums, 1) * norm, scale, bias, n + outputs, live)
        result = gated(result, up, y.dtype.element_ty)
    if ADD:
        result += tl.load(y + row * outputs + n, mask=live, other=0.0)
    tl.store(y + row * outputs + n, result, mask=live)


@triton.jit(do_not_specialize=["rows"])
def batch_matmul(
    x,
    weight,
    scale,
    bias,
    y,
    rows,
    outputs,
    inputs,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """y[part] = x @ weight.T over one part of the inputs. The next kernel adds up the parts: no atomics."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    part, blocks = tl.program_id(2), tl.cdiv(inputs, BLOCK_K)
    share = tl.cdiv(blocks, tl.num_programs(2))
    weight_rows = weight + tl.minimum(n, outputs - 1).to(tl.int64)[:, None] * inputs
    x_rows = x + tl.minimum(m, rows - 1)[None, :] * inputs
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(part * share, tl.minimum((part + 1) * share, blocks)):
        k = block * BLOCK_K + tl.arange(0, BLOCK_K)
        if RAGGED:
            values = tl.load(x_rows + k[:, None], mask=k[:, None] < inputs, other=0.0)
            weights = tl.load(weight_rows + k[None, :], mask=k[None, :] < inputs, other=0)
        else:
            values = tl.load(x_rows + k[:, None])
            weights = tl.load(weight_rows + k[None, :])
        # The weights are the left operand, which Hopper can take from registers once they are widened.
        sums = tl.dot(_floats(weights).to(values.dtype), values, sums)

    live = n < outputs
    sums *= tl.load(scale + n, mask=live, other=0.0)[:, None]
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + n, mask=live, other=0.0), 0.0)[:, None]
    at = y + (part * rows + m[None, :]).to(tl.int64) * outputs + n[:, None]
    tl.store(at, sums, mask=live[:, None] & (m[None, :] < rows))


@triton.jit
def widen(weight, scale, wide, inputs, BLOCK: tl.constexpr):
    """int8 weights in the compute type, for cuBLAS."""
    n, k = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = n.to(tl.int64) * inputs + k
    tl.store(wide + at, _floats(tl.load(weight + at, mask=k < inputs)) * tl.load(scale + n), mask=k < inputs)
