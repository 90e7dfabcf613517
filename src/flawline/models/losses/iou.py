"""IoU of predicted and ground-truth boxes (..., 4), given as x1, y1, x2, y2, that broadcast against each other.

torchvision's versions index by a mask, which waits for the GPU, and fail on a prediction with crossed corners.
"""

import torch

# An error of two pixels leaves no intersection with a thin scratch, and so no signal for assignment or gradient.
# Where a ground-truth box is thinner than this many pixels, it and the prediction are both padded by the difference.
_MIN_THICKNESS = 8.0
_EPSILON = 1e-7


def compute_iou(pred_boxes: torch.Tensor, gt_boxes: torch.Tensor) -> torch.Tensor:
    """Return the intersection over union of `pred_boxes` and `gt_boxes`."""
    intersection, union = _compute_intersection_and_union(pred_boxes, gt_boxes)
    return intersection / union


def compute_padded_iou(pred_boxes: torch.Tensor, gt_boxes: torch.Tensor) -> torch.Tensor:
    """Return the IoU of `pred_boxes` and `gt_boxes`, after padding the pairs whose ground truth is thin."""
    return compute_iou(*_pad_thin_boxes(pred_boxes, gt_boxes))


def compute_giou(pred_boxes: torch.Tensor, gt_boxes: torch.Tensor) -> torch.Tensor:
    """Return the generalized IoU of `pred_boxes` and `gt_boxes`, padded as in `compute_padded_iou`.

    For disjoint or crossed boxes it is negative and still has a gradient.
    """
    pred_boxes, gt_boxes = _pad_thin_boxes(pred_boxes, gt_boxes)
    intersection, union = _compute_intersection_and_union(pred_boxes, gt_boxes)
    corners = torch.cat([pred_boxes, gt_boxes], -1).unflatten(-1, (4, 2))
    return intersection / union + union / (_compute_area(corners.amin(-2), corners.amax(-2)) + _EPSILON) - 1


def _pad_thin_boxes(pred_boxes: torch.Tensor, gt_boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad `pred_boxes` and `gt_boxes` equally, so that each ground-truth box is at least `_MIN_THICKNESS` thick."""
    margin = (_MIN_THICKNESS - (gt_boxes[..., 2:] - gt_boxes[..., :2])).relu() / 2
    padding = torch.cat([-margin, margin], -1)
    return pred_boxes + padding, gt_boxes + padding


def _compute_intersection_and_union(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the areas of the intersection and of the union of the boxes `first` and `second`."""
    intersection = _compute_area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))
    union = _compute_area(*first.split(2, -1)) + _compute_area(*second.split(2, -1)) - intersection + _EPSILON
    return intersection, union


def _compute_area(top_left: torch.Tensor, bottom_right: torch.Tensor) -> torch.Tensor:
    """Return the area between the corners `top_left` and `bottom_right` (..., 2), or 0 where they are crossed."""
    width, height = (bottom_right - top_left).relu().unbind(-1)
    return width * height
