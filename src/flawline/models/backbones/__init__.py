"""Backbones: any timm model with BatchNorm, ELAN and LSNet."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from flawline.models.backbones.base import Backbone
from flawline.models.backbones.elan import ElanBackbone
from flawline.models.backbones.lsnet import VARIANTS, LSNet
from flawline.models.backbones.standardized_resnet import StandardizedResNet
from flawline.models.backbones.timm_backbone import TimmBackbone

_BUILT_IN_BACKBONES: dict[str, Callable[[Sequence[int] | None, int, Path | bool], Backbone]] = {
    "elan-tiny": ElanBackbone,
    "standardized-resnet18": StandardizedResNet,
    **{name: partial(LSNet, name) for name in VARIANTS},
}


def build_backbone(name: str, strides: Sequence[int] | None, in_channels: int, weights: Path | bool) -> Backbone:
    """Build the backbone `name` with outputs at `strides`, for images with `in_channels`.

    `strides` None means all four stages. `weights` is a file, True for the model hub's, or False for random weights.
    """
    return _BUILT_IN_BACKBONES.get(name, partial(TimmBackbone, name))(strides, in_channels, weights)


def has_pretrained_weights(name: str) -> bool:
    """Return whether the backbone `name` has published ImageNet weights."""
    return name != "elan-tiny"
