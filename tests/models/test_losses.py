import math

import pytest
import torch
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher

from flawline.models.heads.base import make_anchor_grid
from flawline.models.losses.gfl import compute_dfl_loss
from flawline.models.losses.iou import compute_giou
from flawline.models.losses.sim_ota import assign_sim_ota, find_candidate_anchors
from flawline.models.losses.two_stage import compute_roi_loss, compute_rpn_loss, match_and_sample
from flawline.models.losses.yolo import compute_level_loss, compute_yolo_loss
from tests.support.factories import make_model

ANCHORS = make_anchor_grid(24, 24, 8, [(10.0, 10.0), (50.0, 50.0)])  # anchor 2 × cell + shape, of 3×3 cells

PADDING_ROW = [0, 0, 0, 0, -1]

LN2 = math.log(2)


def test_dfl_and_giou_match_worked_examples():
    logits = torch.tensor([[0.5, 0.25, 0.25]]).log()
    loss = compute_dfl_loss(logits, torch.tensor([0.5]), torch.tensor([0.0, 2, 8]))
    assert loss.item() == pytest.approx(0.75 * math.log(2) + 0.25 * math.log(4))
    separate = compute_giou(torch.tensor([0.0, 0, 10, 10]), torch.tensor([30.0, 0, 40, 10]))
    assert separate.item() == pytest.approx(-0.5)


def test_find_candidate_anchors_matches_shape_in_nearest_cells():
    targets = torch.tensor([[[9.0, 5, 19, 15, 0], [9, 9.9, 19, 10.1, 0], PADDING_ROW]])  # both centred at 14, 10
    square, scratch, padding = (row.nonzero()[:, 0].tolist() for row in find_candidate_anchors(targets, ANCHORS)[0])
    assert square == [2 * 1, 2 * 4, 2 * 5]  # above, own, right; 50 px is five times too large
    assert scratch == square  # it fits nothing, and takes the least bad
    assert padding == []


def test_assign_sim_ota_uses_dynamic_k_and_resolves_conflicts_by_cost():
    boxes = torch.zeros(1, 18, 4)
    scores = torch.full((1, 18, 2), 0.25)
    boxes[0, [2, 8, 10]] = torch.tensor([[9.0, 5, 19, 11], [9, 5, 19, 15], [9, 5, 19, 13]])  # IoU 0.6, 1, 0.8
    boxes[0, 0] = boxes[0, 8]  # perfect, but no candidate

    def get_matches(*targets):
        matched_indices = assign_sim_ota(scores, boxes, torch.tensor([targets]), ANCHORS)[0]
        return {index: target_index for index, target_index in enumerate(matched_indices.tolist()) if target_index >= 0}

    assert get_matches([9.0, 5, 19, 15, 0], PADDING_ROW) == {8: 0, 10: 0}  # the sum is 2.4
    scores[0, 10, 1] = 0.81
    # Anchor 10 now costs the first box 2 ln 2 + ln 5 - 3 ln 0.8 = 3.7, over anchor 2's 2.9, and the second box 1.5.
    assert get_matches([9.0, 5, 19, 15, 0], [9, 5, 19, 15, 1]) == {2: 0, 8: 0, 10: 1}
    assert get_matches([0.0, 0, 0, 0, -1]) == {}


def test_compute_level_loss_matches_worked_example():
    boxes = torch.tensor([[[2.0, 2, 8, 8], [0, 0, 1, 1]]])
    targets = torch.tensor([[[0.0, 0, 10, 10, 1]]])
    objectness = torch.tensor([[math.log(3), 0]])  # 0.75 and 0.5
    loss = compute_level_loss(
        torch.zeros(1, 2, 2), objectness, boxes, torch.tensor([[0, -1]]), targets, object_weight=4
    )
    object_loss = (-0.36 * math.log(0.75) - 0.64 * math.log(0.25) + LN2) / 2  # same centre and shape: CIoU is 0.36
    assert loss.item() == pytest.approx(0.05 * 0.64 + 0.5 * 2 / 80 * LN2 + 4 * object_loss)


def test_compute_yolo_loss_weights_objectness_by_level_and_input_size():
    head = make_model(model="yolov7-tiny", width=16).head
    for layer, logit in zip(head.box_predictors, (0, math.log(3), math.log(7)), strict=True):
        layer.init_weights(logit, std=0)
    features = [
        torch.zeros(1, layer.in_channels, side, side)
        for layer, side in zip(head.box_predictors, (8, 4, 2), strict=True)
    ]
    loss = compute_yolo_loss(head, features, torch.tensor([[PADDING_ROW]]).float())
    assert loss.item() == pytest.approx(32 * 0.1**2 * (4 * LN2 + 2 * LN2 + 0.4 * 3 * LN2))


def test_match_and_sample_labels_anchors_by_iou():
    anchors = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 5], [0, 0, 10, 2], [50, 0, 60, 40]])
    targets = torch.tensor([[0.0, 0, 10, 10, 1], [50, 0, 51, 40, 0]])  # the scratch overlaps its best anchor by 0.1
    matcher = Matcher(0.7, 0.3, True)
    sampler = BalancedPositiveNegativeSampler(8, 0.5)
    indices, encoded_targets = match_and_sample(anchors, targets, matcher, sampler)
    assert indices.tolist() == [0, 2, 3]
    assert encoded_targets[:, 4].tolist() == [1, -1, 0]
    assert encoded_targets[0, :4].tolist() == pytest.approx([0, 1 / 8, 0, math.log(10 / 8)])

    loss = compute_rpn_loss(torch.zeros(1, 4), torch.zeros(1, 4, 4), anchors, [targets])
    assert loss.item() == pytest.approx(LN2 + (1 / 8 + math.log(10 / 8) + 0.45 + math.log(10)) / 3)


def test_compute_roi_loss_uses_only_ground_truth_class_deltas():
    logits = torch.tensor([[[0.25, 0.5, 0.25], [0.1, 0.1, 0.8], [1e-9, 1e-9, 1]]]).log()
    deltas = torch.tensor([[9.0] * 4, [1.0] * 4]).expand(1, 3, 2, 4)
    encoded_targets = torch.tensor([[[0.5, 1, 1, 3, 1], [-1] * 5, [-2] * 5]])  # class 1, background, filling
    assert compute_roi_loss(logits, deltas, encoded_targets).item() == pytest.approx((LN2 - math.log(0.8) + 2.5) / 2)
