"""Capturing a training step as a CUDA graph, and replaying it."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

WARMUP_STEP_COUNT = 3
"""Libraries allocate and autotune in the first steps, which a graph must not capture."""


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphedFunction:
    """Calls `function` on a nested batch of tensors with static shapes: eagerly at first, then by replay."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_inputs: list[Tensor] = []
        self.call_count = 0

    @property
    def is_captured(self) -> bool:
        return self.graph is not None

    def __call__(self, batch: Any) -> None:
        self.call_count += 1
        if self.call_count <= WARMUP_STEP_COUNT:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.function(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.graph is None:
            static_batch = recursively_apply(Tensor.clone, batch)
            self.static_inputs = _list_tensors(static_batch)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.function(static_batch)
        for static_input, tensor in zip(self.static_inputs, _list_tensors(batch), strict=True):
            static_input.copy_(tensor)
        self.graph.replay()


def _list_tensors(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    recursively_apply(tensors.append, batch)
    return tensors
