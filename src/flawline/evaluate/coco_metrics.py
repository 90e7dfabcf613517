"""mAP as COCO defines it, and each class's recall."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from flawline.data.coco_document import CocoBox, build_coco_document
from flawline.data.dataset import Sample
from flawline.evaluate.matching import ClassBoxes, group_by_class, match_class
from flawline.imaging.boxes import get_box_sizes
from flawline.imaging.detections import Detections
from flawline.utils.errors import FlawlineError

_IOU_75_INDEX = 5  # in the IoU thresholds 0.5, 0.55, ..., 0.95


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class. All but `boxes` are fractions from 0 to 1."""

    boxes: int  # the number of ground-truth boxes
    map50: float
    map: float
    recall: float  # R-precision: the recall of the best `boxes` detections, which needs no confidence threshold


@dataclass(frozen=True)
class DetectionMetrics:
    """The COCO metrics of a set of images, as fractions from 0 to 1. `map` averages IoU 0.5 to 0.95."""

    map50: float
    map: float
    map75: float
    mar: float  # mean recall over the IoU thresholds, with 100 detections an image
    map_small: float | None  # boxes under 32×32 source pixels; None if there are none
    map_medium: float | None
    map_large: float | None  # over 96×96
    per_class: dict[str, ClassMetrics]

    def __str__(self) -> str:
        return f"mAP50 {100 * self.map50:.1f}, mAP50-95 {100 * self.map:.1f}"


def compute_coco_metrics(samples: Sequence[Sample], detections: Sequence[Detections]) -> DetectionMetrics:
    """Return the metrics of `detections`, which has one entry for each of `samples`.

    Classes are matched by name. A labelled class that the model lacks scores 0.
    """
    if not any(sample.labels for sample in samples):
        raise FlawlineError("These images have no labelled defects, so there is no mAP. Choose another `split`.")
    per_class = {}
    precisions = []
    recalls = []
    # One class at a time, since the evaluator allocates for every pair of an image and a class.
    for name, ground_truth, predicted in group_by_class(samples, detections):
        precision, mean_recall = _evaluate_class(ground_truth, predicted)
        precisions.append(precision)
        recalls.append(mean_recall)
        matches = match_class(ground_truth, predicted)
        recall = float(matches.is_true_positive[: matches.ground_truth_count].sum() / matches.ground_truth_count)
        per_class[name] = ClassMetrics(
            matches.ground_truth_count, float(precision[0, 0]), float(precision[0].mean()), recall
        )
    average_precision, *by_size = np.stack(precisions, axis=-1)
    small, medium, large = map(_average_valid_entries, by_size)
    return DetectionMetrics(
        map50=float(average_precision[0].mean()),
        map=float(average_precision.mean()),
        map75=float(average_precision[_IOU_75_INDEX].mean()),
        mar=float(np.mean(recalls)),
        map_small=small,
        map_medium=medium,
        map_large=large,
        per_class=per_class,
    )


def estimate_map_noise(samples: Sequence[Sample]) -> float:
    """Return the approximate mAP difference (0 to 1) between two equally good models on `samples`."""
    return max(sum(len(sample.labels) for sample in samples), 1) ** -0.5


def _average_valid_entries(average_precision: np.ndarray) -> float | None:
    """Return the mean of `average_precision` without the entries of -1, or None if it has no others."""
    valid = average_precision[average_precision >= 0]
    return float(valid.mean()) if len(valid) else None


def _evaluate_class(ground_truth: ClassBoxes, predicted: ClassBoxes) -> tuple[np.ndarray, float]:
    """Return the average precision of `predicted` against `ground_truth`, and the mean recall over IoU thresholds.

    The average precision has shape (4, 10): all, small, medium and large boxes by IoU threshold. It is -1 for a size
    that no labelled box has.
    """
    image_indices = np.union1d(ground_truth.image_indices, predicted.image_indices).tolist()
    evaluation = COCOeval_faster(
        _to_coco(ground_truth, image_indices),
        _to_coco(predicted, image_indices),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    average_precision = evaluation.eval["precision"][:, :, 0, :, 0].mean(axis=1).T
    return average_precision, float(evaluation.eval["recall"][:, 0, 0, 0].mean())


def _to_coco(class_boxes: ClassBoxes, image_indices: list[int]) -> COCO:
    """Return `class_boxes` as a single-class COCO data set of the images `image_indices`."""
    boxes = class_boxes.boxes.astype(float)
    xywh_boxes = np.hstack([boxes[:, :2], get_box_sizes(boxes)]).tolist()
    rows = zip(class_boxes.image_indices.tolist(), xywh_boxes, class_boxes.scores.tolist(), strict=True)
    annotations = (CocoBox(image_index + 1, 1, xywh, score) for image_index, xywh, score in rows)
    return COCO(build_coco_document({index + 1: {} for index in image_indices}, annotations, {"defect": 1}))
