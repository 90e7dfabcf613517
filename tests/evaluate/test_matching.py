"""Matching detections to ground truth."""

from flawline.evaluate.coco_metrics import compute_coco_metrics
from flawline.evaluate.matching import compute_precision_and_recall
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]


def test_compute_precision_and_recall_applies_thresholds():
    samples = [make_sample([BOX, DISJOINT_BOX, BOX], "aab")]
    detections = [make_detections([BOX, BOX, DISJOINT_BOX, BOX], [0.9, 0.6, 0.4, 0.3], [0, 0, 0, 1])]
    assert compute_precision_and_recall(samples, detections, {"a": 0.5, "b": 0.2}) == {"a": (0.5, 0.5), "b": (1, 1)}
    assert compute_coco_metrics(samples, detections).map_large is None
