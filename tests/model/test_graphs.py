import dataclasses
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from conversation.engine.fused import FusedEngine
from conversation.engine.interface import EngineOptions
from conversation.kernels import reference
from conversation.model import graphs, self_check
from conversation.model.device import compute_dtype, pick_device
from conversation.model.graphs import GraphedModel
from conversation.model.spec import ModelSpec
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights
from tests.support import jobs
from tests.support.batches import Conversations, allocate_spoiled, relative_error

cuda = pytest.importorskip("conversation.kernels.cuda")

CPU = torch.device("cpu")
TINY = ModelSpec(2, 24, 20, heads=4, kv_heads=1, head_width=8, vocab_size=30, context_length=512)
REAL = {
    "llama-8b": ModelSpec(2, 4096, 14336, 32, 8, 128, 128256, 2048),
    "smollm-360m": ModelSpec(2, 960, 2560, 15, 5, 64, 49152, 2048, tied_head=True),
    "odd": ModelSpec(2, 1000, 1400, 14, 2, 80, 1001, 2048, qk_norm=True, sliding_window=99),
}


def build(spec, device, kernels, pages, max_batch=8, graphed=True, quantize=True):
    model = TorchModel(spec, RandomWeights(spec, device, quantize), device, compute_dtype(device), kernels)
    model = GraphedModel(model) if graphed else model
    allocate_spoiled(model, pages, max_batch)
    return model


def with_sampled_tokens(batch, device):
    """The same batch, with every token standing for a row of the returned ids."""
    sampled = torch.from_numpy(batch.tokens[::-1].astype(np.int64)).to(device)
    return dataclasses.replace(batch, tokens=np.arange(-len(sampled), 0, dtype=np.int32)), sampled


