"""The loss of `GFLHead`: cross-entropy with IoU-aware targets, GIoU, and distribution focal loss (DFL).

Shapes:
    B: images in a batch
    M: target boxes per image, including padding
    N: cells, summed over all pyramid levels
"""

from typing import TYPE_CHECKING

import torch
from torch.nn import functional

from flawline.models.losses.iou import compute_giou
from flawline.models.losses.task_aligned import TOP_K, assign_soft_targets, assign_task_aligned

if TYPE_CHECKING:
    from flawline.models.heads.gfl import GFLHead

_CLASS_WEIGHT = 1.0
_GIOU_WEIGHT = 5.0
_DFL_WEIGHT = 1.0


def compute_gfl_loss(
    head: "GFLHead",
    features: list[torch.Tensor],
    targets: torch.Tensor,
    soft_targets: torch.Tensor | None = None,
    teacher_weight: float = 0.0,
) -> torch.Tensor:
    """Return the loss of `head` on `features`, against the labelled `targets` (B, M, 5).

    With teachers' `soft_targets` (B, M, 6), they contribute the fraction `teacher_weight` and the labels the rest.
    """
    class_logits, side_logits = (output.float() for output in head(features))
    boxes = head.decode_boxes(side_logits)
    scores = class_logits.sigmoid()
    hard = assign_task_aligned(scores, boxes, targets, head.anchor_points[:, :2], head.strides)
    target_scores = torch.zeros_like(class_logits).scatter_(-1, hard.class_ids[..., None], hard.quality[..., None])
    box_loss = _compute_box_loss(head, side_logits, boxes, hard.boxes, hard.quality, targets.shape[1])
    if soft_targets is not None:
        soft = assign_soft_targets(scores, boxes, soft_targets, head.anchor_points[:, :2], head.strides)
        soft_box_loss = _compute_box_loss(head, side_logits, boxes, soft.boxes, soft.quality, soft_targets.shape[1])
        target_scores = target_scores.lerp(soft.class_scores, teacher_weight)
        box_loss = box_loss.lerp(soft_box_loss, teacher_weight)
    class_loss = functional.binary_cross_entropy_with_logits(class_logits, target_scores, reduction="sum")
    return (_CLASS_WEIGHT * class_loss + box_loss) / hard.quality.sum().clamp(min=1)


def _compute_box_loss(
    head: "GFLHead",
    side_logits: torch.Tensor,
    boxes: torch.Tensor,
    target_boxes: torch.Tensor,
    quality: torch.Tensor,
    target_count: int,
) -> torch.Tensor:
    """Sum the GIoU and distribution focal losses of `boxes` against `target_boxes` (B, N, 4), weighted by `quality`."""
    # The maximum number of positive cells, selected by rank: a mask would make the host wait for the GPU.
    weights, cell_indices = quality.topk(min(TOP_K * target_count, quality.shape[1]))
    image_indices = torch.arange(len(cell_indices), device=cell_indices.device)[:, None]
    gt_boxes = target_boxes[image_indices, cell_indices]
    distances = (gt_boxes - head.anchor_points[cell_indices]) / head.signed_strides[cell_indices]
    giou_loss = 1 - compute_giou(boxes[image_indices, cell_indices], gt_boxes)
    dfl_loss = compute_dfl_loss(side_logits[image_indices, cell_indices], distances, head.bins).mean(-1)
    return ((_GIOU_WEIGHT * giou_loss + _DFL_WEIGHT * dfl_loss) * weights).sum()


def compute_dfl_loss(logits: torch.Tensor, distances: torch.Tensor, bins: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy of `logits` (..., bins) with the two `bins` that enclose each of `distances` (...).

    The two bins are weighted so that their mean equals the distance.
    """
    upper = torch.bucketize(distances, bins).clamp(1, len(bins) - 1)
    upper_weight = ((distances - bins[upper - 1]) / (bins[upper] - bins[upper - 1])).clamp(0, 1)
    log_probabilities = logits.log_softmax(-1).gather(-1, torch.stack([upper - 1, upper], -1))
    lower_term, upper_term = log_probabilities.unbind(-1)
    return -torch.lerp(lower_term, upper_term, upper_weight)
