"""The interpreted tests rely on the sanitizer, so it must notice each kind of fault."""

import pytest
import torch

pytest.importorskip("triton")
import triton
import triton.language as tl

from conversation.kernels.cuda import overlap
from tests.support.sanitizer import Sanitizer

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")


@triton.jit
def copy(x, y, READ: tl.constexpr, WRITTEN: tl.constexpr, WAITS_AT: tl.constexpr, EARLY: tl.constexpr):
    n = tl.arange(0, 8)
    if WAITS_AT == "the start":
        overlap.wait(EARLY)
    values = tl.load(x + n, mask=n < READ)
    if WAITS_AT == "the store":
        overlap.wait(EARLY)
    if WRITTEN:
        tl.store(y + n, values, mask=n < WRITTEN)


@pytest.mark.parametrize(
    ("read", "written", "waits_at", "fault"),
    [
        (5, 4, "the start", "outside its arguments"),
        (4, 5, "the start", "outside its arguments"),
        (4, 4, "the store", "reads a result too early"),
        (0, 4, "no point", "writes too early"),
        (0, 0, "no point", "ends without waiting"),
    ],
)
def test_each_fault_is_noticed(read, written, waits_at, fault):
    launch, weights, result = Sanitizer(), torch.ones(4), torch.zeros(4)
    launch(copy, (1,), weights, result, READ=4, WRITTEN=4, WAITS_AT="the store")
    assert result.tolist() == [1] * 4
    with pytest.raises(Exception, match=fault):
        launch(copy, (1,), result, torch.zeros(4), READ=read, WRITTEN=written, WAITS_AT=waits_at)
