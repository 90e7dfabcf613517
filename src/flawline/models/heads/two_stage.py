"""Faster R-CNN's head: a region proposal network (RPN), and a classifier of regions.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image
    N: anchors, summed over all pyramid levels
    P: proposals per image, including padding
"""

import torch
from torch import nn
from torch.nn import functional

from flawline.imaging.anchors import DEFAULT_ASPECT_RATIOS, compute_anchor_shapes
from flawline.models.config import ModelConfig
from flawline.models.heads.base import Head, flatten_levels, get_common_width, make_anchor_grid, to_corner_boxes
from flawline.models.heads.roi_ops import ROI_OUTPUT_SIZE, apply_deltas, apply_roi_align, compute_nms_mask
from flawline.models.layers import PredictionConv
from flawline.models.losses.two_stage import compute_two_stage_loss

_ANCHOR_SIZE_IN_STRIDES = 8
_MAX_POOLED_STRIDE = 32
_PROPOSAL_NMS_IOU = 0.7
_CLASSES_PER_REGION = 3  # after a softmax, a fourth class cannot score over 0.25
_PADDING_LOGIT = -1e4  # ranks below every real logit
_MAX_TOP_K = 3840  # TensorRT's limit for TopK


class TwoStageHead(Head):
    """Proposes a fixed number of regions, then classifies and refines each of them."""

    HAS_FIXED_ROWS = False
    USES_ANCHORS = True
    USES_PROPOSALS = True
    DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)  # scale of the second stage's x, y, width and height deltas

    anchors: torch.Tensor  # (N, 4) boxes
    max_coordinates: torch.Tensor  # (4,): the input's width, height, width, height

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config` for levels with `channels`, keyed by stride."""
        super().__init__(channels, config)
        architecture = config.architecture
        height, width, _ = config.input.shape
        in_channels = get_common_width(channels, config)
        hidden_channels = 4 * architecture.width
        ratios = architecture.anchor_ratios or DEFAULT_ASPECT_RATIOS
        self.proposal_count = architecture.proposals
        self._pooled_strides = [stride for stride in channels if stride <= _MAX_POOLED_STRIDE]

        self.proposer = nn.Sequential(nn.Conv2d(in_channels, in_channels, 3, padding=1), nn.ReLU(inplace=True))
        self.object_predictor = PredictionConv(in_channels, len(ratios), 1).init_weights(0)
        self.anchor_predictor = PredictionConv(in_channels, 4 * len(ratios), 1).init_weights(0)
        # Fully connected layers, written as convolutions along a row of regions.
        self.classifier = nn.Sequential(
            nn.Conv2d(in_channels, hidden_channels, ROI_OUTPUT_SIZE, stride=ROI_OUTPUT_SIZE),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden_channels, hidden_channels, 1),
            nn.ReLU(inplace=True),
        )
        self.class_predictor = PredictionConv(hidden_channels, self.class_count + 1, 1).init_weights(0)
        self.box_predictor = PredictionConv(hidden_channels, 4 * self.class_count, 1).init_weights(0, std=0.001)

        grids = [
            make_anchor_grid(height, width, stride, compute_anchor_shapes(_ANCHOR_SIZE_IN_STRIDES * stride, ratios))
            for stride in channels
        ]
        self._level_sizes = [len(grid) for grid in grids]
        anchors = torch.cat(grids)
        max_coordinates = torch.tensor([width, height] * 2, dtype=torch.float32)
        self.register_buffer("anchors", to_corner_boxes(anchors[:, :2], anchors[:, 3:]), persistent=False)
        self.register_buffer("max_coordinates", max_coordinates, persistent=False)

    def forward(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Return the outputs of `generate_proposals` and of `classify_regions`, for the neck's `features`."""
        regions, valid_mask = self.generate_proposals(*self.score_anchors(features))
        return regions, valid_mask, *self.classify_regions(features, regions)

    def score_anchors(self, features: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the RPN's objectness logits (B, N) and deltas (B, N, 4) for `features`."""
        shared_features = [self.proposer(x) for x in features]
        objectness = flatten_levels(map(self.object_predictor, shared_features), 1)[..., 0]
        return objectness.float(), flatten_levels(map(self.anchor_predictor, shared_features), 4).float()

    def generate_proposals(self, objectness: torch.Tensor, deltas: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the best regions (B, P, 4) after NMS, and a mask (B, P) that is 0 for padding.

        `objectness` (B, N) and `deltas` (B, N, 4) are the outputs of `score_anchors`.
        """
        boxes = apply_deltas(self.anchors, deltas.detach()).clamp(min=0).minimum(self.max_coordinates)
        pre_nms_count = min(self.proposal_count * (2 if self.training else 1), _MAX_TOP_K, self._level_sizes[0])
        top_logits = []
        top_boxes = []
        logits_by_level = objectness.detach().split(self._level_sizes, 1)
        boxes_by_level = boxes.split(self._level_sizes, 1)
        for level_logits, level_boxes in zip(logits_by_level, boxes_by_level, strict=True):
            logits, indices = level_logits.topk(min(pre_nms_count, level_logits.shape[1]))
            # Padded to one length, so that NMS runs on all levels as one batch.
            padding_count = pre_nms_count - logits.shape[1]
            top_logits.append(functional.pad(logits, (0, padding_count), value=_PADDING_LOGIT))
            top_boxes.append(functional.pad(_gather_boxes(level_boxes, indices), (0, 0, 0, padding_count)))
        ranked_boxes = torch.cat(top_boxes, 1)
        keep_mask = compute_nms_mask(ranked_boxes.reshape(-1, pre_nms_count, 4), _PROPOSAL_NMS_IOU)
        keep_mask = keep_mask.reshape(len(ranked_boxes), -1)
        masked_logits = torch.cat(top_logits, 1) + _PADDING_LOGIT * (1 - keep_mask.float())
        logits, indices = masked_logits.topk(min(self.proposal_count, masked_logits.shape[1]))
        return _gather_boxes(ranked_boxes, indices), (logits > _PADDING_LOGIT / 2).float()

    def classify_regions(
        self, features: list[torch.Tensor], regions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return logits (B, P, C + 1), background last, and deltas (B, P, C, 4), for `regions` of `features`."""
        strides = self._pooled_strides
        region_features = self.classifier(apply_roi_align(features[: len(strides)], strides, regions))
        logits = self.class_predictor(region_features).flatten(2).mT.float()
        deltas = self.box_predictor(region_features).flatten(2).mT.float()
        return logits, deltas.unflatten(2, (-1, 4))

    def decode_outputs(self, *outputs: torch.Tensor) -> torch.Tensor:
        """Convert the `outputs` of `forward` to candidates (B, rows, 4 + C).

        Box regression is class-specific, so a region gives one row for each of its best classes.
        """
        regions, valid_mask, logits, deltas = outputs
        scores, class_ids = logits.softmax(-1)[..., :-1].topk(min(_CLASSES_PER_REGION, self.class_count))
        boxes = apply_deltas(
            regions[:, :, None], _gather_boxes(deltas, class_ids) / deltas.new_tensor(self.DELTA_WEIGHTS)
        )
        one_hot = class_ids[..., None] == torch.arange(self.class_count, device=class_ids.device)
        return torch.cat([boxes, one_hot.float() * (scores * valid_mask[..., None])[..., None]], -1).flatten(1, 2)

    def compute_loss(self, features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        """Return the sum of both stages' losses on `features`, for `targets` (B, M, 5)."""
        return compute_two_stage_loss(self, features, targets)

    def get_class_layers(self) -> dict[nn.Module, int]:
        """Return the second stage's predictors, which have one logit and four deltas per class."""
        return {self.class_predictor: 1, self.box_predictor: 4}


def _gather_boxes(boxes: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return the rows of `boxes` (..., rows, 4) at `indices` (..., count)."""
    return boxes.gather(indices.ndim - 1, indices[..., None].expand(*indices.shape, 4))
