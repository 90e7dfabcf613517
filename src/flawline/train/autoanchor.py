"""Fits anchors to the training boxes: AAB-AM's aspect ratios, or YOLOv7's refit where its default anchors miss.

`box_sizes` and `anchors` are rows of width and height, in input pixels.
"""

from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans

from flawline.imaging.anchors import YOLO_ANCHORS, YOLO_MAX_SIZE_RATIO, fit_aspect_ratios
from flawline.models.config import Architecture
from flawline.models.heads import HEADS
from flawline.train.settings import TrainSettings
from flawline.utils.errors import FlawlineError

_MIN_ANCHOR_RECALL = 0.98
_MUTATION_COUNT = 1000
_MAX_BOX_COUNT = 5000


def choose_anchors(architecture: Architecture, settings: TrainSettings, box_sizes: np.ndarray) -> dict[str, Any]:
    """Return the anchor fields to update in `architecture`, for `settings` and the training `box_sizes`."""
    head = HEADS[architecture.head]
    if settings.aab_am and not head.USES_ANCHORS:
        raise FlawlineError(f"AAB-AM fits anchors, and the head {architecture.head} has none. Drop `aab_am`.")
    if settings.aab_am or (settings.aab_am is None and architecture.anchor_ratios and head.USES_ANCHORS):
        return {"anchor_ratios": fit_aspect_ratios(box_sizes, settings.ratio_count)}
    changes: dict[str, Any] = {"anchor_ratios": None}
    default_anchors = np.reshape(YOLO_ANCHORS, (-1, 2))
    if head.USES_ANCHOR_SHAPES and _compute_anchor_recall(box_sizes, default_anchors) < _MIN_ANCHOR_RECALL:
        refitted = _refit_anchors(box_sizes, default_anchors)
        if _compute_anchor_recall(box_sizes, refitted) > _compute_anchor_recall(box_sizes, default_anchors):
            changes["anchor_shapes"] = refitted.reshape(3, 3, 2).tolist()
    return changes


def _compute_match_ratios(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the best size ratio (0 to 1) of each of `box_sizes` with `anchors`, or 0 if no anchor matches."""
    factors = box_sizes[:, None] / anchors
    ratios = np.minimum(factors, 1 / factors).min(axis=2).max(axis=1)
    return ratios * (ratios > 1 / YOLO_MAX_SIZE_RATIO)


def _compute_anchor_recall(box_sizes: np.ndarray, anchors: np.ndarray) -> float:
    """Return the best possible recall: the fraction of `box_sizes` that match one of `anchors`."""
    return float((_compute_match_ratios(box_sizes, anchors) > 0).mean())


def _refit_anchors(box_sizes: np.ndarray, default_anchors: np.ndarray) -> np.ndarray:
    """Return as many anchors as `default_anchors` for `box_sizes`, sorted by area: k-means, then hill climbing."""
    rng = np.random.default_rng(0)
    box_sizes = rng.permutation(box_sizes)[:_MAX_BOX_COUNT]
    centres = np.exp(kmeans(np.log(box_sizes), min(len(default_anchors), len(box_sizes)), rng=rng)[0])
    best_anchors = np.concatenate([centres, default_anchors[len(centres) :]])
    fitness = _compute_match_ratios(box_sizes, best_anchors).mean()
    for _ in range(_MUTATION_COUNT):
        mutated_anchors = best_anchors * np.exp(rng.normal(0, 0.1 * rng.random(), best_anchors.shape))
        mutated_fitness = _compute_match_ratios(box_sizes, mutated_anchors).mean()
        if mutated_fitness > fitness:
            best_anchors = mutated_anchors
            fitness = mutated_fitness
    return best_anchors[best_anchors.prod(axis=1).argsort()]
