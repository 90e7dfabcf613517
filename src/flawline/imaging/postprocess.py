"""Turns a network's candidates into detections, for validation and deployment alike.

Candidates are a (cells, 4 + classes) array: x1, y1, x2, y2 in input pixels, then a score for each class.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from flawline.imaging.boxes import compute_iou_matrix
from flawline.imaging.detections import Detections
from flawline.imaging.preprocess import LetterboxTransform
from flawline.utils.errors import QualityError

SCORING_THRESHOLD = 0.001
DEFAULT_THRESHOLD = 0.25
NMS_IOU_THRESHOLD = 0.5
VOTING_IOU_THRESHOLD = 0.65
MAX_CANDIDATES = 3000
MAX_DETECTIONS = 300
# A candidate votes on a detection's corners if it has this fraction of its score. Tying the limit to the
# detection, not to the threshold, gives the same box in evaluation as in deployment.
VOTING_SCORE_RATIO = 0.25
MIN_RANKING_THRESHOLD = 1e-9  # candidates are ranked by score ÷ threshold, and a threshold may be 0
_CLASS_OFFSET = 65536.0  # separates the classes' boxes, so that one NMS call serves all classes


def check_finite(output: np.ndarray) -> None:
    """Raise QualityError if a network's `output` has a NaN or an infinity."""
    # NaN fails every comparison, so a broken network would otherwise report a flawless part.
    if not np.isfinite(output.sum()):
        raise QualityError("The network's output is not finite. Export the model again.")


class Postprocessor:
    """Applies thresholds, per-class non-maximum suppression and box voting.

    Args:
        classes: The class names.
        thresholds: The minimum score of a defect: one for all classes, or one for each.
        output_ratio: Detections are returned down to this fraction of their threshold, for merging across tiles.
            Dropping one that is below its threshold does not count as truncation.
    """

    def __init__(
        self,
        classes: Sequence[str],
        thresholds: Sequence[float] | float = SCORING_THRESHOLD,
        output_ratio: float = 1.0,
    ) -> None:
        self._classes = tuple(classes)
        self._thresholds = np.broadcast_to(np.asarray(thresholds, np.float32), len(classes))
        self._min_output_scores = self._thresholds * np.float32(output_ratio)
        self._min_voting_scores = self._min_output_scores * np.float32(VOTING_SCORE_RATIO)
        self._empty_detections = Detections(
            np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, int), classes
        )

    def __call__(
        self, candidates: np.ndarray, transform: LetterboxTransform, max_candidates: int = MAX_CANDIDATES
    ) -> Detections:
        """Return the detections among `candidates` (cells, 4 + classes), mapped to source pixels by `transform`.

        Only the `max_candidates` with the highest ratio of score to threshold enter non-maximum suppression.
        """
        check_finite(candidates)
        cells, class_ids = (candidates[:, 4:] >= self._min_voting_scores).nonzero()
        if not len(cells):
            return self._empty_detections
        scores = candidates[cells, class_ids + 4]
        truncated = False
        if len(cells) > max_candidates:
            thresholds = self._thresholds[class_ids]
            truncated = int(np.count_nonzero(scores >= thresholds)) > max_candidates
            top_indices = np.argpartition(-scores / np.maximum(thresholds, MIN_RANKING_THRESHOLD), max_candidates)[
                :max_candidates
            ]
            cells = cells[top_indices]
            class_ids = class_ids[top_indices]
            scores = scores[top_indices]

        boxes = (candidates[cells, :4] - transform.origin) / transform.scale
        boxes = np.minimum(np.maximum(boxes, 0), transform.source_bounds)
        offset_boxes = boxes + class_ids[:, None] * _CLASS_OFFSET
        rectangles = offset_boxes.copy()
        rectangles[:, 2:] -= offset_boxes[:, :2]
        is_eligible = (scores >= self._min_output_scores[class_ids]) & (
            np.minimum(rectangles[:, 2], rectangles[:, 3]) > 0
        )
        kept_indices = cv2.dnn.NMSBoxes(rectangles.tolist(), (scores * is_eligible).tolist(), 0, NMS_IOU_THRESHOLD)
        if not len(kept_indices):
            return replace(self._empty_detections, truncated=True) if truncated else self._empty_detections
        if len(kept_indices) > MAX_DETECTIONS:
            dropped_indices = kept_indices[MAX_DETECTIONS:]
            truncated |= bool((scores[dropped_indices] >= self._thresholds[class_ids[dropped_indices]]).any())
            kept_indices = kept_indices[:MAX_DETECTIONS]

        kept_scores = scores[kept_indices]
        votes = (compute_iou_matrix(offset_boxes[kept_indices], offset_boxes) > VOTING_IOU_THRESHOLD) & (
            scores >= VOTING_SCORE_RATIO * kept_scores[:, None]
        )
        weights = votes * scores
        voted_boxes = weights @ boxes / weights.sum(1, keepdims=True)
        return Detections(
            np.minimum(voted_boxes, transform.source_bounds),
            kept_scores,
            class_ids[kept_indices],
            self._classes,
            truncated,
        )
