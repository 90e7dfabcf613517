"""YOLOv7's loss: CIoU for boxes, objectness with the CIoU as its target, and cross-entropy for classes.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image, including padding
    N: anchors of one pyramid level
"""

from typing import TYPE_CHECKING

import torch
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from flawline.models.losses.sim_ota import assign_sim_ota

if TYPE_CHECKING:
    from flawline.models.heads.yolo import YoloHead

_BOX_WEIGHT = 0.05
_WEIGHT_PER_CLASS = 0.5 / 80
_OBJECT_WEIGHTS = (4.0, 1.0, 0.4)  # by level, at 640×640
_PAPER_BATCH_SIZE = 32  # the paper's SGD learning rate assumes a sum over this many images


def compute_yolo_loss(head: "YoloHead", features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
    """Return the loss of `head` on `features`, summed over the levels, for `targets` (B, M, 5)."""
    class_logits, box_logits = (output.float() for output in head(features))
    boxes = head.decode_boxes(box_logits)
    matched_indices = assign_sim_ota(head.decode_scores(class_logits, box_logits), boxes, targets, head.anchors)
    levels = zip(
        class_logits.split(head.level_sizes, 1),
        box_logits[..., 4].split(head.level_sizes, 1),
        boxes.split(head.level_sizes, 1),
        matched_indices.split(head.level_sizes, 1),
        strict=True,
    )
    losses = [
        compute_level_loss(*level, targets, object_weight * head.input_area / 640**2)
        for level, object_weight in zip(levels, _OBJECT_WEIGHTS, strict=True)
    ]
    return _PAPER_BATCH_SIZE * torch.stack(losses).sum()


def compute_level_loss(
    class_logits: torch.Tensor,
    object_logits: torch.Tensor,
    boxes: torch.Tensor,
    matched_indices: torch.Tensor,
    targets: torch.Tensor,
    object_weight: float,
) -> torch.Tensor:
    """Return the loss of one level's `class_logits` (B, N, C), `object_logits` (B, N) and `boxes` (B, N, 4).

    `matched_indices` (B, N) index `targets` (B, M, 5), with -1 for background. `object_weight` scales objectness.
    """
    positives = (matched_indices >= 0).nonzero(as_tuple=True)
    matched_targets = targets[positives[0], matched_indices[positives]]
    positive_count = max(len(matched_targets), 1)
    ciou_loss = complete_box_iou_loss(boxes[positives], matched_targets[:, :4])
    target_objectness = torch.zeros_like(object_logits).index_put(positives, (1 - ciou_loss.detach()).relu())
    target_scores = (matched_targets[:, 4:] == torch.arange(class_logits.shape[-1], device=targets.device)).float()
    class_loss = functional.binary_cross_entropy_with_logits(class_logits[positives], target_scores, reduction="sum")
    object_loss = functional.binary_cross_entropy_with_logits(object_logits, target_objectness)
    positive_loss = (_BOX_WEIGHT * ciou_loss.sum() + _WEIGHT_PER_CLASS * class_loss) / positive_count
    return positive_loss + object_weight * object_loss
