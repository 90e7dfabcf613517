"""YOLOv7-tiny's path aggregation network, and YOLO-RDP's slim form of it."""

import torch
from torch import nn
from torch.nn import functional

from flawline.models.layers import LEAKY_RELU, Elan, YoloConv
from flawline.models.necks.base import Neck


class SpatialPyramidPooling(nn.Module):
    """YOLOv7-tiny's SPP block: max pools of three sizes beside a shortcut branch."""

    def __init__(self, in_channels: int, width: int) -> None:
        """Map `in_channels` to `width` channels."""
        super().__init__()
        self.short = YoloConv(in_channels, width, 1)
        self.long = YoloConv(in_channels, width, 1)
        self.reduce = YoloConv(4 * width, width, 1)
        self.join = YoloConv(2 * width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        pooled = [self.long(x)]
        for _ in range(3):  # chained, these are the pools of size 5, 9 and 13
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        return self.join(torch.cat([self.reduce(torch.cat(pooled, 1)), self.short(x)], 1))


class GSConv(nn.Module):
    """A dense and a depthwise convolution, each giving half of the outputs.

    The paper's channel shuffle is omitted, because the dense layer that follows absorbs any permutation.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel: int = 1, linear: bool = False) -> None:
        """Map `in_channels` to `out_channels` with a dense `kernel` size. If `linear`, there is no activation."""
        super().__init__()
        half_channels = out_channels // 2
        act = nn.Identity if linear else LEAKY_RELU
        self.dense = YoloConv(in_channels, half_channels, kernel, act=act)
        self.depthwise = YoloConv(half_channels, half_channels, 5, groups=half_channels, act=act)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        dense = self.dense(x)
        return torch.cat([dense, self.depthwise(dense)], 1)


class VoVGSCSP(nn.Module):
    """A cross-stage partial block with a bottleneck of two GSConv layers."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        """Map `in_channels` to `out_channels`."""
        super().__init__()
        half_channels = out_channels // 2
        self.short = YoloConv(in_channels, half_channels, 1)
        self.long = YoloConv(in_channels, half_channels, 1)
        self.bottleneck = nn.Sequential(
            GSConv(half_channels, half_channels), GSConv(half_channels, half_channels, 3, linear=True)
        )
        self.shortcut = YoloConv(half_channels, half_channels, 1, act=nn.Identity)
        self.join = YoloConv(2 * half_channels, out_channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the block to the feature map `x`, keeping its height and width."""
        long = self.long(x)
        return self.join(torch.cat([self.short(x), self.bottleneck(long) + self.shortcut(long)], 1))


class ElanPan(Neck):
    """A top-down and a bottom-up pass over strides 8, 16 and 32, with ELAN blocks."""

    def __init__(self, in_channels: dict[int, int], width: int, strides: tuple[int, ...]) -> None:
        """Build the neck for the backbone's `in_channels`, with `width` channels at stride 16. `strides` is unused."""
        super().__init__()
        widths = {8: width // 2, 16: width, 32: 2 * width}
        top_down_widths = [widths[16], widths[8]]
        bottom_up_widths = [widths[16], widths[32]]
        self.pool = SpatialPyramidPooling(in_channels[32], widths[32])
        self.laterals = nn.ModuleList(self._build_reducer(in_channels[stride], widths[stride]) for stride in (16, 8))
        self.reducers = nn.ModuleList(
            self._build_reducer(2 * level_width, level_width) for level_width in top_down_widths
        )
        self.top_down = nn.ModuleList(
            self._build_block(2 * level_width, level_width) for level_width in top_down_widths
        )
        self.shrinkers = nn.ModuleList(
            YoloConv(level_width // 2, level_width, stride=2) for level_width in bottom_up_widths
        )
        self.bottom_up = nn.ModuleList(
            self._build_block(2 * level_width, level_width) for level_width in bottom_up_widths
        )
        outputs = {stride: self._get_output_shape(level_width, width) for stride, level_width in widths.items()}
        self.outputs = nn.ModuleList(YoloConv(widths[stride], *shape) for stride, shape in outputs.items())
        self.channels = {stride: channels for stride, (channels, _) in outputs.items()}

    def _build_reducer(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a 1×1 layer from `in_channels` to `out_channels`."""
        return YoloConv(in_channels, out_channels, 1)

    def _build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a fusion block from `in_channels` to `out_channels`."""
        return Elan(in_channels, out_channels)

    def _get_output_shape(self, level_width: int, width: int) -> tuple[int, int]:
        """Return the channels and kernel size of the last convolution of a level, from `level_width` and `width`."""
        return 2 * level_width, 3

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return three levels for the backbone's three `features`, finest first."""
        top_down_features = [self.pool(features[-1])]
        levels = zip(features[-2::-1], self.laterals, self.reducers, self.top_down, strict=True)
        for x, lateral, reduce, block in levels:
            merged = torch.cat([lateral(x), functional.interpolate(reduce(top_down_features[-1]), scale_factor=2.0)], 1)
            top_down_features.append(block(merged))
        bottom_up_features = [top_down_features.pop()]
        for x, downsample, block in zip(top_down_features[::-1], self.shrinkers, self.bottom_up, strict=True):
            bottom_up_features.append(block(torch.cat([downsample(bottom_up_features[-1]), x], 1)))
        return [output(x) for output, x in zip(self.outputs, bottom_up_features, strict=True)]


class SlimPan(ElanPan):
    """`ElanPan` with GSConv and VoVGSCSP blocks, and the same width on every output."""

    def _build_reducer(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a GSConv from `in_channels` to `out_channels`."""
        return GSConv(in_channels, out_channels)

    def _build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a VoVGSCSP block from `in_channels` to `out_channels`."""
        return VoVGSCSP(in_channels, out_channels)

    def _get_output_shape(self, level_width: int, width: int) -> tuple[int, int]:
        """Return `width` channels and kernel size 1, whatever `level_width` is."""
        return width, 1
