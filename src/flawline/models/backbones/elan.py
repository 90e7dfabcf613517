"""YOLOv7-tiny's backbone. It has no pretrained weights."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from flawline.models.backbones.base import Backbone
from flawline.models.layers import Elan, YoloConv
from flawline.utils.errors import FlawlineError

_WIDTHS = {4: 64, 8: 128, 16: 256, 32: 512}


class ElanBackbone(Backbone):
    """A stem and four stages with one ELAN block each."""

    def __init__(self, strides: Sequence[int] | None, in_channels: int, weights: Path | bool) -> None:
        """Build it with outputs at `strides`, for images with `in_channels`. `weights` must be False."""
        super().__init__()
        if weights:
            raise FlawlineError("`backbone` elan-tiny has no pretrained weights. Drop `weights`, or use `start_from`.")
        self.channels = {stride: _WIDTHS[stride] for stride in strides or _WIDTHS}
        self.body = nn.ModuleList(
            [nn.Sequential(YoloConv(in_channels, 32, stride=2), YoloConv(32, 64, stride=2), Elan(64, 64))]
        )
        self.body.extend(nn.Sequential(nn.MaxPool2d(2), Elan(width // 2, width)) for width in (128, 256, 512))
        self.stage_ends = [f"body.{index}" for index in range(len(self.body))]

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps of the pixels `x`, finest first."""
        features = {}
        for stride, stage in zip(_WIDTHS, self.body, strict=True):
            x = stage(x)
            features[stride] = x
        return [features[stride] for stride in self.channels]
