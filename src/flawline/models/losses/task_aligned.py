"""Task-aligned assignment: a box's positive cells are those that already classify and localise it best.

Nothing here synchronises with the GPU, so it can be captured in a CUDA graph.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image, including padding
    N: cells, summed over all pyramid levels
"""

from typing import NamedTuple

import torch

from flawline.models.losses.iou import compute_padded_iou

TOP_K = 10
_SCORE_POWER = 0.5
_IOU_POWER = 6.0
_MIN_SIDE = 16.0  # pixels
_MIN_QUALITY = 0.1  # a thin box overlaps nothing at first, and would otherwise never get a gradient


class Assignment(NamedTuple):
    """Each cell's training target, from labels."""

    boxes: torch.Tensor  # (B, N, 4)
    class_ids: torch.Tensor  # (B, N)
    quality: torch.Tensor  # (B, N): the target score, 0 for background


class SoftAssignment(NamedTuple):
    """Each cell's training target, from teachers."""

    boxes: torch.Tensor  # (B, N, 4)
    class_scores: torch.Tensor  # (B, N, C): the target scores
    quality: torch.Tensor  # (B, N): the weight of each cell's box


class _Alignment(NamedTuple):
    """How well each cell predicts each target."""

    iou: torch.Tensor  # (B, M, N)
    metric: torch.Tensor  # (B, M, N): score and IoU combined, 0 for a cell outside the box
    best_cells: torch.Tensor  # (B, M, TOP_K): cell indices, by descending metric
    is_selected: torch.Tensor  # (B, M, N): True for the best cells that lie inside the box


@torch.no_grad()
def assign_task_aligned(
    scores: torch.Tensor, boxes: torch.Tensor, targets: torch.Tensor, centres: torch.Tensor, strides: torch.Tensor
) -> Assignment:
    """Give each cell at most one of the labelled `targets` (B, M, 5).

    `scores` (B, N, C) and `boxes` (B, N, 4) are the predictions at cell `centres` (N, 2) with `strides` (N, 1).
    """
    iou, metric, best_cells, is_selected = _compute_alignment(scores, boxes, targets, centres, strides)
    # A contested cell goes to the box that it overlaps most, unless it is another box's first choice.
    priority = (1 + iou).scatter_add(-1, best_cells[..., :1], torch.ones_like(iou[..., :1])) * is_selected
    matched_indices = priority.argmax(1, keepdim=True)
    is_selected = is_selected & torch.zeros_like(is_selected).scatter_(1, matched_indices, True)
    quality = _normalise_metric(iou, metric, is_selected).amax(1)
    matched_targets = _gather_targets(targets, matched_indices[:, 0])
    return Assignment(matched_targets[..., :4], matched_targets[..., 4].long().clamp(min=0), quality)


@torch.no_grad()
def assign_soft_targets(
    scores: torch.Tensor, boxes: torch.Tensor, soft_targets: torch.Tensor, centres: torch.Tensor, strides: torch.Tensor
) -> SoftAssignment:
    """Resample teachers' `soft_targets` (B, M, 6) to the cells. The other parameters are as in `assign_task_aligned`.

    A cell can learn a score for several classes, and learns the box for which its score is highest.
    """
    iou, metric, _, is_selected = _compute_alignment(scores, boxes, soft_targets, centres, strides)
    qualities = _normalise_metric(iou, metric, is_selected) * soft_targets[..., 5:]
    class_ids = soft_targets[..., 4:5].long().expand_as(qualities)
    class_scores = scores.new_zeros(scores.mT.shape).scatter_reduce_(1, class_ids, qualities, "amax").mT
    quality, matched_indices = qualities.max(1)
    return SoftAssignment(_gather_targets(soft_targets, matched_indices)[..., :4], class_scores, quality)


def _compute_alignment(
    scores: torch.Tensor, boxes: torch.Tensor, targets: torch.Tensor, centres: torch.Tensor, strides: torch.Tensor
) -> _Alignment:
    """Rank the cells for each row of `targets`. The parameters are as in `assign_task_aligned`."""
    gt_boxes = targets[..., :4]
    class_ids = targets[..., 4:5].long()
    gt_centres = (gt_boxes[..., None, :2] + gt_boxes[..., None, 2:]) / 2
    half_size = (gt_boxes[..., None, 2:] - gt_boxes[..., None, :2]) / 2
    # A tiny box is padded to _MIN_SIDE, and each prediction equally. Otherwise one pixel of error would halve its
    # target score, and large defects would get ten times its positive cells.
    margin = (_MIN_SIDE / 2 - half_size).clamp(min=0)
    padding = torch.cat([-margin, margin], -1)
    # A box counts as at least one cell thick, so that a scratch between two centres still has candidates.
    is_inside = ((centres - gt_centres).abs() <= (half_size + margin).maximum(strides / 2)).all(-1) & (class_ids >= 0)
    iou = compute_padded_iou(boxes[:, None] + padding, gt_boxes[:, :, None] + padding)
    class_scores = scores.mT.gather(1, class_ids.clamp(min=0).expand_as(iou))
    metric = (class_scores + 1e-6) ** _SCORE_POWER * (iou + 1e-3) ** _IOU_POWER * is_inside
    best_cells = metric.topk(min(TOP_K, metric.shape[-1])).indices
    is_selected = torch.zeros_like(is_inside).scatter_(-1, best_cells, True) & is_inside
    return _Alignment(iou, metric, best_cells, is_selected)


def _normalise_metric(iou: torch.Tensor, metric: torch.Tensor, is_selected: torch.Tensor) -> torch.Tensor:
    """Scale `metric` (B, M, N) so that each box's best cell among `is_selected` gets the box's best `iou`."""
    metric = metric * is_selected
    best_iou = (iou * is_selected).amax(-1, keepdim=True).clamp(min=_MIN_QUALITY)
    return metric / metric.amax(-1, keepdim=True).clamp(min=1e-30) * best_iou


def _gather_targets(targets: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return the rows of `targets` (B, M, columns) at `indices` (B, N)."""
    return targets.gather(1, indices[..., None].expand(-1, -1, targets.shape[-1]))
