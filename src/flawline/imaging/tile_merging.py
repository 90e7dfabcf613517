"""Merges the detections in a frame's tiles into detections in the frame.

A fragment is one tile's detection. A seam is a tile's edge that lies inside the frame. A side of a fragment is clipped
if it lies on a seam, and open if the defect may continue past it: it is clipped, or the fragment is as long as the
network can see. Sides are in the order left, top, right, bottom, so `axis` (0 for x, 1 for y) indexes the side at
which a box starts, and `axis + 2` the side at which it ends.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from flawline.imaging.boxes import compute_iou_matrix, get_box_sizes, match_greedy
from flawline.imaging.detections import Detections
from flawline.imaging.postprocess import MAX_DETECTIONS

# A fragment extends a defect if it has this fraction of the defect's score. So a faint section of a scratch counts, and
# a defect has the same box at every threshold.
MERGE_SCORE_RATIO = 0.25
_SEAM_TOLERANCE = 8.0  # pixels: a side this near a seam was clipped by it
_MAX_GAP = 16.0  # pixels between two fragments of one defect
_LOCALIZATION_TOLERANCE = 2.0  # pixels by which a network may misplace a side
_THIN_ASPECT_RATIO = 3  # length ÷ thickness
_OPEN_LENGTH_FRACTION = 0.9  # fraction of a tile's side
_THIN_OPEN_LENGTH_FRACTION = 0.5
_DUPLICATE_IOU = 0.5
_CONTAINED_AREA_FRACTION = 0.7
_COLLINEAR_THICKNESS_FRACTION = 0.5

_IndexPair = tuple[int, int]


class FragmentMerger:
    """Links the fragments that show one defect. All coordinates are pixels of the scaled frame.

    Args:
        fragments: The detections of all tiles, by descending score.
        tile_boxes: (n, 4), the tile that each fragment was detected in.
        frame_size: The frame's width and height.
        tile_size: The width and height of the tiles that the network was trained on.
    """

    def __init__(
        self, fragments: Detections, tile_boxes: np.ndarray, frame_size: np.ndarray, tile_size: np.ndarray
    ) -> None:
        boxes = fragments.boxes
        sizes = get_box_sizes(boxes)
        self._boxes = boxes
        self._sizes = sizes
        self._scores = fragments.scores
        self._class_ids = fragments.class_ids
        self._tile_boxes = tile_boxes

        # (n, 4): one value for each side.
        self._is_clipped = (np.abs(boxes - tile_boxes) <= _SEAM_TOLERANCE) & (tile_boxes != [0, 0, *frame_size])
        is_thin = sizes >= _THIN_ASPECT_RATIO * sizes[:, ::-1]
        is_long = sizes >= np.where(is_thin, _THIN_OPEN_LENGTH_FRACTION, _OPEN_LENGTH_FRACTION) * tile_size
        self._is_open = self._is_clipped | np.tile(is_long, 2)

        # One row for each pair of adjacent fragments, in both orders.
        is_adjacent = compute_iou_matrix(boxes + np.array([-1, -1, 1, 1]) * _MAX_GAP, boxes) > 0
        first, second = (is_adjacent & ~np.eye(len(boxes), dtype=bool)).nonzero()
        self._first = first
        self._second = second
        overlap_starts = np.maximum(boxes[first, :2], boxes[second, :2])
        self._overlap_sizes = np.minimum(boxes[first, 2:], boxes[second, 2:]) - overlap_starts  # negative for a gap
        self._is_other_tile = (tile_boxes[first] != tile_boxes[second]).any(axis=1)
        self._is_same_class = fragments.class_ids[first] == fragments.class_ids[second]

    def merge(self, is_eligible: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Grow a cluster from each unassigned fragment for which `is_eligible` (n,) is true, in order of score.

        Returns:
            The index of each cluster's seed fragment, and the (clusters, 4) merged boxes.
        """
        neighbors = defaultdict(list)
        for first, second in (*self._find_duplicates(), *self._find_continuations(0), *self._find_continuations(1)):
            neighbors[first].append(second)
            neighbors[second].append(first)
        is_assigned = np.zeros(len(is_eligible), bool)
        seeds: list[int] = []
        merged_boxes = []
        for seed in np.flatnonzero(is_eligible).tolist():
            if is_assigned[seed] or len(seeds) > MAX_DETECTIONS:  # one past the cap shows that it was exceeded
                continue
            is_assigned[seed] = True
            members = [seed]
            for member in members:  # breadth-first: the list grows during the loop
                for neighbor in neighbors[member]:
                    if is_assigned[neighbor]:
                        continue
                    is_assigned[neighbor] = True
                    is_confident = self._scores[neighbor] >= MERGE_SCORE_RATIO * self._scores[seed]
                    if is_confident and self._class_ids[neighbor] == self._class_ids[seed]:
                        members.append(neighbor)
            seeds.append(seed)
            merged_boxes.append(self._merge_boxes(members))
        return seeds, np.array(merged_boxes).reshape(-1, 4)

    def _merge_boxes(self, members: list[int]) -> np.ndarray:
        """Return the box of the cluster whose fragment indices are `members`, seed first."""
        boxes = self._boxes[members]
        is_open = self._is_open[members].any(axis=1)
        enclosing_box = np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
        # A defect that one tile contains entirely keeps its best box.
        is_seed_complete = not is_open[0] and (
            not is_open.any() or np.abs(enclosing_box - boxes[0]).max() <= _LOCALIZATION_TOLERANCE
        )
        return boxes[0] if is_seed_complete else enclosing_box

    def _find_duplicates(self) -> Iterator[_IndexPair]:
        """Yield each fragment that repeats a part of others, with the one that covers it best."""
        first = self._first
        second = self._second
        is_clipped = self._is_clipped.any(axis=1)
        is_open = self._is_open.any(axis=1)
        areas = self._sizes.prod(axis=1)
        intersections = self._overlap_sizes.clip(0).prod(axis=1)
        ious = intersections / (areas[first] + areas[second] - intersections)
        is_contained = intersections > _CONTAINED_AREA_FRACTION * areas[first]

        # The class is ignored here: the tile shows too little of the defect to classify it.
        is_remnant = self._is_other_tile & is_contained & is_clipped[first] & ~is_clipped[second] & (second < first)
        is_tile_duplicate = self._is_other_tile & (is_contained | (ious > _DUPLICATE_IOU))
        is_section = is_contained & is_open[first] & is_open[second]
        is_second_larger = (areas[second] > areas[first]) | ((areas[second] == areas[first]) & (second < first))
        is_duplicate = self._is_same_class & is_second_larger & (is_tile_duplicate | is_section)
        rows = np.flatnonzero(is_remnant | is_duplicate)
        # In ascending order, so that the dict keeps each fragment's best pair.
        rows = rows[np.argsort(ious[rows] * self._scores[second[rows]], kind="stable")]
        yield from dict(self._get_pairs(rows)).items()

    def _find_continuations(self, axis: int) -> Iterator[_IndexPair]:
        """Yield the pairs of fragments of which the second continues the first along `axis`."""
        first = self._first
        second = self._second
        boxes = self._boxes
        scores = self._scores
        cross_axis = 1 - axis
        end_side = axis + 2
        is_successor = (
            (boxes[second, axis] > boxes[first, axis] + _SEAM_TOLERANCE)
            & (boxes[second, end_side] > boxes[first, end_side] + _SEAM_TOLERANCE)
            & self._is_same_class
            & (
                np.minimum(scores[first], scores[second])
                >= MERGE_SCORE_RATIO * np.maximum(scores[first], scores[second])
            )
        )
        thicknesses = self._sizes[:, cross_axis] + 2 * _LOCALIZATION_TOLERANCE
        cross_overlaps = self._overlap_sizes[:, cross_axis] + 2 * _LOCALIZATION_TOLERANCE
        cross_ious = cross_overlaps / (thicknesses[first] + thicknesses[second] - cross_overlaps)
        is_at_seam = self._is_other_tile & self._is_clipped[first, end_side] & self._is_clipped[second, axis]

        # The fragments of a diagonal scratch overlap only at a corner, which is enough where one seam clipped both.
        is_same_tile_row = self._tile_boxes[first, cross_axis] == self._tile_boxes[second, cross_axis]
        rows_by_seam = defaultdict(list)
        for row in np.flatnonzero(is_successor & is_at_seam & is_same_tile_row & (cross_overlaps > 0)).tolist():
            seam = (self._class_ids[first[row]], *self._tile_boxes[first[row]], self._tile_boxes[second[row], axis])
            rows_by_seam[seam].append(row)
        seam_pairs = []
        for seam_rows in rows_by_seam.values():
            seam_pairs += self._match_across_seam(np.array(seam_rows), cross_ious, cross_axis)
        yield from seam_pairs

        joined_ends = {start for start, _ in seam_pairs}
        joined_starts = {end for _, end in seam_pairs}
        min_thicknesses = np.minimum(thicknesses[first], thicknesses[second])
        is_collinear = cross_overlaps >= _COLLINEAR_THICKNESS_FRACTION * min_thicknesses
        open_end_counts = self._is_open[first, end_side].astype(int) + self._is_open[second, axis]
        required_open_ends = np.where(self._overlap_sizes[:, axis] > 0, 1, 2)
        is_continuation = is_successor & ~is_at_seam & is_collinear & (open_end_counts >= required_open_ends)
        for predecessor, successor in self._get_pairs(is_continuation):
            if predecessor not in joined_ends and successor not in joined_starts:
                yield predecessor, successor

    def _match_across_seam(self, rows: np.ndarray, cross_ious: np.ndarray, cross_axis: int) -> list[_IndexPair]:
        """Match the pairs in `rows`, which meet at one seam, one to one, so that parallel scratches stay separate.

        `cross_ious` has each pair's IoU along `cross_axis`. For diagonal scratches a neighbour's box can have a higher
        IoU than the true continuation, but their order along the seam holds, so that order is tried first.
        """
        ranked_pairs = self._get_pairs(rows[np.argsort(-cross_ious[rows], kind="stable")])
        centers = self._boxes[:, cross_axis] + self._boxes[:, cross_axis + 2]
        predecessors = sorted({first for first, _ in ranked_pairs}, key=centers.__getitem__)
        successors = sorted({second for _, second in ranked_pairs}, key=centers.__getitem__)
        if len(predecessors) == len(successors):
            ordered_pairs = list(zip(predecessors, successors, strict=True))
            if set(ordered_pairs) <= set(ranked_pairs):
                return ordered_pairs
        return list(match_greedy(ranked_pairs).items())

    def _get_pairs(self, rows: np.ndarray) -> list[_IndexPair]:
        """Return the fragment indices of the adjacent pairs that the indices or mask `rows` selects."""
        return list(zip(self._first[rows].tolist(), self._second[rows].tolist(), strict=True))
