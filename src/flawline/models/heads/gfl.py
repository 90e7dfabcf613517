"""The anchor-free head of `nano`, after Generalized Focal Loss (Li et al. 2020).

For each side of a box, a cell predicts a distribution over the distance from the cell's centre to that side.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image
    N: cells, summed over all pyramid levels
"""

import math

import torch
from torch import nn

from flawline.models.config import ModelConfig
from flawline.models.heads.base import Head, make_grid_points
from flawline.models.layers import ConvNormAct, PredictionConv
from flawline.models.losses.gfl import compute_gfl_loss

BIN_COUNT = 16
_MAX_PRIOR_SCORE = 0.01
_SCORE_PER_BOX = 2.0  # target score, summed over a box's positive cells


class GFLHead(Head):
    """Separate classification and regression towers on each pyramid level."""

    SUPPORTS_ANY_SIZE = True
    SUPPORTS_ANY_STRIDES = True
    SUPPORTS_CUDA_GRAPHS = True
    SUPPORTS_DISTILLATION = True
    SUPPORTS_EARLY_FREEZING = True
    PROTECTS_CLASS_CHANNELS = True

    anchor_points: torch.Tensor  # (N, 4): each cell's centre as x, y, x, y
    strides: torch.Tensor  # (N, 1)
    signed_strides: torch.Tensor  # (N, 4): the stride, negative for the left and top sides
    bins: torch.Tensor  # (BIN_COUNT,): distances, in strides

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config` for levels with `channels`, keyed by stride."""
        super().__init__(channels, config)
        width = config.architecture.width
        input_size = config.input.shape[:2]
        self.class_towers = nn.ModuleList(ConvNormAct(in_channels, width) for in_channels in channels.values())
        self.box_towers = nn.ModuleList(
            nn.Sequential(ConvNormAct(in_channels, width), ConvNormAct(width, width))
            for in_channels in channels.values()
        )
        class_bias = math.log(_MAX_PRIOR_SCORE / (1 - _MAX_PRIOR_SCORE))
        self.class_predictors = nn.ModuleList(
            PredictionConv(width, self.class_count, 1).init_weights(class_bias) for _ in channels
        )
        self.box_predictors = nn.ModuleList(
            PredictionConv(width, 4 * BIN_COUNT, 1).init_weights(_make_box_bias()) for _ in channels
        )
        self._level_strides = tuple(channels)
        self.register_buffer("bins", _make_bins(max(input_size) / max(channels)), persistent=False)
        self.build_grid(*input_size)

    def build_grid(self, height: int, width: int) -> None:
        """Compute the cell centres and strides for inputs of `height` × `width` pixels."""
        points = torch.cat([make_grid_points(height, width, stride) for stride in self._level_strides])
        points = points.to(self.bins.device)
        self.register_buffer("anchor_points", points[:, :2].repeat(1, 2), persistent=False)
        self.register_buffer("strides", points[:, 2:].clone(), persistent=False)
        self.register_buffer("signed_strides", points[:, 2:] * points.new_tensor([-1, -1, 1, 1]), persistent=False)

    def init_class_prior(self, boxes_per_image: float, height: int, width: int) -> None:
        """Set each level's class bias to its mean target score, for `boxes_per_image` in `height` × `width` pixels.

        With a higher prior, a fine level's many background cells drive all its weights negative, and it never recovers.
        """
        for predictor, stride in zip(self.class_predictors, self._level_strides, strict=True):
            logit_count = height * width / stride**2 * self.class_count * len(self._level_strides)
            prior = min(_SCORE_PER_BOX * boxes_per_image / logit_count, _MAX_PRIOR_SCORE)
            assert isinstance(predictor, PredictionConv)
            predictor.init_weights(math.log(prior / (1 - prior)))

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return class logits (B, N, C) and side logits (B, N, 4, BIN_COUNT) for the neck's `features`."""
        side_logits = _predict_levels(self.box_towers, self.box_predictors, features)
        class_logits = _predict_levels(self.class_towers, self.class_predictors, features)
        return class_logits, side_logits.unflatten(2, (4, BIN_COUNT))

    def decode_boxes(self, side_logits: torch.Tensor) -> torch.Tensor:
        """Return the boxes (B, N, 4) at the expected distances of `side_logits` (B, N, 4, BIN_COUNT)."""
        return self.anchor_points + (side_logits.softmax(-1) * self.bins).sum(-1) * self.signed_strides

    def decode_outputs(self, *outputs: torch.Tensor) -> torch.Tensor:
        """Convert the `outputs` of `forward` to candidates (B, N, 4 + C)."""
        class_logits, side_logits = outputs
        return torch.cat([self.decode_boxes(side_logits.float()), class_logits.float().sigmoid()], -1)

    def compute_loss(self, features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        """Return the classification, GIoU and distribution focal loss on `features`, for `targets` (B, M, 5)."""
        return compute_gfl_loss(self, features, targets)

    def compute_distillation_loss(
        self, features: list[torch.Tensor], targets: torch.Tensor, soft_targets: torch.Tensor, teacher_weight: float
    ) -> torch.Tensor:
        """Return `compute_loss` of `features` and `targets`, with `soft_targets` (B, M, 6) contributing the fraction
        `teacher_weight`.
        """
        return compute_gfl_loss(self, features, targets, soft_targets, teacher_weight)

    def get_class_layers(self) -> dict[nn.Module, int]:
        """Return the class predictors, which have one output per class."""
        return dict.fromkeys(self.class_predictors, 1)


def _predict_levels(towers: nn.ModuleList, predictors: nn.ModuleList, features: list[torch.Tensor]) -> torch.Tensor:
    """Apply each level's entry of `towers` and `predictors` to its `features`, and return (B, N, outputs)."""
    levels = zip(towers, predictors, features, strict=True)
    return torch.cat([predictor(tower(x)).permute(0, 2, 3, 1).flatten(1, 2) for tower, predictor, x in levels], 1)


def _make_bins(max_distance: float) -> torch.Tensor:
    """Return the BIN_COUNT distances in strides, with the last ones stretched to reach `max_distance`.

    They start at -1, so that a cell can predict a scratch that lies between two cell centres.
    """
    steps = torch.arange(-1.0, BIN_COUNT - 1)
    return steps + max(max_distance - (BIN_COUNT - 2), 0) * (steps.clamp(min=0) / (BIN_COUNT - 2)) ** 4


def _make_box_bias() -> torch.Tensor:
    """Return side logits for boxes a few cells wide, which overlap small defects from the first step."""
    return (-0.5 * (torch.arange(BIN_COUNT) - 2.0).abs()).repeat(4)