@pytest.mark.parametrize("seed", range(3))
def test_padding_changes_no_result(seed):
    random, chats = np.random.default_rng(seed), Conversations([512] * 10, TINY.vocab_size, seed)
    plain, padded = (build(TINY, CPU, reference, chats.pages, graphed=graphed) for graphed in (False, True))
    for most in [1, 5, 40, 1, 90, 2, 17, 1, 33] * 2:
        counts = random.integers(1, most + 1, 10) * (random.permutation(10) <= random.integers(10))
        batch = chats.feed(counts, np.flatnonzero(random.random(counts.sum()) < 0.5))
        got = padded.forward(*with_sampled_tokens(batch, CPU)) if most < 9 else padded.forward(batch)
        torch.testing.assert_close(got, plain.forward(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("counts", "tokens", "tile_tokens"),
    [([1], 1, 1), ([1] * 3, 4, 1), ([1] * 64, 64, 1), ([40], 64, 16), ([5, 1], 8, 16), ([3] * 5, 16, 1)],
)
def test_a_batch_takes_the_smallest_layout_of_its_kind(counts, tokens, tile_tokens):
    chats = Conversations(counts, TINY.vocab_size)
    model = build(TINY, CPU, reference, chats.pages, max_batch=64)
    with mock.patch.object(TorchModel, "run", autospec=True, side_effect=TorchModel.run) as run:
        model.forward(chats.feed(counts, np.cumsum(counts) - 1))
    step = run.call_args.args[1]
    assert (len(step.tokens), step.tile_tokens) == (tokens, tile_tokens)


def test_the_engine_can_work_a_step_ahead_on_the_static_buffers():
    def replies(wrap, overlap):
        model = wrap(TorchModel(TINY, RandomWeights(TINY, CPU), CPU, torch.float32, reference))
        with closing(FusedEngine(model, EngineOptions(max_batch=4), overlap=overlap)) as engine:
            prompts = ([token % 30 for token in jobs.random_ids(7 * n, n)] for n in range(1, 7))
            return [heard.ids for heard in jobs.run(engine, *(jobs.job(ids, len(ids)) for ids in prompts))]

    padded = replies(GraphedModel, overlap=True)
    assert list(map(len, padded)) == [7, 14, 21, 28, 35, 42]
    assert padded == replies(lambda model: model, overlap=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real graphs are tested below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_a_replay_needs_nothing_but_the_static_buffers(monkeypatch):
    """A graph repeats the launches that it saw for an idle batch. So does this recorder."""
    monkeypatch.setattr(graphs, "Recorder", lambda device: mock.Mock(record=lambda work: work))
    spec, chats = dataclasses.replace(TINY, layers=1), Conversations([24, 8, 8], TINY.vocab_size)
    plain, replayed = (
        build(spec, CPU, reference, chats.pages, graphed=False),
        build(spec, CPU, cuda, chats.pages),
    )
    replayed._capture_all()
    monkeypatch.delattr(graphs, "unpack")
    for counts in ([18, 3, 0], [1, 1, 1], [1, 0, 0]):
        batch = chats.feed(counts, np.unique(np.cumsum(counts) - 1))
        got = replayed.forward(*with_sampled_tokens(batch, CPU))
        assert relative_error(got, plain.forward(batch)) < 1e-4


@pytest.mark.parametrize("spoiled_rows", [None, 1, 16, 64])
def test_the_check_of_a_gpu_reaches_each_size_of_decoding(monkeypatch, spoiled_rows):
    class Spoiled(TorchModel):
        def run(self, step, sampled):
            spoiled = (len(step.tokens), step.tile_tokens) == (spoiled_rows, 1)
            return super().run(step, sampled) * (-1 if spoiled else 1)

    def build(spec, weights):
        return GraphedModel(Spoiled(spec, weights, CPU, torch.float32, reference))

    monkeypatch.setattr(self_check, "_STEPS", self_check._GPU_STEPS)
    fault = self_check.kernel_fault(build, TINY, CPU, quantize=True)
    assert fault == (spoiled_rows and "results differ by 200.0%")


def test_a_failed_capture_warns_and_leaves_a_working_model(monkeypatch, caplog):
    record = mock.Mock(side_effect=[mock.Mock(), RuntimeError("no luck\nand details")])
    monkeypatch.setattr(graphs, "Recorder", lambda device: mock.Mock(record=record))
    chats = Conversations([5], TINY.vocab_size)
    model = build(TINY, CPU, reference, chats.pages)
    model._capture_all()
    assert "could not be captured (no luck)" in caplog.text
    batch = chats.feed([5])
    assert torch.equal(model.forward(batch), build(TINY, CPU, reference, 1, graphed=False).forward(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [True, False])
@pytest.mark.parametrize("name", REAL)
def test_steps_queued_with_no_sync_equal_the_reference(caplog, name, quantize):
    device, chats = pick_device(), Conversations([1400] * 70, REAL[name].vocab_size)
    plain = build(REAL[name], device, reference, chats.pages, graphed=False, quantize=quantize)
    graphed = build(REAL[name], device, cuda, chats.pages, max_batch=70, quantize=quantize)
    assert "slower" not in caplog.text
    steps = [
        [600],
        [1],
        [40],
        [5, 7],
        [200, 30],
        [9] * 70,
        *([1] * n for n in (2, 9, 33, 64, 70)),
        [300, 1, 1],
    ]
    batches = [chats.feed(counts, np.cumsum(counts) - 1) for counts in steps]
    calls = [with_sampled_tokens(b, device) if len(b.tokens) <= 70 else (b,) for b in batches]
    torch.cuda._sleep(10**9)  # so that every upload is queued before the first step runs
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [graphed.forward(*call).clone() for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for batch, logits in zip(batches, results, strict=True):
        assert relative_error(logits, plain.forward(batch)) < 0.03


@pytest.mark.gpu
def test_a_cache_past_two_billion_values_is_addressed_rightly():
    spec, device = ModelSpec(1, 256, 256, 8, 8, 128, 100, 64), pick_device()
    batch, far = Conversations([20], 100).feed([20]), 2**31 // (16 * 2 * 8 * 128)
    logits = build(spec, device, cuda, far + 2).forward(
        dataclasses.replace(batch, page_table=batch.page_table + far)
    )
    assert relative_error(logits, build(spec, device, reference, 2, graphed=False).forward(batch)) < 0.03
