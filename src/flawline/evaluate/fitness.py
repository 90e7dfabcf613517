"""Whether a model, at its thresholds, finds enough defects to inspect a line."""

from collections.abc import Mapping, Sequence

from flawline.data.dataset import Sample
from flawline.evaluate.image_metrics import ImageErrorRates
from flawline.evaluate.matching import filter_by_threshold
from flawline.imaging.boxes import compute_iou_matrix
from flawline.imaging.detections import Detections

MAX_MISSED_RATE = 0.5


def describe_unfitness(verdicts: ImageErrorRates, split: str = "val") -> str | None:
    """Return why a model is unfit for a line, or None if it is fit.

    Args:
        verdicts: The model's verdicts at its thresholds. It is unfit if it misses more than `MAX_MISSED_RATE` of the
            defective images.
        split: The name of the split that `verdicts` was measured on, for the message.
    """
    missed = verdicts.missed
    if missed is None or missed.share <= MAX_MISSED_RATE:
        return None
    images = "images" if split == "all" else f"{split} images"
    return f"it misses {missed.count} of {missed.of} defective {images} at its thresholds"


def find_undetected_classes(
    samples: Sequence[Sample], detections: Sequence[Detections], thresholds: Mapping[str, float]
) -> tuple[str, ...]:
    """Return the classes that `samples` label, but of which no detection overlaps a defect of that class.

    Args:
        samples: Labelled images.
        detections: The detections of each image.
        thresholds: The confidence threshold of each class name. The result is in this order.
    """
    labelled = set[str]()
    detected = set[str]()
    for sample, image_detections in zip(samples, detections, strict=True):
        labelled.update(sample.labels)
        reported = filter_by_threshold(image_detections, thresholds)
        labels = reported.labels
        rows, columns = compute_iou_matrix(reported.boxes, sample.boxes).nonzero()
        detected.update(
            labels[row] for row, column in zip(rows, columns, strict=True) if labels[row] == sample.labels[column]
        )
    return tuple(name for name in thresholds if name in labelled and name not in detected)
