"""The error analysis that a stage stores."""

import pytest

from flawline.evaluate.error_analysis import analyze_errors
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]


def test_analyze_errors_separates_confusion_from_false_negatives_and_positives(synthetic_dataset):
    labelled = make_sample([BOX, DISJOINT_BOX], "aa", synthetic_dataset / "synthetic_0000.png")
    detections = make_detections([BOX, [20, 20, 30, 30], DISJOINT_BOX], [0.9, 0.8, 0.25], [1, 0, 0])
    result = analyze_errors([labelled], [detections], {"a": 0.5, "b": 0.5})
    assert set(result.confusion) == {("a", "b", 1), (None, "a", 1), ("a", None, 1)}
    assert [case.score for case in result.misses + result.false_alarms] == pytest.approx([0.25, 0.8])
