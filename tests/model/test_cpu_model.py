import dataclasses
import gc
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

from conversation.bench.shapes import CONFIGS, shape
from conversation.kernels.operands import Linear, States
from conversation.kernels.reference import ReferenceKernels
from conversation.model.cpu_model import CpuModel
from conversation.model.self_check import SteadyWeights, cpu_fault
from conversation.model.spec import llama_shape
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights
from tests.support.batches import Conversations
from tests.support.families import FAMILIES, family_model, weights_of

CPU = torch.device("cpu")
# No size is whole vectors, and the MLP spans several blocks of inputs.
ODD = llama_shape(
    2, width=70, mlp_width=601, heads=6, kv_heads=2, head_width=22, vocab_size=99, context_length=400
)
# What rounding everything to 8 bits does to a row. The kernels' own tests hold each part closer.
USUAL_ROUNDING, WORST_ROUNDING = 0.055, 0.15
USUAL_ROUNDING_OF = {"qwen3.5": 0.06}  # with its values in int8, this one comes to 0.0556
STEPS = ([67, 17, 0], [20, 1, 2], [1, 1, 1], [3, 0, 0], [1, 0, 0])


def run(model, steps=STEPS):
    """Each sequence's logits, at every position."""
    chats = Conversations(np.sum(steps, axis=0), model.spec.vocab_size)
    model.allocate(chats.pages, 8, 8)
    parts = [model.forward(chats.feed(counts)).split(list(counts)) for counts in steps]
    return torch.cat([torch.cat(rows) for rows in zip(*parts, strict=True)])


@pytest.mark.parametrize("name", [*FAMILIES, "odd"])
def test_each_family_equals_the_reference(tmp_path, name):
    if name == "odd":
        weights = SteadyWeights(ODD, CPU, Linear)
    else:
        weights = weights_of(family_model(tmp_path, name), Linear)
    expected = run(TorchModel(weights, torch.float32, ReferenceKernels()))
    errors = (run(CpuModel(weights, threads=2)) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < USUAL_ROUNDING_OF.get(name, USUAL_ROUNDING)
    assert errors.quantile(0.98) < WORST_ROUNDING


@pytest.mark.parametrize("name", CONFIGS)
def test_the_start_up_check_passes_on_real_shapes(name):
    assert cpu_fault(partial(CpuModel, threads=1), RandomWeights(shape(name), CPU)) is None


@pytest.mark.parametrize("name", ["odd", "sliding window", "gemma4", "lfm2 biased", "qwen3.5"])
def test_no_bit_depends_on_batching_or_threads(tmp_path, name):
    weights = RandomWeights(ODD, CPU) if name == "odd" else weights_of(family_model(tmp_path, name))
    for threads in (1, 2, 5):
        steps = np.random.default_rng(threads).integers(1, 9, size=(12, 3))
        alone = run(CpuModel(weights, threads=1), np.diag(steps.sum(axis=0)))
        assert torch.equal(run(CpuModel(weights, threads), steps), alone)


class Poisoned(RandomWeights):
    def floats(self, *names):
        for piece in super().floats(*names):
            if names == ("embedding",):
                piece.weight[0, 3] = torch.nan
            yield piece


def test_nan_reaches_its_own_logits_and_not_the_next_user_of_its_pages():
    model = CpuModel(Poisoned(ODD, CPU), threads=2)
    model.allocate(2, 2, 2)

    def logits(first, length):
        batch = Conversations([length, length], ODD.vocab_size).feed([length, length])
        return model.forward(dataclasses.replace(batch, tokens=np.repeat([first, 5], length)))

    clean = logits(7, 3)
    spoiled, neighbour = logits(0, 16).chunk(2)
    assert spoiled.isnan().all()
    assert neighbour.isfinite().all()
    assert torch.equal(logits(7, 3), clean)


def test_logits_come_only_for_the_rows_asked_for():
    model = CpuModel(RandomWeights(ODD, CPU), threads=2)
    model.allocate(4, 2, 2)
    every, some, none = (
        model.forward(Conversations([20, 5], 99).feed([20, 5], rows)) for rows in (None, [3, 24], [])
    )
    assert torch.equal(some, every[[3, 24]])
    assert none.shape == (0, 99)


@pytest.mark.parametrize("field", ["tokens", "positions", "page_table", "states"])
def test_a_batch_out_of_bounds_raises_instead_of_corrupting_memory(field):
    model = CpuModel(RandomWeights(ODD, CPU), threads=1)
    batch = Conversations([3], 99).feed([3])
    beyond = (
        States(*(each + 99 for each in batch.states)) if field == "states" else getattr(batch, field) + 99
    )
    with pytest.raises(IndexError, match="outside"):
        model.forward(dataclasses.replace(batch, **{field: beyond}))


def test_threads_end_with_their_model():
    before = set(threading.enumerate())
    model = CpuModel(RandomWeights(ODD, CPU), threads=3)
    run(model)
    helpers = set(threading.enumerate()) - before
    del model
    gc.collect()
    for thread in helpers:
        thread.join(10)
    assert [thread.is_alive() for thread in helpers] == [False, False]


LATE_HELPER = """
import atexit, os, time
from conversation.kernels.cpu.crew import Crew
crew = Crew(2)
crew.run(lambda member: member.number and (time.sleep(0.5), print("ended", flush=True)))
{then}
atexit._run_exitfuncs()
os._exit(0)  # a slow teardown would give the helper its time
"""


@pytest.mark.parametrize("then", ["", "del crew"])
def test_a_program_exits_only_once_its_helpers_have_ended(then):
    command = [sys.executable, "-c", LATE_HELPER.format(then=then)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "ended\n"
