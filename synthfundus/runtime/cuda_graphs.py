"""Replaying a function as a CUDA graph, which replaces its kernel launches with one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .logging import log_info

# A capture costs a few calls, so short runs and a run's last, smaller batches stay eager.
_CALLS_BEFORE_CAPTURE = 4


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor | None]
    output: Tensor


class GraphedFunction:
    """Calls `function`, and replays a graph of it for the first input shapes that keep recurring.

    The function must run without gradients, random numbers or host synchronization.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._call_count, self._is_capture_pending = function, 0, True
        self._shapes: list[torch.Size | None] = []
        self._capture: _Capture | None = None

    def __call__(self, first: Tensor, *others: Tensor | None) -> Tensor:
        inputs = first, *others
        shapes = [None if x is None else x.shape for x in inputs]
        if self._is_capture_pending and first.device.type == "cuda":
            self._call_count = self._call_count + 1 if shapes == self._shapes else 1
            self._shapes = shapes
            if self._call_count > _CALLS_BEFORE_CAPTURE:
                self._is_capture_pending = False
                try:
                    self._capture = self._record(inputs)
                except RuntimeError as error:  # Such as too little memory for the graph's pool.
                    log_info(f"CUDA graph capture failed, so sampling stays eager: {error}")
        if self._capture is None or shapes != self._shapes:
            return self._function(*inputs)
        for buffer, tensor in zip(self._capture.inputs, inputs, strict=True):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor)
        self._capture.graph.replay()
        return self._capture.output.clone()

    def _record(self, inputs: Sequence[Tensor | None]) -> _Capture:
        buffers = [None if x is None else x.clone() for x in inputs]
        graph = torch.cuda.CUDAGraph()
        # Autocast frees its cached weights on exit, so the graph must cast its own.
        autocast = torch.autocast(
            "cuda",
            torch.get_autocast_dtype("cuda"),
            enabled=torch.is_autocast_enabled("cuda"),
            cache_enabled=False,
        )
        # Other threads, such as NCCL's watchdog, may use CUDA during the capture.
        with autocast, torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = self._function(*buffers)
        return _Capture(graph, buffers, output)
