"""Feature pyramid networks (FPN) with five levels, from a backbone's four stages."""

import torch
from torch import nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from flawline.models.necks.base import Neck


class Fpn(Neck):
    """The standard FPN, whose fifth level subsamples the coarsest."""

    INPUT_STRIDES = None

    def __init__(self, in_channels: dict[int, int], width: int, strides: tuple[int, ...]) -> None:
        """Build the neck for the backbone's `in_channels`, with `width` channels. Its levels are fixed: `strides` is
        unused.
        """
        super().__init__()
        self.pyramid = FeaturePyramidNetwork(list(in_channels.values()), width, LastLevelMaxPool())
        self.channels = dict.fromkeys([*in_channels, 2 * max(in_channels)], width)

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return five levels for the backbone's four `features`, finest first."""
        return list(self.pyramid(dict(enumerate(features))).values())


class LSNetFpn(Neck):
    """An FPN whose fifth level upsamples the finest: LSNet starts at stride 8, and small defects need stride 4."""

    INPUT_STRIDES = None

    def __init__(self, in_channels: dict[int, int], width: int, strides: tuple[int, ...]) -> None:
        """Build the neck for the backbone's `in_channels`, with `width` channels. Its levels are fixed: `strides` is
        unused.
        """
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_channels.values())
        self.enlarge = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.channels = dict.fromkeys([min(in_channels) // 2, *in_channels], width)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in self.channels)

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return five levels for the backbone's four `features`, finest first."""
        *finer, coarsest = (lateral(x) for lateral, x in zip(self.laterals, features, strict=True))
        merged = [coarsest]
        for x in reversed(finer):
            merged.append(x + nn.functional.interpolate(merged[-1], x.shape[2:]))
        merged.append(self.enlarge(merged[-1]))
        return [output(x) for output, x in zip(self.outputs, reversed(merged), strict=True)]
