"""The lightweight feature pyramid of `nano`."""

import torch
from torch import nn
from torch.nn import functional

from flawline.models.layers import ConvNormAct
from flawline.models.necks.base import Neck


class LiteFPN(Neck):
    """A top-down FPN that fuses by addition, and stops at the finest level that the head reads."""

    SUPPORTS_ANY_STRIDES = True

    def __init__(self, in_channels: dict[int, int], width: int, strides: tuple[int, ...]) -> None:
        """Build the neck for the backbone's `in_channels`, with `width` channels at each of `strides`."""
        super().__init__()
        self.channels = dict.fromkeys(sorted(strides), width)
        self.levels = [stride for stride in reversed(in_channels) if stride >= min(strides)]
        self.laterals = nn.ModuleList(
            ConvNormAct(in_channels[level], width, 1, act=nn.Identity) for level in self.levels
        )
        self.mixers = nn.ModuleList(ConvNormAct(width, width) for _ in self.levels[1:])

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the levels at `strides` for the backbone's `features`, finest first."""
        coarsest, *finer = (lateral(feature) for lateral, feature in zip(self.laterals, features[::-1], strict=False))
        fused = [coarsest]
        for mixer, feature in zip(self.mixers, finer, strict=True):
            fused.append(mixer(feature + functional.interpolate(fused[-1], scale_factor=2.0)))
        return [fused[self.levels.index(stride)] for stride in self.channels]
