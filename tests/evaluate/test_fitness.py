"""Whether a model may inspect a line."""

import pytest

from flawline.evaluate.fitness import describe_unfitness, find_undetected_classes
from flawline.evaluate.image_metrics import ImageErrorRates
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]
THRESHOLDS = {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    ("missed_count", "expected"), [(5, None), (6, "it misses 6 of 10 defective val images at its thresholds")]
)
def test_describe_unfitness_needs_majority_of_images_missed(missed_count, expected):
    detections = [make_detections([BOX], [0.4 if index < missed_count else 0.9], [0]) for index in range(10)]
    assert (
        describe_unfitness(ImageErrorRates.from_detections([make_sample([BOX], "a")] * 10, detections, THRESHOLDS))
        == expected
    )


def test_find_undetected_classes_needs_detection_on_defect_of_same_class():
    samples = [make_sample([BOX, DISJOINT_BOX], "ab")]
    detections = [make_detections([BOX, BOX, DISJOINT_BOX, DISJOINT_BOX], [0.9, 0.8, 0.7, 0.4], [0, 1, 0, 1])]
    assert find_undetected_classes(samples, detections, THRESHOLDS) == ("b",)
