"""Replays small steps as CUDA graphs: launching their kernels one by one takes longer than running them."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from conversation.errors import cause_of
from conversation.kernels.operands import PAGE_TOKENS, Batch, pages_for
from conversation.kernels.step import MOST_GRAPH_TOKENS, Layout, Step, pack, unpack, upload
from conversation.model.torch_model import TorchModel

logger = logging.getLogger(__name__)

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, MOST_GRAPH_TOKENS)
# Warm turns and draft checks: a few sequences with several tokens each.
_PROMPT_TOKENS = (8, 16, 32, 64, 128, MOST_GRAPH_TOKENS)
_PROMPT_SEQUENCES = 4
_PROMPT_LOGIT_ROWS = 32


class GraphedModel:
    """A FusedModel that pads each batch to the smallest of a few layouts, with one graph for each.

    On a CPU the same padding and buffers run with no graphs.
    """

    def __init__(self, model: TorchModel) -> None:
        self._model = model
        self.spec, self.device, self.dtype = model.spec, model.device, model.dtype
        self.weight_bytes, self.page_bytes = model.weight_bytes, model.page_bytes
        self._layouts: list[Layout] = []
        self._replays: dict[Layout, Callable[[], None]] = {}

    def allocate(self, pages: int, max_batch: int) -> None:
        """Also compiles the kernels and captures the graphs, so that no request waits for either."""
        self._model.allocate(pages, max_batch)
        self._layouts = _layouts(max_batch, self._model.tile_tokens)
        rows = max(layout.logit_rows for layout in self._layouts)
        table = rows * pages_for(self.spec.context_length)
        header = max(layout.offsets()[-1] for layout in self._layouts)
        self._buffer = torch.zeros(header + table, dtype=torch.int32, device=self.device)
        self._sampled = torch.zeros(max(rows, max_batch), dtype=torch.int64, device=self.device)
        self._logits = torch.empty(rows, self.spec.vocab_size, device=self.device)
        if self.device.type == "cuda" and self._model.kernels.CAPTURABLE:
            self.warm_up()
            self._capture_all()

    def warm_up(self) -> None:
        """Runs each kind of step once, in the spare page."""
        for layout in self._layouts:
            self._run(self._stage(self._idle_batch(1), layout))
        longest = min(self.spec.context_length, self._model.spare_page * PAGE_TOKENS)
        for tokens in (MOST_GRAPH_TOKENS + 1, 4 * MOST_GRAPH_TOKENS):
            self._model.forward(self._idle_batch(min(tokens, longest)))

    def forward(self, batch: Batch, sampled: Tensor | None = None) -> Tensor:
        layout = next((layout for layout in self._layouts if _holds(layout, batch)), None)
        if layout is None or (sampled is not None and len(sampled) > len(self._sampled)):
            return self._model.forward(batch, sampled)
        if sampled is not None:
            self._sampled[: len(sampled)].copy_(sampled)
        if layout in self._replays:
            upload(pack(batch, layout, self._model.spare_page), self._buffer)
            self._replays[layout]()
        else:
            self._run(self._stage(batch, layout))
        return self._logits[: len(batch.logit_rows)]

    def _stage(self, batch: Batch, layout: Layout) -> Step:
        upload(pack(batch, layout, self._model.spare_page), self._buffer)
        return unpack(self._buffer, layout, batch)

    def _run(self, step: Step) -> None:
        # The result leaves the graphs' shared memory pool, so they can replay in any order.
        self._logits[: len(step.logit_rows)].copy_(self._model.run(step, self._sampled))

    def _idle_batch(self, tokens: int) -> Batch:
        positions = np.arange(tokens, dtype=np.int32)
        table = np.full((1, tokens // PAGE_TOKENS + 1), self._model.spare_page, np.int32)
        return Batch(
            np.zeros_like(positions), positions, np.array([0, tokens], np.int32), table, positions[-1:]
        )

    def _capture_all(self) -> None:
        try:
            recorder = Recorder(self.device)
            # The largest first, so that the others fit in its memory.
            for layout in sorted(self._layouts, reverse=True):
                step = self._stage(self._idle_batch(1), layout)
                self._replays[layout] = recorder.record(partial(self._run, step))
        except RuntimeError as error:
            self._layouts, self._replays = [], {}
            logger.warning(
                "CUDA graphs could not be captured (%s), so replies will be slower.", cause_of(error)
            )


class Recorder:
    """Captures graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        # This block restores the stream when a capture fails, which torch.cuda.graph does not.
        with torch.cuda.stream(self._stream):
            work()  # cuBLAS sets itself up for each stream, which it can't do during a capture
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                work()
        torch.cuda.synchronize(self._device)
        return graph.replay


def _layouts(max_batch: int, tile_tokens: int) -> list[Layout]:
    """Best first. Tiles of one token can hold any batch, but read a prompt's keys again for each token."""
    most_rows = next((rows for rows in _DECODE_ROWS if rows >= max_batch), _DECODE_ROWS[-1])
    decodes = [Layout(rows, rows, rows, 1) for rows in _DECODE_ROWS if rows <= most_rows]
    prompts = [
        Layout(n, min(n, _PROMPT_LOGIT_ROWS), (n - 1) // tile_tokens + _PROMPT_SEQUENCES, tile_tokens)
        for n in _PROMPT_TOKENS
    ]
    return [*prompts, *decodes]


def _holds(layout: Layout, batch: Batch) -> bool:
    tokens, sequences = len(batch.tokens), len(batch.page_table)
    if tokens > layout.tokens or len(batch.logit_rows) > layout.logit_rows:
        return False
    is_for_decoding = layout.tiles == layout.tokens and layout.tile_tokens == 1
    return is_for_decoding or sequences <= min(_PROMPT_SEQUENCES, tokens - 1)
