import pytest

from tests.support.factories import make_detections


def test_select_best_per_spot_drops_other_classes_on_same_box():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 100, 100], [50, 50, 60, 60]]
    detections = make_detections(boxes, [0.95, 0.5, 0.4, 0.3], [0, 1, 1, 1])
    assert detections.select_best_per_spot().scores.tolist() == pytest.approx([0.95, 0.4, 0.3])


def test_select_best_per_spot_prefers_detection_that_reaches_its_threshold():
    detections = make_detections([[0, 0, 10, 10]] * 2, [0.5, 0.3], [0, 1])
    assert detections.select_best_per_spot([0.6, 0.3]).labels == ["b"]
    assert detections.select_best_per_spot([0.5, 0.3]).labels == ["a"]
