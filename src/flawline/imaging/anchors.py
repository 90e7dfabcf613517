"""Anchor shapes, and FLF-RCNN's fit of their ratios to the data (AAB-AM). A ratio is height ÷ width."""

import math
from collections.abc import Sequence

import numpy as np

AnchorShapes = tuple[tuple[float, float], ...]  # widths and heights

DEFAULT_ASPECT_RATIOS = (0.5, 1.0, 2.0)
DEFAULT_RATIO_COUNT = 5
MAX_RATIO_COUNT = 16
YOLO_STRIDES = (8, 16, 32)
YOLO_ANCHORS: tuple[AnchorShapes, ...] = (
    ((10.0, 13.0), (16.0, 30.0), (33.0, 23.0)),
    ((30.0, 61.0), (62.0, 45.0), (59.0, 119.0)),
    ((116.0, 90.0), (156.0, 198.0), (373.0, 326.0)),
)
YOLO_MAX_SIZE_RATIO = 4.0  # a YOLO anchor serves boxes within this factor of it, on both sides
_COVERING_IOU = 0.5
_BIN_COUNT = 1000


def fit_aspect_ratios(sizes: np.ndarray, count: int = DEFAULT_RATIO_COUNT) -> tuple[float, ...]:
    """Return up to `count` ascending aspect ratios, by k-means on the log ratios of `sizes` (n, 2: width, height).

    In one dimension clusters are intervals, so dynamic programming finds the lowest error, which random starts often
    miss. Data with fewer distinct ratios gives fewer.
    """
    log_ratios = np.log(sizes[:, 1].astype(float) / sizes[:, 0]).round(4)  # rounding noise must not form a cluster
    bin_counts = np.histogram(log_ratios, _BIN_COUNT)[0]
    bin_sums = np.histogram(log_ratios, _BIN_COUNT, weights=log_ratios)[0]
    cumulative_counts = np.append(0, bin_counts[bin_counts > 0].cumsum())
    cumulative_sums = np.append(0, bin_sums[bin_counts > 0].cumsum())
    # Of each interval of occupied bins, indexed by [start, end].
    interval_counts = cumulative_counts - cumulative_counts[:, None]
    interval_sums = cumulative_sums - cumulative_sums[:, None]
    # The squared error is a constant minus the sum of the clusters' gains.
    gains = np.where(interval_counts > 0, interval_sums**2 / np.maximum(interval_counts, 1), -np.inf)

    occupied_count = len(cumulative_counts) - 1
    best_gains = gains[0]
    starts_by_cluster = [np.zeros(occupied_count + 1, int)]
    for _ in range(min(count, occupied_count) - 1):
        total_gains = best_gains[:, None] + gains
        best_gains = total_gains.max(axis=0)
        starts_by_cluster.append(total_gains.argmax(axis=0))

    centers = []
    end = occupied_count
    for starts in reversed(starts_by_cluster):
        start = starts[end]
        centers.append(interval_sums[start, end] / interval_counts[start, end])
        end = start
    return tuple(float(f"{math.exp(center):.4g}") for center in reversed(centers))


def compute_anchor_coverage(sizes: np.ndarray, ratios: Sequence[float]) -> float:
    """Return the fraction of boxes that an anchor with one of `ratios` overlaps at IoU 0.5 or more.

    `sizes` is (n, 2): width and height. Each anchor has the box's area and centre.
    """
    mismatch = np.abs(np.log(sizes[:, 1:] / sizes[:, :1] / np.array(ratios))).min(axis=1)
    best_ious = 1 / (2 * np.exp(mismatch / 2) - 1)
    return float((best_ious >= _COVERING_IOU).mean())


def compute_anchor_shapes(size: float, ratios: Sequence[float]) -> AnchorShapes:
    """Return the width and height, in pixels, of an anchor of area `size`² for each of `ratios`."""
    return tuple((size / math.sqrt(ratio), size * math.sqrt(ratio)) for ratio in ratios)


def compute_yolo_anchor_shapes(ratios: Sequence[float]) -> tuple[AnchorShapes, ...]:
    """Return anchors with all `ratios` for each level, at the geometric mean size of its `YOLO_ANCHORS`."""
    return tuple(compute_anchor_shapes(math.exp(np.log(level).mean()), ratios) for level in YOLO_ANCHORS)
