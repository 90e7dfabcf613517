import pytest
import torch
from torchvision import ops

from flawline.models.heads.roi_ops import apply_deltas, apply_roi_align, compute_nms_mask


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_random_boxes(count, side):
    return torch.rand(count, 2, 2).mul(side).sort(1).values.flatten(1)


def test_apply_roi_align_matches_torchvision_on_each_level():
    strides = [4, 8, 16, 32]
    boxes = torch.cat([make_random_boxes(60, 512), torch.tensor([[0.0, 0, 512, 512]])])
    levels = [torch.randn(1, 3, 512 // stride, 640 // stride) for stride in strides]
    pooled = apply_roi_align(levels, strides, boxes[None]).split(7, 3)
    indices = (4 + (ops.box_area(boxes).sqrt() / 224).log2()).floor().clamp(2, 5).long() - 2  # the FPN paper's rule
    assert set(indices.tolist()) == {0, 1, 2, 3}
    for box, level, actual in zip(boxes, indices, pooled, strict=True):
        expected = ops.roi_align(levels[level], [box[None]], 7, 1 / strides[level], 2, aligned=True)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_compute_nms_mask_matches_greedy_nms():
    boxes = make_random_boxes(1000, 100)
    expected = ops.nms(boxes, torch.arange(1000.0, 0, -1), 0.7)
    assert len(expected) < 900
    assert torch.equal(compute_nms_mask(boxes[None], 0.7)[0].nonzero()[:, 0], expected)


def test_apply_deltas_shifts_and_scales_box():
    moved = apply_deltas(torch.tensor([10.0, 10, 30, 20]), torch.tensor([0.5, -1, torch.tensor(2.0).log(), 0]))
    assert moved.tolist() == pytest.approx([10, 0, 50, 10], abs=1e-5)
