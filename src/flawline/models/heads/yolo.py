"""YOLOv7's anchor-based head, and YOLO-RDP's DdyHead, which has the same outputs.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image
    N: anchors, summed over all pyramid levels
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from flawline.imaging.anchors import YOLO_ANCHORS, YOLO_STRIDES, compute_yolo_anchor_shapes
from flawline.models.config import Architecture, ModelConfig
from flawline.models.heads.base import Head, flatten_levels, get_common_width, make_anchor_grid, to_corner_boxes
from flawline.models.heads.dyhead import DyHeadBlock
from flawline.models.layers import PredictionConv, YoloConv
from flawline.models.losses.yolo import compute_yolo_loss
from flawline.utils.errors import FlawlineError

_DYHEAD_BLOCK_COUNT = 2


class YoloHead(Head):
    """One 1×1 convolution per level for the classes, and one for the boxes and objectness."""

    USES_ANCHORS = True
    USES_ANCHOR_SHAPES = True

    anchors: torch.Tensor  # (N, 5): centre x, centre y, stride, width, height

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config` for levels with `channels`, keyed by stride."""
        super().__init__(channels, config)
        architecture = config.architecture
        height, width, _ = config.input.shape
        if tuple(channels) != YOLO_STRIDES:
            raise FlawlineError(
                f"The head {architecture.head} needs strides 8, 16 and 32, and the neck {architecture.neck} gives "
                f"{', '.join(map(str, channels))}. Choose another `neck` or other `strides`."
            )
        level_shapes = _get_anchor_shapes(architecture)
        self._anchors_per_cell = len(level_shapes[0])
        self.class_predictors = nn.ModuleList()
        self.box_predictors = nn.ModuleList()
        for stride, in_channels in channels.items():
            # YOLOv7's priors: 8 objects in a 640 px image, and a score of 0.6 divided among the classes.
            object_bias = math.log(8 / (640 / stride) ** 2)
            class_bias = math.log(0.6 / (self.class_count - 0.99))
            box_bias = torch.tensor([0, 0, 0, 0, object_bias]).repeat_interleave(self._anchors_per_cell)
            self.class_predictors.append(
                PredictionConv(in_channels, self.class_count * self._anchors_per_cell, 1).init_weights(class_bias)
            )
            self.box_predictors.append(PredictionConv(in_channels, len(box_bias), 1).init_weights(box_bias))
        levels = zip(channels, level_shapes, strict=True)
        grids = [make_anchor_grid(height, width, stride, shapes) for stride, shapes in levels]
        self.level_sizes = [len(grid) for grid in grids]
        self.input_area = height * width
        self.register_buffer("anchors", torch.cat(grids), persistent=False)

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return class logits (B, N, C) and logits (B, N, 5) of centre, size and objectness, for `features`."""
        return self._predict_logits(features, features)

    def _predict_logits(
        self, class_features: list[torch.Tensor], box_features: list[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Apply the predictors to `class_features` and `box_features`, and return what `forward` does."""
        class_logits = flatten_levels(_apply_per_level(self.class_predictors, class_features), self.class_count)
        box_logits = flatten_levels(_apply_per_level(self.box_predictors, box_features), 5)
        return class_logits, box_logits

    def decode_boxes(self, box_logits: torch.Tensor) -> torch.Tensor:
        """Return the boxes (B, N, 4) that `box_logits` (B, N, 5) encode relative to the anchors."""
        centres, strides, sizes = self.anchors.split([2, 1, 2], -1)
        shift, scale = (2 * box_logits[..., :4].sigmoid()).split(2, -1)
        return to_corner_boxes(centres + (shift - 1) * strides, scale * scale * sizes)

    def decode_scores(self, class_logits: torch.Tensor, box_logits: torch.Tensor) -> torch.Tensor:
        """Return the scores (B, N, C): the probabilities of `class_logits` times the objectness in `box_logits`."""
        return class_logits.sigmoid() * box_logits[..., 4:].sigmoid()

    def decode_outputs(self, *outputs: torch.Tensor) -> torch.Tensor:
        """Convert the `outputs` of `forward` to candidates (B, N, 4 + C)."""
        class_logits, box_logits = (output.float() for output in outputs)
        return torch.cat([self.decode_boxes(box_logits), self.decode_scores(class_logits, box_logits)], -1)

    def compute_loss(self, features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        """Return YOLOv7's loss on `features`, for `targets` (B, M, 5)."""
        return compute_yolo_loss(self, features, targets)

    def get_class_layers(self) -> dict[nn.Module, int]:
        """Return the class predictors, which have one output per class and anchor shape."""
        return dict.fromkeys(self.class_predictors, self._anchors_per_cell)


class DdyHead(YoloHead):
    """DyHead's attention across the levels, then separate towers for classes and for boxes."""

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config` for levels with `channels`, keyed by stride."""
        super().__init__(channels, config)
        width = get_common_width(channels, config)
        if width % DyHeadBlock.NORM_GROUP_COUNT:
            raise FlawlineError(
                f"`width` {width} is not a multiple of {DyHeadBlock.NORM_GROUP_COUNT}, which the head "
                f"{config.architecture.head} needs. Choose a multiple."
            )
        make_conv = partial(YoloConv, width, width, act=nn.SiLU)
        self.attention = nn.Sequential(*(DyHeadBlock(width) for _ in range(_DYHEAD_BLOCK_COUNT)))
        self.stems = nn.ModuleList(make_conv(1) for _ in channels)
        self.class_towers = nn.ModuleList(make_conv() for _ in channels)
        self.box_towers = nn.ModuleList(make_conv() for _ in channels)

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return class logits (B, N, C) and logits (B, N, 5) of centre, size and objectness, for `features`."""
        shared_features = _apply_per_level(self.stems, self.attention(features))
        class_features = _apply_per_level(self.class_towers, shared_features)
        box_features = _apply_per_level(self.box_towers, shared_features)
        return self._predict_logits(class_features, box_features)


def _get_anchor_shapes(architecture: Architecture) -> Sequence[Sequence[Sequence[float]]]:
    """Return each level's anchor widths and heights, in pixels, for `architecture`."""
    if architecture.anchor_ratios:
        return compute_yolo_anchor_shapes(architecture.anchor_ratios)
    return architecture.anchor_shapes or YOLO_ANCHORS


def _apply_per_level(layers: nn.ModuleList, features: list[torch.Tensor]) -> list[torch.Tensor]:
    """Apply each of `layers` to the corresponding level of `features`."""
    return [layer(x) for layer, x in zip(layers, features, strict=True)]
