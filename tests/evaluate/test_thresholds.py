"""Threshold selection on val."""

import pytest

from flawline.evaluate.thresholds import DEFAULT_THRESHOLD, choose_thresholds
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]


def test_choose_thresholds_takes_midpoint_between_true_and_false_positives():
    detections = make_detections([BOX, BOX, DISJOINT_BOX], [0.605, 0.195, 0.1], [0, 0, 0])
    assert choose_thresholds([make_sample([BOX], "a")], [detections], "ab") == {"a": 0.4, "b": DEFAULT_THRESHOLD}


def test_choose_thresholds_separates_images_despite_low_iou():
    samples = [make_sample([BOX], "a")] * 5 + [make_sample()] * 5
    detections = [make_detections([[0, 0, 30, 30]], [0.7], [0])] * 5 + [make_detections([BOX], [0.4], [0])] * 5
    assert choose_thresholds(samples, detections, "ab")["a"] == pytest.approx(0.55, abs=0.02)
