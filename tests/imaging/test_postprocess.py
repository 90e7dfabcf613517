"""Thresholds, box voting, and the caps on candidates and detections."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flawline.imaging.postprocess import MAX_CANDIDATES, MAX_DETECTIONS, Postprocessor
from flawline.imaging.preprocess import InputSpec, Tiling, compute_letterbox, preprocess_frame
from flawline.imaging.tiling import TiledPostprocessor, TileWriter

SIDE = 1024
IDENTITY = compute_letterbox(InputSpec(height=224, width=224, channels=1), 224, 224)
TRANSFORM = preprocess_frame(np.zeros((SIDE, SIDE), np.uint8), InputSpec(height=SIDE, width=SIDE, channels=1))[1]


def make_specks(count, score):
    """Return one-class candidates of 2×2 px on a grid, away from the edges."""
    corners = 40 + 8 * np.stack(np.divmod(np.arange(count), 100), axis=1)
    return np.hstack([corners, corners + 2, np.full((count, 1), score)]).astype(np.float32)


def merge_tiles(tile_candidates, threshold):
    tile_count = len(tile_candidates)
    tiling = Tiling(scale=1, tile=(SIDE, SIDE), frame=(SIDE, SIDE), overlap=16, batch=1)
    spec = InputSpec(height=SIDE, width=SIDE, channels=1, tiling=tiling)
    frame = np.zeros((SIDE, SIDE + (tile_count - 1) * (SIDE - 16)), np.uint8)
    tiled_frame = TileWriter(spec, np.zeros(spec.batch_shape, np.uint8)).write(frame)
    assert len(tiled_frame.tile_boxes) == tile_count
    return TiledPostprocessor(["a"], threshold, tiling)(tile_candidates, tiled_frame)


@pytest.mark.parametrize(("count", "expected"), [(MAX_DETECTIONS, False), (MAX_DETECTIONS + 1, True)])
def test_postprocessor_flags_dropped_detections(count, expected):
    detections = Postprocessor(["a"], 0.5)(make_specks(count, 0.9), TRANSFORM)
    assert (len(detections), detections.truncated) == (MAX_DETECTIONS, expected)
    assert detections[:0].truncated == expected


@pytest.mark.parametrize(("score", "expected"), [(0.6, True), (0.3, False)])
def test_postprocessor_flags_dropped_candidates_only_above_threshold(score, expected):
    duplicates = np.tile(np.float32([900, 900, 950, 950, 0.9]), (MAX_CANDIDATES, 1))
    detections = Postprocessor(["a"], 0.5)(np.vstack([duplicates, make_specks(1, score)]), TRANSFORM)
    assert (len(detections), detections.truncated) == (1, expected)


def test_postprocessor_keeps_best_candidates_at_threshold_zero():
    candidates = make_specks(2 * MAX_CANDIDATES, 0.01)
    candidates[::100, 4] = 0.99
    assert (Postprocessor(["a"], 0)(candidates, TRANSFORM).scores > 0.9).sum() == len(candidates) // 100


@pytest.mark.parametrize(
    ("counts", "score", "expected"),
    [((150, 150), 0.9, False), ((150, 151), 0.9, True), ((301, 0), 0.9, True), ((2000, 2000), 0.2, False)],
)
def test_tiled_postprocessor_flags_dropped_defects_but_not_faint_fragments(counts, score, expected):
    detections = merge_tiles([make_specks(count, score) for count in counts], 0.5)
    assert detections.truncated == expected
    assert len(detections) == (MAX_DETECTIONS if score > 0.5 else 0)


def test_postprocessor_applies_voting_and_thresholds_per_class():
    candidates = np.array(
        [[10, 10, 110, 110, 0.6, 0.3], [20, 10, 120, 110, 0.4, 0.0], [150, 150, 200, 200, 0.0, 0.2]], np.float32
    )
    detections = Postprocessor(["a", "b"], [0.5, 0.25])(candidates, IDENTITY)
    assert detections.labels == ["a", "b"]
    np.testing.assert_allclose(detections.boxes, [[14, 10, 114, 110], [10, 10, 110, 110]], atol=1e-4)
    assert detections[detections.scores > 0.5].labels == detections[0].labels == ["a"]


@given(st.integers(0, 10_000), st.floats(0.05, 0.9))
def test_postprocessor_threshold_does_not_move_boxes(seed, threshold):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 120, (60, 2))
    candidates = np.hstack([corners, corners + rng.uniform(-5, 120, (60, 2)), rng.random((60, 2))]).astype(np.float32)
    all_detections = Postprocessor(["a", "b"])(candidates, IDENTITY)
    thresholded = Postprocessor(["a", "b"], threshold)(candidates, IDENTITY)
    np.testing.assert_allclose(
        thresholded.boxes, all_detections[all_detections.scores >= np.float32(threshold)].boxes, atol=1e-3
    )
    assert (all_detections.boxes[:, 2:] > all_detections.boxes[:, :2]).all()
    assert 0 <= all_detections.boxes.min() <= all_detections.boxes.max() <= 224
