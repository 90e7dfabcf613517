"""The definition of a missed image, and what follows from it."""

import pytest

from flawline.evaluate.image_metrics import ImageErrorRates, compute_auroc
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]
THRESHOLDS = {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(("box", "missed_count"), [(DISJOINT_BOX, 1), ([9, 9, 30, 30], 0)])
def test_image_error_rates_count_only_detections_that_overlap_defect(box, missed_count):
    error_rates = ImageErrorRates.from_detections(
        [make_sample([BOX], "a")], [make_detections([box], [0.9], [1])], THRESHOLDS
    )
    assert error_rates.missed.count == missed_count


def test_compute_auroc_counts_ties_as_half():
    assert compute_auroc([make_sample([BOX], "a"), make_sample()], [make_detections()] * 2) == 0.5


def test_compute_auroc_ignores_false_positive_beside_defect():
    samples = [make_sample([BOX], "a")] * 2 + [make_sample()]
    detections = [make_detections([box], [score], [0]) for box, score in ((BOX, 0.6), (DISJOINT_BOX, 0.9), (BOX, 0.3))]
    assert compute_auroc(samples, detections) == 0.5


def test_image_error_rates_have_wilson_interval():
    hit = make_detections([BOX], [0.9], [0])
    weak = make_detections([BOX], [0.3], [0])
    samples = [make_sample([BOX], "a")] * 10 + [make_sample()] * 20
    thresholds = {"a": 0.5, "b": 0.1}
    error_rates = ImageErrorRates.from_detections(samples, [hit] * 8 + [weak] * 22, thresholds)
    assert (error_rates.missed.share, error_rates.missed.low, error_rates.missed.high) == pytest.approx(
        (0.2, 0.0567, 0.5098), abs=1e-4
    )
    assert (error_rates.flagged.count, error_rates.flagged.high) == pytest.approx((0, 0.1611), abs=1e-4)
    assert "cannot be measured" in str(ImageErrorRates.from_detections(samples[:1], [hit], thresholds))
