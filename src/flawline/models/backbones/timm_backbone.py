"""Adapts a timm classifier to the `Backbone` interface."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.rexnet import RexNet
from torch import nn

from flawline.models.backbones.base import Backbone, locate_weights
from flawline.models.backbones.rexnet import split_partial_shortcuts
from flawline.utils.errors import FlawlineError

_STAGE_STRIDES = (4, 8, 16, 32)


class TimmBackbone(Backbone):
    """The layers of a timm model up to the last feature map that the neck reads."""

    def __init__(self, name: str, strides: Sequence[int] | None, in_channels: int, weights: Path | bool) -> None:
        """Build the model `name` with outputs at `strides`, for images with `in_channels`. `weights`: see
        `build_backbone`.
        """
        super().__init__()
        self.body = create_classifier(name, in_channels, weights)
        strides = strides or _STAGE_STRIDES
        feature_info = self.body.feature_info
        self.taps = [index for index, feature in enumerate(feature_info) if feature["reduction"] in strides]
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        if len(self.taps) != len(strides) or not has_batch_norm:
            raise FlawlineError(f"`backbone` {name} needs BatchNorm and features at strides {tuple(strides)}.")
        self.stage_ends = [
            f"body.{feature['module']}" for feature in feature_info if feature["reduction"] in _STAGE_STRIDES
        ]
        self.body.prune_intermediate_layers(self.taps, prune_norm=True)
        stages = getattr(self.body, "blocks", None)
        if stages is not None and len(stages[-1]) == 1 and type(stages[-1][0]).__name__ == "ConvBnAct":
            stages[-1] = nn.Identity()  # MobileNets end by widening for the classifier
        if isinstance(self.body, RexNet):
            split_partial_shortcuts(self.body)
        if sum(isinstance(layer, nn.Conv2d) and layer.in_channels == in_channels for layer in self.modules()) > 1:
            raise FlawlineError(f"`backbone` {name} reads the pixels with more than one layer. Choose another.")
        if weights:
            self.fold_input_normalization(self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"])
        with torch.no_grad():
            features = self.eval()(torch.zeros(1, in_channels, 64, 64))
        self.channels = {stride: feature.shape[1] for stride, feature in zip(strides, features, strict=True)}
        self.train()

    def forward(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return the feature maps of `pixels`, finest first."""
        return self.body.forward_intermediates(pixels, indices=self.taps, intermediates_only=True)


def create_classifier(name: str, in_channels: int, weights: Path | bool) -> Any:
    """Return timm's classifier `name` for `in_channels`, with `weights` as in `build_backbone`."""
    # Also keeps a checkpoint's description from naming a hub address or a directory to load from.
    if ":" in name or not timm.is_model(name):
        raise FlawlineError(f"`backbone` '{name}' is not a timm model. `timm.list_models()` gives the names.")
    try:
        repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}"
    except RuntimeError as error:
        raise FlawlineError(f"`backbone` '{name}': {error}") from error
    with locate_weights(name, weights, repository, "model.safetensors") as local_path:
        overlay = {"file": str(local_path)} if local_path else None
        # Built as a classifier: with `features_only`, timm would silently skip another model's keys.
        model = timm.create_model(name, bool(weights), pretrained_cfg_overlay=overlay, in_chans=in_channels)
    if not hasattr(model, "forward_intermediates"):
        raise FlawlineError(f"`backbone` {name} gives no intermediate features. Choose another.")
    return model
