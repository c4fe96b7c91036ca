import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from unittest import mock

import numpy as np
import pytest
import torch

from conversation.bench.shapes import shape
from conversation.engine.fused import FusedEngine
from conversation.engine.interface import EngineOptions
from conversation.kernels.operands import Activation, Int8Linear, Linear
from conversation.kernels.reference import ReferenceKernels
from conversation.kernels.torch_ops import TorchKernels
from conversation.model import graphs
from conversation.model.device import compute_dtype, pick_device
from conversation.model.graphs import GraphedModel
from conversation.model.spec import GatedDelta, Layer, Mlp, ShortConvolution, llama_shape
from conversation.model.torch_model import TorchModel
from conversation.model.weights import RandomWeights
from tests.support import jobs
from tests.support.batches import Conversations, allocate_spoiled, relative_error
from tests.support.gpu import triton_kernels

pytest.importorskip("triton")

reference = ReferenceKernels()
CPU = torch.device("cpu")
TINY = llama_shape(2, 24, 20, heads=4, kv_heads=1, head_width=8, vocab_size=30, context_length=512)
# A layer of each kind that Llama lacks.
MIXED = dataclasses.replace(
    TINY,
    layers=(
        Layer(GatedDelta(1, 2, 8, 12, taps=4), Mlp(20)),
        Layer(
            dataclasses.replace(TINY.attentions[0], output_gate=True),
            Mlp(20, Activation.GELU),
            post_norms=True,
        ),
        Layer(ShortConvolution(24, taps=3), Mlp(20)),
    ),
)
REAL = {
    "llama-8b": llama_shape(2, 4096, 14336, 32, 8, 128, 128256, 2048),
    "smollm-360m": llama_shape(2, 960, 2560, 15, 5, 64, 49152, 2048, tied_head=True),
    "odd": llama_shape(2, 1000, 1400, 14, 2, 80, 1001, 2048, qk_norm=True, sliding_window=99),
    **{name: shape(name).abridged() for name in ("Qwen3.5-0.8B", "Gemma-4-E2B", "LFM2-1.2B")},
}


def build(spec, device, kernels, pages, max_batch=8, graphed=True, quantize=True):
    model = TorchModel(
        RandomWeights(spec, device, Int8Linear if quantize else Linear), compute_dtype(device), kernels
    )
    model = GraphedModel(model) if graphed else model
    allocate_spoiled(model, pages, max_batch)
    return model


def with_sampled_tokens(batch, device):
    """The same batch, with every token standing for a row of the returned ids."""
    sampled = torch.from_numpy(batch.tokens[::-1].astype(np.int64)).to(device)
    return dataclasses.replace(batch, tokens=np.arange(-len(sampled), 0, dtype=np.int32)), sampled


