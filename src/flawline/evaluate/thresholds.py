"""Selects the confidence threshold of each class on val."""

from collections.abc import Sequence

import numpy as np

from flawline.data.dataset import Sample
from flawline.evaluate.image_metrics import BOX_METRIC_WEIGHT, compute_image_scores, has_clean_images
from flawline.evaluate.matching import ClassMatches, group_by_class, match_class
from flawline.imaging.detections import Detections
from flawline.imaging.postprocess import DEFAULT_THRESHOLD

_CANDIDATES = np.arange(0.05, 0.955, 0.01)
_NEAR_BEST_RATIO = 0.97
_MIN_OBJECTIVE = 0.01
_SMOOTHING_LOGITS = 0.15  # the expected variation of a score between similar images


def choose_thresholds(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]
) -> dict[str, float]:
    """Return a confidence threshold for each of `classes`, from the `detections` of `samples`.

    Each is the median of the candidates whose objective is near the maximum, because the maximum alone is noisy. With
    clean images, the objective is Youden's J over images, and the F1 of the boxes breaks ties. Without them, it is F1.
    """
    has_clean = has_clean_images(samples)
    matches_by_class = {name: match_class(*boxes) for name, *boxes in group_by_class(samples, detections)}
    thresholds = {}
    for class_id, name in enumerate(classes):
        class_detections = [image[image.class_ids == class_id] for image in detections]
        if name not in matches_by_class:
            thresholds[name] = _choose_unlabelled_threshold(samples, class_detections)
            continue
        objective = _compute_f1(matches_by_class[name])
        if has_clean:
            objective = BOX_METRIC_WEIGHT * objective + _compute_youden_j(samples, class_detections, name).clip(0)
        if objective.max() > _MIN_OBJECTIVE:
            near_best = _CANDIDATES[objective >= _NEAR_BEST_RATIO * objective.max()]
            thresholds[name] = round(float(near_best[(len(near_best) - 1) // 2]), 2)
        else:
            thresholds[name] = DEFAULT_THRESHOLD
    return thresholds


def compute_logit(scores: np.ndarray) -> np.ndarray:
    """Return the logits of `scores`, which are clipped so that 0 and 1 give finite values."""
    scores = scores.astype(float).clip(1e-6, 1 - 1e-6)
    return np.log(scores / (1 - scores))


def _choose_unlabelled_threshold(samples: Sequence[Sample], detections: Sequence[Detections]) -> float:
    """Return a threshold above the `detections`, in clean `samples`, of a class that no sample labels.

    No defect gives such a class an upper bound, but its false positives give a lower one.
    """
    scores = [
        image.scores.max(initial=0) for sample, image in zip(samples, detections, strict=True) if not sample.labels
    ]
    return round(float(np.clip(max(scores, default=0) + 0.01, DEFAULT_THRESHOLD, 0.95)), 2)


def _compute_f1(matches: ClassMatches) -> np.ndarray:
    """Return the F1 score of `matches` at each candidate threshold."""
    detection_counts = np.searchsorted(-matches.scores, -_CANDIDATES, side="right")
    true_positive_counts = np.append(0, matches.is_true_positive.cumsum())[detection_counts]
    return 2 * true_positive_counts / np.maximum(detection_counts + matches.ground_truth_count, 1)


def _compute_youden_j(samples: Sequence[Sample], detections: Sequence[Detections], class_name: str) -> np.ndarray:
    """Return at each candidate threshold the recall over `samples` with `class_name`, minus the false-reject rate.

    `detections` holds the predictions for each sample.
    """
    scores = compute_image_scores(samples, detections)
    defective_scores = scores[[class_name in sample.labels for sample in samples]]
    clean_scores = scores[[not sample.labels for sample in samples]]
    return _compute_fraction_above(defective_scores) - _compute_fraction_above(clean_scores)


def _compute_fraction_above(scores: np.ndarray) -> np.ndarray:
    """Return the fraction of `scores` above each candidate threshold, with a sigmoid in place of the step."""
    margins = compute_logit(scores)[:, None] - compute_logit(_CANDIDATES)
    return (0.5 + 0.5 * np.tanh(margins / (2 * _SMOOTHING_LOGITS))).mean(axis=0)
