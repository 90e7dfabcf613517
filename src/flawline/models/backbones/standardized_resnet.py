"""The anomaly model's backbone: ResNet-18 to its third stage, on inputs whose brightness and contrast are removed."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from flawline.models.backbones.base import Backbone
from flawline.models.backbones.timm_backbone import create_classifier

STRIDE = 16
_TIMM_NAME = "resnet18.a1_in1k"
_DARK_OFFSET = 4  # grey levels; it bounds the square root's slope, which would amplify noise in black areas
_MIN_DEVIATION = 0.05  # keeps a blank input finite
# The mean and the standard deviation, in grey levels, at which the pretrained stem receives a standardised input.
_TARGET_MEAN = 115
_TARGET_DEVIATION = 50


class StandardizedResNet(Backbone):
    """Returns one feature map at `STRIDE`: the outputs of both blocks of the third stage, concatenated."""

    def __init__(self, strides: Sequence[int] | None, in_channels: int, weights: Path | bool) -> None:
        """Build it for images with `in_channels`, whatever the `strides`. `weights`: see `build_backbone`."""
        super().__init__()
        resnet = create_classifier(_TIMM_NAME, 3, weights)
        _fold_input_scaling(resnet.conv1, resnet.bn1, resnet.pretrained_cfg, in_channels)
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)
        self.blocks = resnet.layer3
        self.channels = {STRIDE: sum(block.conv2.out_channels for block in self.blocks)}
        self.stage_ends = ["blocks"]

    def forward(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature map of `pixels`. A change of gain leaves it nearly unchanged, short of saturation."""
        roots = (pixels + _DARK_OFFSET).sqrt()
        centred = roots - roots.mean((1, 2, 3), keepdim=True)
        # A second pass removes the first mean's rounding error, which would be the whole signal of a blank tile.
        centred = centred - centred.mean((1, 2, 3), keepdim=True)
        deviation = (centred * centred).mean((1, 2, 3), keepdim=True).sqrt()
        first = self.blocks[0](self.stem(centred / (deviation + _MIN_DEVIATION)))
        return [torch.cat([first, self.blocks[1](first)], 1)]


@torch.no_grad()
def _fold_input_scaling(stem: nn.Conv2d, norm: nn.BatchNorm2d, config: dict[str, Sequence[float]], count: int) -> None:
    """Make `stem` and `norm` take `count` standardised grey or BGR channels, not RGB normalised by `config`."""
    assert norm.running_mean is not None
    means = 255 * torch.tensor(config["mean"])
    deviations = 255 * torch.tensor(config["std"])
    norm.running_mean.sub_(stem.weight.sum((2, 3)) @ ((_TARGET_MEAN - means) / deviations))
    weight = stem.weight * (_TARGET_DEVIATION / deviations).view(1, 3, 1, 1)
    stem.weight = nn.Parameter(weight.sum(1, keepdim=True) if count == 1 else weight.flip(1))
    stem.in_channels = count
