"""YOLOv7's target assignment: anchors of a matching shape near each box, filtered by SimOTA.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image, including padding
    N: anchors, each a row of centre x, centre y, stride, width and height
"""

import torch
from torch.nn import functional

from flawline.imaging.anchors import YOLO_MAX_SIZE_RATIO
from flawline.models.losses.iou import compute_iou

_TOP_K = 10
_IOU_COST_WEIGHT = 3.0


def find_candidate_anchors(targets: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """Return a mask (B, M, N) of the `anchors` (N, 5) that are candidates for each of `targets` (B, M, 5).

    A candidate matches the box's shape, and is in the cell of its centre or the nearer neighbour along either axis.
    """
    top_left = targets[..., None, :2]
    bottom_right = targets[..., None, 2:4]
    is_valid = targets[..., 4:] >= 0
    centres, strides, shapes = anchors.split([2, 1, 2], -1)
    size_ratio = ((bottom_right - top_left).clamp(min=1e-3) / shapes).log().abs().amax(-1).exp()
    # A scratch that matches no anchor takes the closest shape, or it would be trained as background.
    matches_shape = (size_ratio < YOLO_MAX_SIZE_RATIO) | (size_ratio == size_ratio.amin(-1, keepdim=True))
    distance = ((top_left + bottom_right) / 2 - centres).abs() / strides
    return matches_shape & (distance.amin(-1) <= 0.5) & (distance.amax(-1) < 1) & is_valid


@torch.no_grad()
def assign_sim_ota(
    scores: torch.Tensor, boxes: torch.Tensor, targets: torch.Tensor, anchors: torch.Tensor
) -> torch.Tensor:
    """Return the index (B, N) into `targets` (B, M, 5) of each of `anchors`, or -1 for background.

    `scores` (B, N, C) and `boxes` (B, N, 4) are the predictions.
    """
    is_candidate = find_candidate_anchors(targets, anchors).any(1, keepdim=True) & (targets[..., 4:] >= 0)
    iou = compute_iou(boxes[:, None], targets[:, :, None, :4]) * is_candidate
    logits = scores.sqrt().logit(eps=1e-6)
    gt_class_logits = logits.mT.gather(1, targets[..., 4:].long().clamp(min=0).expand_as(iou))
    class_cost = functional.softplus(logits).sum(-1)[:, None] - gt_class_logits  # cross-entropy with a one-hot target
    cost = (class_cost - _IOU_COST_WEIGHT * (iou + 1e-8).log()).masked_fill(~is_candidate, torch.inf)

    top_k = min(_TOP_K, iou.shape[-1])
    dynamic_k = iou.topk(top_k).values.sum(-1, keepdim=True).floor().clamp(min=1)
    is_within_k = torch.arange(top_k, device=iou.device) < dynamic_k
    cheapest_indices = cost.topk(top_k, largest=False).indices
    is_selected = torch.zeros_like(is_candidate).scatter_(-1, cheapest_indices, is_within_k) & is_candidate
    return cost.masked_fill(~is_selected, torch.inf).argmin(1).masked_fill(~is_selected.any(1), -1)
