"""Runs a training step as a CUDA graph: a small model's thousand kernels take longer to launch than to run."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

Step = Callable[..., torch.Tensor]
_MIN_TARGET_ROWS = 16


class _CapturedGraph(NamedTuple):
    """A graph, with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    loss: torch.Tensor


class CudaGraphStep:
    """Captures a step on its second call with the same shapes. The first initialises cuDNN and the optimisers.

    A step must not synchronise with the GPU, and every value that changes between steps must be a tensor.
    """

    def __init__(self) -> None:
        """Start with no graphs, and one memory pool for all of them."""
        self._graphs: dict[Hashable, _CapturedGraph | None] = {}
        self._row_count = _MIN_TARGET_ROWS
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(
        self, step: Step, pixels: torch.Tensor, targets: torch.Tensor, *extra_inputs: torch.Tensor
    ) -> torch.Tensor:
        """Run `step(pixels, targets, *extra_inputs)`, as a graph once it is captured, and return its loss."""
        # The padded target count only grows, in powers of two, so that few shapes need a graph.
        self._row_count = max(self._row_count, 1 << (targets.shape[1] - 1).bit_length())
        inputs = [pixels, pad_targets(targets, self._row_count), *extra_inputs]
        key = tuple(tensor.shape for tensor in inputs)
        if key not in self._graphs:
            self._graphs[key] = None
            return step(*inputs)
        captured = self._graphs[key] or self._capture_graph(step, [tensor.clone() for tensor in inputs])
        self._graphs[key] = captured
        for buffer, tensor in zip(captured.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        captured.graph.replay()
        return captured.loss.clone()

    def _capture_graph(self, step: Step, inputs: list[torch.Tensor]) -> _CapturedGraph:
        """Capture `step` on the static tensors `inputs`."""
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because the data loader's thread keeps pinning memory during the capture.
        with torch.cuda.graph(graph, self._memory_pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
            return _CapturedGraph(graph, inputs, step(*inputs))


def pad_targets(targets: torch.Tensor, row_count: int) -> torch.Tensor:
    """Pad `targets` (B, M, 5) to `row_count` rows per image, with boxes of class -1, which every loss ignores."""
    padding = targets.new_zeros(len(targets), row_count - targets.shape[1], 5)
    padding[..., 4].fill_(-1)
    return torch.cat([targets, padding], 1)
