"""Faster gradients for depthwise convolutions on a CPU that trains in bf16.

oneDNN has no fast kernel for the input gradient of a strided one in bf16, nor for the weight gradient of one more
than 3 wide. Those few layers took half of a training step. Both are rewritten here as calls that are fast.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_FAST_KERNEL_SIZE = 3


class _DepthwiseConv(torch.autograd.Function):
    """A depthwise convolution with "same" padding and a faster backward pass."""

    @staticmethod
    def forward(context: Any, features: torch.Tensor, weight: torch.Tensor, stride: int) -> torch.Tensor:
        """Convolve `features` (B, channels, H, W) with `weight` (channels, 1, size, size) at `stride`."""
        context.save_for_backward(features, weight)
        context.stride = stride
        return torch.conv2d(features, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        """Return the gradients of the features and the weight saved in `context`, from the output's `gradients`."""
        (features, weight) = context.saved_tensors
        stride = context.stride
        gradient = gradients[0]
        channels = len(weight)
        size = weight.shape[-1]
        dilated_gradient = gradient
        if stride > 1:
            # Zeros between the gradients turn the strided case into a convolution of stride 1.
            dilated_gradient = torch.zeros_like(features)
            dilated_gradient[:, :, ::stride, ::stride] = gradient
        feature_gradient = torch.conv2d(dilated_gradient, weight.flip(2, 3), None, 1, size // 2, 1, channels)

        # The kernel's gradient is assembled from 3×3 blocks, each a fast call on a shifted window.
        padded = functional.pad(features, (size // 2,) * 4)
        height, width = (side + _FAST_KERNEL_SIZE - 1 for side in features.shape[2:])
        kernel_block = weight[..., :_FAST_KERNEL_SIZE, :_FAST_KERNEL_SIZE].contiguous()
        weight_gradient = torch.empty_like(weight)
        starts = {*range(0, size - _FAST_KERNEL_SIZE, _FAST_KERNEL_SIZE), size - _FAST_KERNEL_SIZE}
        for top in starts:
            for left in starts:
                window = padded[..., top : top + height, left : left + width]
                weight_gradient[..., top : top + _FAST_KERNEL_SIZE, left : left + _FAST_KERNEL_SIZE] = (
                    torch.ops.aten.convolution_backward(
                        gradient,
                        window,
                        kernel_block,
                        None,
                        [stride],
                        [0],
                        [1],
                        False,
                        [0],
                        channels,
                        [False, True, False],
                    )[1]
                )
        return feature_gradient, weight_gradient, None


class FastDepthwiseBackward(TorchFunctionMode):
    """A context in which the slow cases of `nn.Conv2d` use `_DepthwiseConv`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Call `func` with `args` and `kwargs`, unless it is a slow depthwise convolution."""
        if func is torch.conv2d and len(args) == 7:
            features, weight, bias, stride, padding, dilation, groups = args
            size = weight.shape[-1]
            is_standard = bias is None and dilation == (1, 1) and padding == (size // 2,) * 2 and stride[0] == stride[1]
            is_depthwise = 1 < groups == features.shape[1] and weight.shape == (groups, 1, size, size) and size % 2
            is_slow = size > _FAST_KERNEL_SIZE or (size == _FAST_KERNEL_SIZE and stride[0] > 1)
            if is_standard and is_depthwise and is_slow:
                return _DepthwiseConv.apply(features, weight.to(features.dtype), stride[0])
        return func(*args, **(kwargs or {}))
