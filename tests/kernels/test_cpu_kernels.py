"""Each CPU kernel against numpy, on this processor's instructions and on the others that it can run."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from numba import njit

from conversation.kernels.cpu.attention import attend, scratch_for
from conversation.kernels.cpu.buffers import BLOCK, Heads, Pages, Rows, padded
from conversation.kernels.cpu.compiling import entry_point, target_has
from conversation.kernels.cpu.crew import Crew, enter, leave
from conversation.kernels.cpu.dots import DOT
from conversation.kernels.cpu.matmul import gate, multiply
from conversation.kernels.cpu.matrix import Matrix
from conversation.kernels.cpu.rotary import rotate_and_store
from conversation.kernels.cpu.rounding import SCALES_AT, STARTS_AT, Rounded
from conversation.kernels.cpu.rowwise import round_rows
from conversation.kernels.operands import NO_WINDOW, Linear, pages_for

HADAMARD = np.array(
    [[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
)


@entry_point
def _multiply(member, x, rows, matrix, scratch, rounded, gated, out):
    enter(member)
    round_rows(member, x, rows, x.shape[1], rounded)
    multiply(member, rounded, matrix, scratch[member.number], out, rows, True)
    gate(member, rounded, len(rows), matrix, 0, scratch[member.number], gated)
    leave(member)


@entry_point
def _attend(member, qkv, rows, heads, pages, scratch, out):
    enter(member)
    rotate_and_store(member, qkv, rows, heads, pages, 0)
    attend(member, qkv, rows, heads, pages, 0, scratch[member.number], out)
    leave(member)


def distance(got, expected):
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def rotated(x):
    return (x.reshape(len(x), -1, BLOCK) @ HADAMARD).reshape(x.shape)


def restored(rounded, rows):
    """The floats that rounded rows stand for."""
    tiles, blocks, _ = rounded.tiles.shape
    values = rounded.tiles[..., :SCALES_AT].reshape(tiles, blocks, -1, BLOCK)
    scales = rounded.tiles[..., SCALES_AT:STARTS_AT].copy().view(np.float32).astype(float)
    return rotated((values * scales[..., None]).swapaxes(1, 2).reshape(-1, blocks * BLOCK)[:rows]) / BLOCK


def matrix_of(weight, bias=None):
    [matrix] = Matrix.several(1, *weight.shape)
    whole = Linear(torch.tensor(weight).float(), None if bias is None else torch.tensor(bias).float())
    matrix.fill([whole.rows(slice(5)), whole.rows(slice(5, None))])
    return matrix


def multiplied(x, matrix):
    """The inputs and the weights as they were rounded, their product added to ones, and its gated halves."""
    rows, outputs = np.arange(len(x), dtype=np.int32), len(matrix.scale)
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK)]).astype(np.float32)
    rounded, gated = Rounded.empty(*x.shape), Rounded.empty(len(x), outputs // 2)
    out = np.ones((len(x), outputs), np.float32)
    Crew(2).run(_multiply, x, rows, matrix, scratch_for(2, 0), rounded, gated, out)
    weight = matrix.rows(np.arange(outputs, dtype=np.int32))
    return restored(rounded, len(x)), weight, out, restored(gated, len(x))


@pytest.mark.parametrize("inputs", [2, 64, 70, 601])
@pytest.mark.parametrize("rows", [*range(1, 10), 67])
def test_products_of_the_rounded_values_are_exact(rows, inputs):
    random = np.random.default_rng(rows)
    x, weight, bias = (random.normal(size=size) for size in [(rows, inputs), (250, inputs), 250])
    x_held, weight_held, out, gated = multiplied(x, matrix_of(weight, bias))
    assert distance(x_held[:, :inputs], x) < 0.02
    assert distance(weight_held[:250, :inputs], weight) < 0.02
    expected = x_held @ weight_held.T + np.pad(bias, (0, 6))
    assert distance(out, expected + 1) < 1e-5
    gates, ups = expected.reshape(rows, -1, 2, BLOCK).transpose(2, 0, 1, 3).reshape(2, rows, -1)
    assert distance(gated, gates / (1 + np.exp(-gates)) * ups) < 0.02


def test_products_of_the_largest_values_neither_saturate_nor_overflow():
    random = np.random.default_rng(0)
    signs = np.vstack([np.ones(8192), -np.ones(8192), random.choice([-1.0, 1.0], (126, 8192))])
    uneven = np.tile([[63.5, 63.5], [63.51, 63.49], [127, 0], [-127, 127]], 4096)  # pairs that round upwards
    x_held, weight_held, out, _ = multiplied(
        rotated(np.vstack([signs[:4], uneven])), matrix_of(rotated(signs))
    )
    assert distance(out, x_held @ weight_held.T + 1) < 1e-5


@pytest.mark.parametrize("used", [1, 2, 3, 8, 16, 32, 64])
def test_rows_that_equal_their_weights_overflow_no_sum(used):
    """No two vectors of their norms have a larger product."""
    random = np.random.default_rng(used)
    x = random.choice([-1.0, 1.0], (128, BLOCK)) * random.uniform(0.9, 1, (128, BLOCK))
    x = rotated(x * (random.permuted(np.tile(np.arange(BLOCK), (128, 1)), axis=1) < used))
    x_held, weight_held, out, _ = multiplied(np.vstack([x, -x]), matrix_of(x))
    assert distance(out, x_held @ weight_held.T + 1) < 1e-5


def test_an_outlier_costs_the_products_of_its_neighbours_little():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(8, 64)), random.normal(size=(128, 64))
    x[:, 7], weight[:, 7] = 100, 0
    # Unrotated, a step would be 100 / 127, and the error 23%.
    assert distance(multiplied(x, matrix_of(weight))[2] - 1, x @ weight.T) < 0.16


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_spoils_its_own_row_or_output_and_zeros_stay_zeros(bad):
    x, weight = np.ones((3, 130)), np.ones((128, 130))
    x[0], x[1, 77], weight[4], weight[9, 77] = 0, bad, 0, bad
    out = multiplied(x, matrix_of(weight))[2]
    assert (~np.isfinite(out) == ((np.arange(3) == 1)[:, None] | (np.arange(128) == 9))).all()
    assert out[0, 0] == out[2, 4] == 1


@pytest.mark.skipif(not target_has("avx2"), reason="narrower vectors are always aligned")
def test_the_matmul_spills_no_vector_across_cache_lines():
    matrix, scratch = matrix_of(np.ones((128, 64))), scratch_for(1, 0)

    @njit(nogil=True, _nrt=False)  # an entry point that is loaded from disk shows no assembly
    def alone(member, x, matrix, scratch, rows):
        multiply(member, x, matrix, scratch, scratch, rows, False)

    Crew(1).run(alone, Rounded.empty(1, 64), matrix, scratch[0], np.zeros(0, np.int32))
    [assembly] = alone.inspect_asm().values()
    functions = [each for each in assembly.split(".Lfunc_end") if re.search("vpmaddubsw|vpdpbusd", each)]
    assert functions
    assert all(re.search(r"andq\s+\$-64, %rsp", each) for each in functions)


def attention_in_numpy(qkv, heads):
    count, half = len(qkv), heads.width // 2
    q, k, v = np.split(qkv.reshape(count, -1, heads.width), [heads.queries, heads.queries + heads.keys], 1)
    if len(heads.gains):
        q, k = (
            x / np.sqrt((x * x).mean(2, keepdims=True) + heads.eps) * gain[: heads.width]
            for x, gain in zip((q, k), heads.gains, strict=True)
        )
    turns = heads.rotations[:count, None, :half] + 1j * heads.rotations[:count, None, half:-1]
    q, k = ((x[..., :half] + 1j * x[..., half:]) * turns for x in (q, k))
    k, v = (x.repeat(heads.queries // heads.keys, 1) for x in (k, v))
    age = np.arange(count)[:, None] - np.arange(count)
    scores = np.einsum("qhd,khd->hqk", q, k.conj()).real * heads.scale
    weights = np.exp(scores) * ((age >= 0) & (age < heads.window))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v).reshape(count, -1)


def whole_steps(values):
    """Values that the cache holds with no loss."""
    step = np.abs(values).max(1, keepdims=True) / 127
    values, blocks = np.round(values / step) * step, values.shape[1] // BLOCK * BLOCK
    return np.hstack([rotated(values[:, :blocks]) / 8, values[:, blocks:]]) if blocks else values


def attended(qkv, heads, steps):
    count = len(qkv)
    pages = Pages.empty(pages_for(count), heads.keys, heads.width)
    table = np.random.default_rng(0).permutation(pages_for(count))[None]
    pages.words[:] = np.nan  # as a spoiled sequence leaves them
    out = np.zeros((count, heads.queries * heads.width), np.float32)
    for at in np.split(np.arange(count), np.cumsum(steps)[:-1]):
        parts = at, 0 * at, [0, len(at)], table, at, [-1], 0 * at - 1
        rows = Rows(*(np.array(part, np.int32) for part in parts))
        scratch = scratch_for(2, heads.width)
        scratch[:] = np.nan
        own = np.pad(qkv[at].astype(np.float32), [(0, 0), (0, BLOCK)], constant_values=np.nan)
        Crew(2).run(_attend, own, rows, heads, pages, scratch, out[at[0] :][: len(at)])
    return out


@pytest.mark.parametrize(
    ("queries", "keys", "width", "window", "normed", "steps"),
    [
        (6, 2, 22, NO_WINDOW, False, [67, 1, 2, 20]),
        (3, 3, 64, 21, False, [1, 1, 50, 1, 7]),
        (10, 2, 80, 40, True, [33, 1, 60, 1]),
        (2, 1, 512, NO_WINDOW, True, [18, 1, 3]),
        (1, 1, 2, 1, False, [17, 1]),
        (1, 1, 32, NO_WINDOW, False, [700, 1]),
        (3, 1, 16, 150, False, [127, 3, 146, 2, 1, 30]),
        (18, 9, 16, 200, False, [290, 1, 3, 1]),
    ],
)
def test_attention_equals_numpy_and_no_bit_depends_on_the_steps(queries, keys, width, window, normed, steps):
    random, count = np.random.default_rng(0), sum(steps)
    angles = random.uniform(0, 7, (count, width // 2))
    rotations = np.hstack([np.cos(angles), np.sin(angles), np.ones((count, 1))]).astype(np.float32)
    gains = random.uniform(0.5, 1.5, (2 * normed, padded(width))).astype(np.float32)
    heads = Heads(
        queries, keys, width, window, 1.5 / width**0.5, 1e-6, width // 2, True, False, gains, rotations
    )
    qkv = random.normal(size=(count, queries + 2 * keys, width))
    qkv[:, -keys:] = whole_steps(qkv[:, -keys:].reshape(-1, width)).reshape(count, keys, width)
    qkv = qkv.reshape(count, -1)
    out = attended(qkv, heads, steps)
    assert distance(out, attention_in_numpy(qkv, heads)) < 2e-3  # a fifth of what the next rounding costs
    assert np.array_equal(out, attended(qkv, heads, [count]))


@pytest.mark.parametrize("head", [np.ones(64), -np.eye(64)[3], np.zeros(64)])
def test_heads_that_are_all_alike_overflow_no_sum(head):
    qkv = np.tile(30 * head, (300, 3))
    qkv[0, 64:] *= -1  # a key and a value that must get no weight
    assert attended(qkv, one_head(300), [300])[1:] == pytest.approx(qkv[1:, 128:], rel=5e-3)


def one_head(count, width=64, window=NO_WINDOW):
    unturned = np.tile(np.float32([1] * (width // 2) + [0] * (width // 2) + [1]), (count, 1))
    return Heads(1, 1, width, window, 1 / 8, 1e-6, width // 2, True, rotations=unturned)


def test_an_outlier_costs_a_values_other_dimensions_little():
    qkv = np.random.default_rng(0).normal(size=(20, 3 * 64))
    qkv[:, -1] = 100
    # Each token sees itself alone. Unrotated, a step would be 100 / 127, and the error 23%.
    assert distance(attended(qkv, one_head(20, window=1), [20])[:, :-1], qkv[:, 128:-1]) < 0.06


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("column", [20 + 3, 40 + 3], ids=["key", "value"])
def test_what_is_not_finite_spoils_just_the_queries_that_see_it(column, bad):
    qkv = np.random.default_rng(0).normal(size=(300, 3 * 20))
    qkv[120, column] = bad
    spoiled = ~np.isfinite(attended(qkv, one_head(300, 20, window=150), [300])).all(1)
    assert np.flatnonzero(spoiled).tolist() == list(range(120, 270))


@pytest.mark.parametrize("rising", [True, False])
def test_scores_that_differ_greatly_between_pages_lose_nothing(rising):
    qkv = np.random.default_rng(0).normal(size=(400, 3 * 64))
    qkv[:, 0], qkv[:, 64] = 8, np.linspace(-1, 1, 400) * (80 if rising else -80)
    qkv[:, 128:] = whole_steps(qkv[:, 128:])
    heads = one_head(400)
    assert distance(attended(qkv, heads, [399, 1]), attention_in_numpy(qkv, heads)) < 0.01


AGAIN = """
import sys, pytest
from conversation.kernels.cpu import dots
if sys.argv[1] == "AVX-512's tiles":  # in portable arithmetic
    dots.DOT = dots.DOT._replace(name=sys.argv[1], lanes=16, rows=8, outputs=32, queries=8)
    dots.TILE_ROWS, dots.TILE_QUERIES, dots.PANEL_OUTPUTS = 8, 8, 32
assert dots.DOT.name == sys.argv[1], dots.DOT.name
sys.exit(pytest.main([sys.argv[2], "-k", "not other_processors"]))
"""


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("portable", []),
        pytest.param("AVX-512's tiles", [], marks=pytest.mark.compiles),
        ("AVX2", ["avx2", "fma"]),
        ("AVX-VNNI", ["avx2", "fma", "avxvnni"]),
    ],
)
def test_other_processors_pass_the_same_tests(pytestconfig, tmp_path, name, features):
    if name == DOT.name or not all(map(target_has, features)):
        pytest.skip("This processor has just these instructions, or lacks them.")
    environment = {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{each}" for each in features),
    }
    run = subprocess.run(
        [sys.executable, "-c", AGAIN, name, __file__],
        env=os.environ | environment,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
