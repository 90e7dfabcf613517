"""Muon (Jordan et al. 2024): momentum with an orthogonalised update, so that all directions get a similar step.

PyTorch's Muon takes only matrices. It and timm's orthogonalise in bf16, which most CPUs emulate: on such a CPU a step
of timm's takes over 10 times as long for `nano`. Its state also has other keys than stored checkpoints do.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

_MOMENTUM = 0.95
_NEWTON_SCHULZ_ITERATIONS = 5
_QUINTIC_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # published, for the Newton-Schulz iteration
_ADAM_UPDATE_RMS = 0.2  # the typical size of Adam's update, so that one learning rate means the same to both
# On a GPU, matrices are grouped by their size in these units.
_GPU_BUCKET_ROWS = 128
_GPU_BUCKET_COLUMNS = 1024


class Muon(torch.optim.Optimizer):
    """Muon for channels-last convolution kernels, each treated as a matrix with one row per output channel."""

    def __init__(self, kernels: Iterable[torch.Tensor], weight_decay: float, precision: torch.dtype) -> None:
        """Optimise `kernels` with decoupled `weight_decay`, orthogonalising in `precision`."""
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay})
        self._precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every kernel that has a gradient. `closure` is not supported."""
        for group in self.param_groups:
            kernels_by_size = defaultdict(list)
            for kernel in group["params"]:
                if kernel.grad is None:
                    continue
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
                kernels_by_size[_get_stack_key(kernel)].append(kernel)
            for kernels in kernels_by_size.values():
                self._update_kernels(kernels, group["lr"], group["weight_decay"])

    def _update_kernels(self, kernels: list[Any], learning_rate: torch.Tensor, weight_decay: float) -> None:
        """Update `kernels` as one batch, with the scalar tensor `learning_rate` and `weight_decay`."""
        gradients = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = list(map(_view_as_matrix, torch._foreach_lerp(gradients, momenta, _MOMENTUM)))
        max_shape = map(max, zip(*(update.shape for update in updates), strict=True))
        stack = updates[0].new_zeros(len(updates), *max_shape, dtype=self._precision)  # the zeros change no result
        for padded, update in zip(stack, updates, strict=True):
            padded[: update.shape[0], : update.shape[1]] = update
        torch._foreach_mul_(kernels, 1 - learning_rate * weight_decay)
        for weights, step in zip(
            map(_view_as_matrix, kernels), learning_rate * orthogonalize_matrices(stack).float(), strict=True
        ):
            rows, columns = weights.shape
            weights.sub_(step[:rows, :columns], alpha=_ADAM_UPDATE_RMS * columns**0.5)


def _view_as_matrix(kernel: torch.Tensor) -> torch.Tensor:
    """Return a 2-D view of the channels-last `kernel`, with no more rows than columns."""
    matrix = kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
    return matrix.mT if len(matrix) > matrix.shape[1] else matrix


def _get_stack_key(kernel: torch.Tensor) -> tuple[int, ...]:
    """Return a key that is equal for the kernels that are batched with `kernel`.

    On a GPU, launching a small product takes longer than computing it, so similar sizes are padded and batched.
    """
    rows, columns = _view_as_matrix(kernel).shape
    if kernel.is_cuda:
        return math.ceil(rows / _GPU_BUCKET_ROWS), math.ceil(columns / _GPU_BUCKET_COLUMNS)
    return rows, columns


def orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Return `matrices` (count, rows, columns), rows <= columns, with every singular value moved close to 1."""
    a, b, c = _QUINTIC_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
