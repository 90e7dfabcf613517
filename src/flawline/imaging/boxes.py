"""Box geometry. Boxes are rows of x1, y1, x2, y2 in continuous pixel coordinates."""

from collections.abc import Iterable, Sequence

import numpy as np


def compute_iou_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of the boxes `first` (n, 4) and `second` (m, 4)."""
    rows = first.T[:, :, None]
    columns = second.T[:, None, :]
    overlap_sizes = np.minimum(rows[2:], columns[2:]) - np.maximum(rows[:2], columns[:2])
    np.maximum(overlap_sizes, 0, out=overlap_sizes)
    row_sizes = rows[2:] - rows[:2]
    column_sizes = columns[2:] - columns[:2]
    intersection = overlap_sizes[0] * overlap_sizes[1]
    return intersection / (row_sizes[0] * row_sizes[1] + column_sizes[0] * column_sizes[1] - intersection + 1e-9)


def match_greedy(ranked_pairs: Iterable[Sequence[int]]) -> dict[int, int]:
    """Match indices one to one: accept each of `ranked_pairs`, best first, of which both sides are still unmatched."""
    matches: dict[int, int] = {}
    matched_second_indices = set()
    for first, second in ranked_pairs:
        if first not in matches and second not in matched_second_indices:
            matches[first] = second
            matched_second_indices.add(second)
    return matches


def get_box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 2) widths and heights of `boxes` (n, 4)."""
    return boxes[:, 2:] - boxes[:, :2]
