import pytest
import torch

from flawline.models.losses.task_aligned import assign_task_aligned
from tests.support.factories import make_model


def test_assign_task_aligned_gives_tiny_box_several_high_quality_cells():
    head = make_model(strides=(8, 16)).head
    targets = torch.tensor([[[30.0, 30, 34, 34, 0]]])
    boxes = torch.tensor([31.0, 31, 35, 35]).expand(1, len(head.anchor_points), 4)  # IoU 0.39
    assignment = assign_task_aligned(
        torch.full((1, boxes.shape[1], 2), 0.5), boxes, targets, head.anchor_points[:, :2], head.strides
    )
    assert (assignment.quality > 0.75).sum() >= 4


def test_assign_task_aligned_matches_worked_example():
    centres = torch.tensor([[8.0, 8], [24, 8], [40, 8]])
    strides = torch.full((3, 1), 16.0)
    boxes = torch.tensor([[[0.0, 0, 24, 16], [20, 0, 32, 16], [0, 0, 32, 16]]])  # IoU 0.75, 0.375, and 1 but outside
    targets = torch.tensor([[[0.0, 0, 32, 16, 1], [0, 0, 0, 0, -1]]])
    assignment = assign_task_aligned(torch.full((1, 3, 2), 0.5), boxes, targets, centres, strides)
    assert assignment.quality[0].tolist() == pytest.approx([0.75, 0.75 / 2**6, 0], rel=0.02)
    assert assignment.class_ids[0, :2].tolist() == [1, 1]
