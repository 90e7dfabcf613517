"""Building blocks that backbones, necks and heads share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torchvision.ops.misc import ConvNormActivation

Convolution = nn.Conv2d | nn.ConvTranspose2d
Activation = Callable[[], nn.Module]
RELU: Activation = partial(nn.ReLU, inplace=True)
LEAKY_RELU: Activation = partial(nn.LeakyReLU, 0.1, inplace=True)


class ConvNormAct(ConvNormActivation):
    """A convolution, BatchNorm and an activation, which export fuses into one kernel."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        stride: int = 1,
        groups: int = 1,
        act: Activation | None = RELU,
        norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
        conv: type[nn.Conv2d] = nn.Conv2d,
    ) -> None:
        """Map `in_channels` to `out_channels` with an odd `kernel` size, `stride`, `groups` and "same" padding.

        `conv`, `norm` and `act` construct the three layers. If `act` is None, there is no activation.
        """
        super().__init__(
            in_channels,
            out_channels,
            kernel,
            stride,
            groups=groups,
            norm_layer=norm,
            activation_layer=act,
            inplace=None,
            bias=False,
            conv_layer=conv,
        )


YoloConv = partial(ConvNormAct, act=LEAKY_RELU, norm=partial(nn.BatchNorm2d, eps=1e-3, momentum=0.03))


class PredictionConv(nn.Conv2d):
    """A convolution whose output channels each have a fixed meaning, so that only its inputs can be pruned."""

    learning_rate_multiplier = 1.0  # this layer's learning rate, relative to the other layers

    def init_weights(self, bias: torch.Tensor | float, std: float = 0.01) -> "PredictionConv":
        """Draw the weights from a normal distribution with `std`, set the bias to `bias`, and return self."""
        assert self.bias is not None
        nn.init.normal_(self.weight, std=std)
        self.bias.data[:] = bias
        return self


class UnprunableBatchNorm(nn.BatchNorm2d):
    """A BatchNorm on channels whose index matters, which pruning therefore keeps."""


class Elan(nn.Module):
    """YOLOv7's aggregation block: two 1×1 branches and two 3×3 convolutions on one of them, all concatenated."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        """Map `in_channels` to `out_channels`."""
        super().__init__()
        width = out_channels // 2
        self.short = YoloConv(in_channels, width, 1)
        self.long = YoloConv(in_channels, width, 1)
        self.deeper = YoloConv(width, width)
        self.deepest = YoloConv(width, width)
        self.join = YoloConv(4 * width, out_channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        long = self.long(x)
        deeper = self.deeper(long)
        return self.join(torch.cat([self.short(x), long, deeper, self.deepest(deeper)], 1))
