"""LSNet's blocks, in standard operators, so that they run on a CPU and export to ONNX.

Shapes:
    B: images in a batch
    H, W: height and width of a feature map
    K: dynamic kernels per pixel
"""

import math
from collections import OrderedDict

import torch
from timm.layers import SqueezeExcite
from torch import nn
from torch.nn import functional

from flawline.models.layers import ConvNormAct, PredictionConv, UnprunableBatchNorm

BIAS_TABLE_SIZE = 14  # size of the position bias table, as in LSNet's detectors
_CHANNELS_PER_KERNEL = 8
_HEAD_COUNT = 4
_KEY_SIZE = 16


class ConvBatchNorm(nn.Sequential):
    """The layers of a `ConvNormAct` without activation, under the keys of LSNet's published weights."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        initial_gamma: float = 1.0,
        conv: type[nn.Conv2d] = nn.Conv2d,
    ) -> None:
        """Initialise the BatchNorm gammas to `initial_gamma`. The other parameters are those of `ConvNormAct`."""
        convolution, norm = ConvNormAct(in_channels, out_channels, kernel, stride, groups, act=None, conv=conv)
        assert isinstance(norm, nn.BatchNorm2d)
        nn.init.constant_(norm.weight, initial_gamma)
        super().__init__(OrderedDict(c=convolution, bn=norm))


class Residual(nn.Module):
    """An identity shortcut around a branch."""

    def __init__(self, branch: nn.Module) -> None:
        """Wrap `branch`, whose output has the shape of its input."""
        super().__init__()
        self.m = branch

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return `x` plus the branch's output."""
        return x + self.m(x)


class LSNetBlock(nn.Sequential):
    """A token mixer and a feed-forward network."""

    def __init__(self, width: int, depth: int, use_attention: bool) -> None:
        """Build the block at index `depth` of a stage with `width` channels.

        Even blocks use `LocalMixer`. Odd ones use `LSConv`, or `Attention` if `use_attention`.
        """
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if depth % 2:
            layers["mixer"] = Residual(Attention(width)) if use_attention else LSConv(width)
        else:
            layers.update(mixer=LocalMixer(width), se=SqueezeExcite(width, 0.25))
        expansion = ConvBatchNorm(width, 2 * width)
        projection = ConvBatchNorm(2 * width, width, initial_gamma=0)
        layers["ffn"] = Residual(nn.Sequential(OrderedDict(pw1=expansion, act=nn.ReLU(inplace=True), pw2=projection)))
        super().__init__(layers)


class LocalMixer(nn.Module):
    """The sum of a 3×3 and a 1×1 depthwise convolution and the identity."""

    def __init__(self, width: int) -> None:
        """Build the mixer for `width` channels."""
        super().__init__()
        self.conv = ConvBatchNorm(width, width, 3, groups=width)
        self.conv1 = ConvBatchNorm(width, width, groups=width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        return self.conv(x) + self.conv1(x) + x


class LSConv(nn.Module):
    """Large-kernel perception (LKP) predicts 3×3 kernels per pixel; small-kernel aggregation (SKA) applies them."""

    def __init__(self, width: int) -> None:
        """Build the mixer for `width` channels."""
        super().__init__()
        half_width = width // 2
        kernels = width // _CHANNELS_PER_KERNEL
        self.lkp = nn.Sequential(
            OrderedDict(
                cv1=ConvBatchNorm(width, half_width),
                act1=nn.ReLU(inplace=True),
                cv2=ConvBatchNorm(half_width, half_width, 7, groups=half_width),
                cv3=ConvBatchNorm(half_width, half_width),
                act3=nn.ReLU(inplace=True),
                cv4=PredictionConv(half_width, 9 * kernels, 1),
                norm=nn.GroupNorm(kernels, 9 * kernels),
            )
        )
        self.bn = UnprunableBatchNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        return x + self.bn(apply_small_kernel_aggregation(x, self.lkp(x)))


def apply_small_kernel_aggregation(x: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    """Weight each 3×3 neighbourhood of `x` by its pixel's `kernels` (B, 9K, H, W). Channel c uses kernel c mod K."""
    height, width = x.shape[2:]
    taps = kernels.unflatten(1, (-1, 9))
    padded = functional.pad(x, (1, 1, 1, 1))
    products = (
        padded[:, :, row : row + height, column : column + width].unflatten(1, (-1, taps.shape[1]))
        * taps[:, None, :, 3 * row + column]
        for row in range(3)
        for column in range(3)
    )
    return sum(products, next(products)).flatten(1, 2)


class Attention(nn.Module):
    """Multi-head self-attention over all positions, with a learned relative position bias."""

    def __init__(self, width: int) -> None:
        """Build the mixer for `width` channels."""
        super().__init__()
        keys = _HEAD_COUNT * _KEY_SIZE
        self._qkv_channels = [keys, keys, width]
        self.qkv = ConvBatchNorm(width, sum(self._qkv_channels), conv=PredictionConv)
        self.dw = ConvBatchNorm(keys, keys, 3, groups=keys)
        self.proj = nn.Sequential(nn.ReLU(), ConvBatchNorm(width, width, initial_gamma=0))
        self.attention_biases = nn.Parameter(torch.zeros(_HEAD_COUNT, BIAS_TABLE_SIZE**2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        height, width = x.shape[2:]
        queries, keys, values = self.qkv(x).split(self._qkv_channels, 1)
        queries, keys, values = (
            tensor.reshape(len(x), _HEAD_COUNT, -1, height * width) for tensor in (self.dw(queries), keys, values)
        )
        weights = (queries.mT @ keys * _KEY_SIZE**-0.5 + self._compute_position_bias(height, width)).softmax(-1)
        return self.proj((values @ weights.mT).reshape(len(x), -1, height, width))

    def _compute_position_bias(self, height: int, width: int) -> torch.Tensor:
        """Return the bias (heads, positions, positions) of a `height` × `width` map, by row and column distance."""
        positions = torch.arange(height * width, device=self.attention_biases.device)
        rows, columns = (
            (coordinates[:, None] - coordinates).abs() for coordinates in (positions // width, positions % width)
        )
        return resize_bias_table(self.attention_biases, height, width)[:, rows * width + columns]


def resize_bias_table(table: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Interpolate the square position bias `table` (heads, side²) to (heads, `height` × `width`)."""
    side = math.isqrt(table.shape[1])
    square = table.view(1, -1, side, side)
    return functional.interpolate(square, (height, width), mode="bilinear", align_corners=True).flatten(2)[0]
