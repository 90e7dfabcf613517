"""A detection model: backbone, neck and head.

Shapes:
    B: images in a batch
    C: classes
    H, W: height and width of the input, in pixels
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from flawline.imaging.preprocess import InputSpec
from flawline.models.backbones import build_backbone
from flawline.models.config import ModelConfig
from flawline.models.heads import HEADS
from flawline.models.layers import PredictionConv
from flawline.models.necks import NECKS
from flawline.utils.errors import check_choice


class DetectionModel(nn.Module):
    """Maps raw pixels to the head's outputs, with the same graph for training, pruning and export."""

    def __init__(self, config: ModelConfig, weights: Path | bool = False) -> None:
        """Build the model of `config`. Backbone `weights` are a file, True for the hub's, or False for random."""
        super().__init__()
        self.config = config
        architecture = config.architecture
        check_choice("`neck`", architecture.neck, NECKS)
        check_choice("`head`", architecture.head, HEADS)
        self.backbone = build_backbone(
            architecture.backbone, NECKS[architecture.neck].INPUT_STRIDES, config.input.channels, weights
        )
        for block in architecture.dropped:
            self.backbone.drop_block(block)
        self.neck = NECKS[architecture.neck](self.backbone.channels, architecture.width, architecture.strides)
        self.head = HEADS[architecture.head](self.neck.channels, config)

    def extract_features(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Return the neck's feature maps for `pixels` (B, H, W, channels), with values from 0 to 255."""
        return self.neck(self.backbone(pixels.float().permute(0, 3, 1, 2)))

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the head's raw outputs for `pixels` (B, H, W, channels)."""
        return self.head(self.extract_features(pixels))

    def predict_candidates(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return candidates (B, rows, 4 + C) for `pixels` (B, H, W, channels), as an exported model does."""
        return self.head.decode_outputs(*self(pixels))

    def copy_for_input(self, spec: InputSpec) -> "DetectionModel":
        """Return a copy for the input layout `spec`. Another size needs a head that `SUPPORTS_ANY_SIZE`."""
        network = copy.deepcopy(self)
        network.config = self.config.model_copy(update={"input": spec})
        if spec.shape != self.config.input.shape:
            network.head.build_grid(spec.height, spec.width)
        return network

    def drop_blocks(self, names: Sequence[str]) -> None:
        """Remove the backbone's residual blocks called `names`, and record that in `config`."""
        for name in names:
            self.backbone.drop_block(name)
        architecture = self.config.architecture
        architecture = architecture.model_copy(update={"dropped": (*architecture.dropped, *names)})
        self.config = self.config.model_copy(update={"architecture": architecture})

    def get_prediction_layers(self) -> list[PredictionConv]:
        """Return the convolutions whose output channels cannot be pruned."""
        return [layer for layer in self.modules() if isinstance(layer, PredictionConv)]

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device
