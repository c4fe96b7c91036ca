"""Captures work as CUDA graphs."""

from collections.abc import Callable
from contextlib import suppress

import torch

Work = Callable[[], object]


class Recorder:
    """Its graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pieces: list[Work] = []

    def record(self, work: Work) -> list[Work]:
        """What to call, in order, to do the work again."""
        torch.cuda.synchronize(self._device)
        # Not `torch.cuda.graph`, which collects garbage each time and leaves the stream changed on failure.
        with torch.cuda.stream(self._stream):
            work()  # cuBLAS sets itself up for each stream, which it can't do during a capture
            self._pieces = []
            try:
                self._begin()
                work()
                self._end()
            except BaseException:
                self._abandon()
                raise
        torch.cuda.synchronize(self._device)
        return self._pieces

    def between(self, work: Work) -> None:
        """Breaks the graph that is being recorded in two, and has each replay call `work` in the gap."""
        if self._graph is None:
            work()
            return
        self._end()
        self._pieces.append(work)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        assert self._graph is not None
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)
        self._graph = None

    def _abandon(self) -> None:
        """torch gives up on ending a spoiled capture, and its allocator and generator stay in it."""
        graph, self._graph, index = self._graph, None, self._device.index or 0
        with suppress(RuntimeError):
            if graph is not None:
                graph.capture_end()
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):  # newer, older
            with suppress(RuntimeError, AttributeError):
                getattr(torch._C, name)(index, self._pool)
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())  # a clone is in no capture