@pytest.mark.parametrize(("spec", "seed"), [(TINY, 0), (TINY, 1), (MIXED, 2)])
def test_padding_changes_no_result(spec, seed):
    random, chats = np.random.default_rng(seed), Conversations([512] * 10, TINY.vocab_size, seed)
    plain, padded = (build(spec, CPU, reference, chats.pages, graphed=graphed) for graphed in (False, True))
    for most in [1, 5, 40, 1, 90, 2, 17, 1, 33] * 2:
        counts = random.integers(1, most + 1, 10) * (random.permutation(10) <= random.integers(10))
        batch = chats.feed(counts, np.flatnonzero(random.random(counts.sum()) < 0.5))
        got = padded.forward(*with_sampled_tokens(batch, CPU)) if most < 9 else padded.forward(batch)
        torch.testing.assert_close(got, plain.forward(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("counts", "tokens", "tile_tokens"),
    [
        ([1], 1, 1),
        ([1] * 3, 4, 1),
        ([1] * 64, 64, 1),
        ([40], 64, 16),
        ([5, 1], 8, 16),
        ([3] * 5, 16, 1),
        ([1] * 63 + [70], 192, 16),
    ],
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
        model = wrap(TorchModel(RandomWeights(TINY, CPU), torch.float32, reference))
        with closing(FusedEngine(model, EngineOptions(max_batch=4), overlap=overlap)) as engine:
            prompts = ([token % 30 for token in jobs.random_ids(7 * n, n)] for n in range(1, 7))
            return [heard.ids for heard in jobs.run(engine, *(jobs.job(ids, len(ids)) for ids in prompts))]

    padded = replies(GraphedModel, overlap=True)
    assert list(map(len, padded)) == [7, 14, 21, 28, 35, 42]
    assert padded == replies(lambda model: model, overlap=False)


class Rehearsal:
    """A recorder for a CPU. Like a graph, it repeats the work on the step that it saw, which was idle."""

    def __init__(self, model):
        self._model = model

    def record(self, work):
        def replay(step=self._model._step):
            self._live, self._model._step = self._model._step, step
            work()

        return [replay, lambda: None] if self._model._model.kernels.on_host else [replay]

    def between(self, work):
        recorded, self._model._step = self._model._step, self._live
        work()
        self._model._step = recorded


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real graphs are tested below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("spec", "faults"),
    [
        (MIXED, None),
        (MIXED, []),
        (TINY, ["attend", "glu"]),
        (TINY, ["project", "rotate", "add_linear", "logits"]),
    ],
)
def test_a_replay_needs_nothing_but_the_static_buffers(monkeypatch, spec, faults):
    chats = Conversations([24, 8, 8], TINY.vocab_size)
    plain = build(spec, CPU, reference, chats.pages, graphed=False)
    replayed = build(
        spec, CPU, TorchKernels() if faults is None else triton_kernels(None, faults), chats.pages
    )
    monkeypatch.setattr(graphs, "Recorder", lambda device: Rehearsal(replayed))
    replayed._capture_all()
    for counts in ([18, 3, 0], [1, 1, 1], [1, 0, 0]):
        batch = chats.feed(counts, np.unique(np.cumsum(counts) - 1))
        got = replayed.forward(*with_sampled_tokens(batch, CPU))
        assert relative_error(got, plain.forward(batch)) < 1e-3


def test_a_failed_capture_warns_and_leaves_a_working_model(monkeypatch):
    record = mock.Mock(side_effect=[mock.Mock(), RuntimeError("no luck\nand details")])
    monkeypatch.setattr(graphs, "Recorder", lambda device: mock.Mock(record=record))
    model = GraphedModel(TorchModel(RandomWeights(TINY, CPU), torch.float32, reference))
    model._capture = True
    monkeypatch.setattr(graphs, "copy_bandwidth", lambda device: 1.0)
    with closing(FusedEngine(model, EngineOptions(max_batch=4))) as engine:
        assert engine.info.warnings == (
            "CUDA graphs could not be captured (no luck), so replies are slower.",
        )
    batch = Conversations([5], TINY.vocab_size).feed([5])
    torch.testing.assert_close(
        model.forward(batch), build(TINY, CPU, reference, 1, graphed=False).forward(batch)
    )


@pytest.mark.parametrize(
    ("read", "step", "share"), [(0.03, 0.1, "30%"), (0.03, 0.04, None), (0.0001, 0.001, None)]
)
def test_a_large_model_that_reads_slowly_draws_a_warning(read, step, share):
    assert [share in warning for warning in graphs._bandwidth_warning(read, step)] == (
        [True] if share else []
    )


def spoil_a_capture_and_go_on():
    values = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        graphs.Recorder(values.device).record(lambda: (values * 2).sum().item())
    with suppress(RuntimeError):  # CUDA reports the spoiled capture once more
        values.sum().item()
    torch.cuda.empty_cache()
    return (values + torch.rand_like(values)).sum().item()


@pytest.mark.gpu
def test_a_spoiled_capture_leaves_the_allocator_and_the_generator_sound():
    # In a process of its own, so that what it leaves behind can't fail a later test.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert 4 < process.submit(spoil_a_capture_and_go_on).result() < 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "quantize", "kernels"),
    [
        ("llama-8b", True, "triton"),
        ("llama-8b", True, "torch"),
        ("smollm-360m", False, "triton"),
        ("odd", True, "triton"),
        ("odd", True, "torch"),
        ("odd", True, "mixed"),
        ("Qwen3.5-0.8B", True, "triton"),
        ("Qwen3.5-0.8B", True, "torch"),
        ("Gemma-4-E2B", True, "triton"),
        ("LFM2-1.2B", True, "triton"),
    ],
)
def test_steps_queued_with_no_sync_equal_the_reference(caplog, name, quantize, kernels):
    cuda = {
        "triton": triton_kernels(),
        "torch": TorchKernels(),
        "mixed": triton_kernels(None, ["attend", "glu"]),
    }[kernels]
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
        [1] * 63 + [70],
    ]
    batches = [chats.feed(counts, np.cumsum(counts) - 1) for counts in steps]
    calls = [with_sampled_tokens(b, device) if len(b.tokens) <= 70 else (b,) for b in batches]
    torch.cuda._sleep(10**9)  # so that every upload is queued before the first step runs
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [graphed.forward(*call).clone() for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    errors = {
        str(counts): (relative_error(logits, plain.forward(batch)), f"norm {logits.norm():.3g}")
        for counts, batch, logits in zip(steps, batches, results, strict=True)
    }
    assert max(errors.values())[0] < 0.03, "\n".join(map(str, errors.items()))


@pytest.mark.gpu
def test_a_cache_past_two_billion_values_is_addressed_rightly():
    spec, device = llama_shape(1, 256, 256, 8, 8, 128, 100, 64), pick_device()
    batch, far = Conversations([20], 100).feed([20]), 2**31 // (16 * 2 * 8 * 128)
    logits = build(spec, device, triton_kernels(), far + 2).forward(
        dataclasses.replace(batch, page_table=batch.page_table + far)
    )
    assert relative_error(logits, build(spec, device, reference, 2, graphed=False).forward(batch)) < 0.03
