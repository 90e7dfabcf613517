"""Faster R-CNN's losses, with torchvision's matching and sampling: cross-entropy and L1 in each stage.

Shapes:
    B: images in a batch
    C: classes
    M: target boxes per image
    N: anchors
    P: sampled regions per image, including padding

An encoded target is a row of four deltas and a class index, which is -1 for background and -2 for padding.
"""

from typing import TYPE_CHECKING

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
from torchvision.ops import box_iou

if TYPE_CHECKING:
    from flawline.models.heads.two_stage import TwoStageHead

_BACKGROUND = Matcher.BELOW_LOW_THRESHOLD
_IGNORED = Matcher.BETWEEN_THRESHOLDS
_ANCHOR_MATCHER = Matcher(0.7, 0.3, allow_low_quality_matches=True)
_REGION_MATCHER = Matcher(0.5, 0.5)
_ANCHOR_SAMPLE_COUNT = 256
_MAX_REGION_SAMPLE_COUNT = 512


def compute_two_stage_loss(head: "TwoStageHead", features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
    """Return the sum of the RPN and RoI losses of `head` on `features`, for `targets` (B, M, 5)."""
    targets_by_image = [rows[rows[:, 4] >= 0] for rows in targets]
    objectness, deltas = head.score_anchors(features)
    proposals, valid_masks = head.generate_proposals(objectness, deltas)
    sampler = BalancedPositiveNegativeSampler(min(_MAX_REGION_SAMPLE_COUNT, head.proposal_count), 0.25)
    regions = []
    region_targets = []
    for boxes, valid_mask, image_targets in zip(proposals, valid_masks, targets_by_image, strict=True):
        is_usable = (valid_mask > 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        boxes = torch.cat([boxes[is_usable], image_targets[:, :4]])
        indices, encoded_targets = match_and_sample(boxes, image_targets, _REGION_MATCHER, sampler, head.DELTA_WEIGHTS)
        regions.append(boxes[indices])
        region_targets.append(encoded_targets)
    outputs = head.classify_regions(features, pad_sequence(regions, batch_first=True))
    padded_targets = pad_sequence(region_targets, batch_first=True, padding_value=_IGNORED)
    rpn_loss = compute_rpn_loss(objectness, deltas, head.anchors, targets_by_image)
    return rpn_loss + compute_roi_loss(*outputs, padded_targets)


def match_and_sample(
    boxes: torch.Tensor,
    targets: torch.Tensor,
    matcher: Matcher,
    sampler: BalancedPositiveNegativeSampler,
    delta_weights: tuple[float, float, float, float] = (1, 1, 1, 1),
) -> tuple[torch.Tensor, torch.Tensor]:
    """Match one image's `boxes` (rows, 4) to its `targets` (M, 5) with `matcher`, and subsample them with `sampler`.

    Return the sampled boxes' indices, and their encoded targets with deltas scaled by `delta_weights`.
    """
    matched_indices = torch.full((len(boxes),), _BACKGROUND, device=boxes.device)
    if len(targets):
        matched_indices = matcher(box_iou(targets[:, :4], boxes))
    (positive_mask,), (negative_mask,) = sampler([matched_indices + 1])
    sampled_indices = (positive_mask | negative_mask).nonzero()[:, 0]
    matched_indices = matched_indices[sampled_indices]
    is_positive = matched_indices >= 0
    matched_targets = targets[matched_indices[is_positive]]
    deltas = BoxCoder(delta_weights).encode_single(matched_targets[:, :4], boxes[sampled_indices[is_positive]])
    encoded_targets = boxes.new_full((len(sampled_indices), 5), _BACKGROUND)
    encoded_targets[is_positive] = torch.cat([deltas, matched_targets[:, 4:]], 1)
    return sampled_indices, encoded_targets


def compute_rpn_loss(
    objectness: torch.Tensor, deltas: torch.Tensor, anchors: torch.Tensor, targets_by_image: list[torch.Tensor]
) -> torch.Tensor:
    """Return the loss of `objectness` (B, N) and `deltas` (B, N, 4) at `anchors` (N, 4), for `targets_by_image`."""
    sampler = BalancedPositiveNegativeSampler(_ANCHOR_SAMPLE_COUNT, 0.5)
    samples = [match_and_sample(anchors, targets, _ANCHOR_MATCHER, sampler) for targets in targets_by_image]
    image_indices = torch.cat([torch.full_like(indices, image) for image, (indices, _) in enumerate(samples)])
    anchor_indices = torch.cat([indices for indices, _ in samples])
    encoded_targets = torch.cat([rows for _, rows in samples])
    labels = (encoded_targets[:, 4] >= 0).float()
    box_loss = (deltas[image_indices, anchor_indices] - encoded_targets[:, :4]).abs().sum(1) * labels
    object_loss = functional.binary_cross_entropy_with_logits(objectness[image_indices, anchor_indices], labels)
    return object_loss + box_loss.mean()


def compute_roi_loss(logits: torch.Tensor, deltas: torch.Tensor, encoded_targets: torch.Tensor) -> torch.Tensor:
    """Return the loss of `logits` (B, P, C + 1) and `deltas` (B, P, C, 4), for `encoded_targets` (B, P, 5)."""
    is_valid = encoded_targets[..., 4] != _IGNORED
    logits = logits[is_valid]
    deltas = deltas[is_valid]
    encoded_targets = encoded_targets[is_valid]
    class_ids = encoded_targets[:, 4].long()
    gt_class_deltas = deltas[torch.arange(len(deltas), device=deltas.device), class_ids]
    box_loss = (gt_class_deltas - encoded_targets[:, :4]).abs().sum(1) * (class_ids >= 0)
    # The modulo maps the background's index -1 to the last logit.
    return functional.cross_entropy(logits, class_ids % logits.shape[1]) + box_loss.mean()
