"""Tiled inference, with a fake network that boxes each bright region of its input."""

import cv2
import numpy as np
import pytest
from hypothesis import example, given, strategies

from flawline import Detector
from flawline.artifacts.model_file import ModelInfo
from flawline.imaging.preprocess import InputSpec, Tiling
from flawline.imaging.tiling import TiledPostprocessor, TileWriter, compute_tile_offsets, get_full_width_spec
from flawline.inference.backends.base import Backend

TILING = Tiling(scale=1, tile=(128, 128), frame=(128, 640), overlap=32, batch=3)
TILED_SPEC = InputSpec(height=128, width=128, channels=1, tiling=TILING)


class FakeBrightRegionBackend(Backend):
    name = "fake"
    precision = "fp32"

    def __init__(self, spec):
        self.info = ModelInfo(target="fp32", classes=["a"], input=spec, thresholds=[0.7], params=0, gflops=0)
        self.inputs = [np.zeros(spec.batch_shape, np.uint8) for _ in range(2)]

    def wait_for_output(self, slot):
        rows = np.zeros((len(self.inputs[slot]), 64, 5), np.float32)
        for tile_rows, window in zip(rows, self.inputs[slot][..., 0], strict=True):
            regions = cv2.connectedComponentsWithStats((window > 128).view(np.uint8))[2][1:]
            for row, (x, y, width, height, _) in zip(tile_rows, regions, strict=False):
                row[:] = x, y, x + width, y + height, window[y : y + height, x : x + width].max() / 255
        return rows.reshape(-1, 5)


def detect_boxes(frame, spec=TILED_SPEC):
    return sorted(Detector(FakeBrightRegionBackend(spec))(frame).boxes.round().tolist())


def draw_boxes(*boxes, size=(128, 640), value=255):
    frame = np.zeros(size, np.uint8)
    for x1, y1, x2, y2 in boxes:
        frame[y1:y2, x1:x2] = value
    return frame


@given(strategies.integers(1, 3000), strategies.integers(33, 300), strategies.integers(0, 32))
def test_tile_offsets_cover_length_with_minimum_overlap(length, window, overlap):
    starts = compute_tile_offsets(length, window, overlap)
    assert (starts[0], starts[-1]) == (0, max(length - window, 0))
    assert (np.diff(starts) <= window - overlap).all()


@given(strategies.integers(0, 560), strategies.integers(0, 220), strategies.integers(2, 80), strategies.integers(2, 80))
@example(6, 60, 80, 53)
def test_tiled_detector_returns_one_complete_box_at_any_position(x, y, width, height):
    box = [x, y, x + width, y + height]
    assert detect_boxes(draw_boxes(box, size=(300, 640))) == [box]


@pytest.mark.parametrize("spec", [TILED_SPEC, get_full_width_spec(TILED_SPEC)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_tiled_detector_keeps_parallel_scratches_separate(spec, is_transposed):
    scratches = [[15, 60, 1400, 62], [100, 65, 1200, 67]]
    frame = draw_boxes(*scratches, size=(128, 1500))
    expected = [[y1, x1, y2, x2] for x1, y1, x2, y2 in scratches] if is_transposed else scratches
    assert detect_boxes(frame.T if is_transposed else frame, spec) == expected


@pytest.mark.parametrize("rise", [30, 100, 290, -290])
def test_tiled_detector_merges_diagonal_scratch(rise):
    frame = cv2.line(draw_boxes(size=(640, 640)), (10, 320), (600, 320 + rise), 255, 2)
    x, y, width, height = cv2.boundingRect(frame)
    assert detect_boxes(frame) == [[x, y, x + width, y + height]]


@pytest.mark.parametrize(("rise", "gap"), [(50, 10), (50, 20), (100, 20), (100, 40)])
def test_tiled_detector_keeps_parallel_diagonal_scratches_separate(rise, gap):
    lines = [cv2.line(draw_boxes(size=(128, 1200)), (10, y), (1100, y + rise // 2), 255, 2) for y in (5, 5 + gap // 2)]
    expected = [[x, y, x + width, y + height] for x, y, width, height in map(cv2.boundingRect, lines)]
    assert detect_boxes(lines[0] | lines[1]) == expected


def test_tiled_postprocessor_merges_low_score_fragment():
    rows = np.zeros((7, 1, 5), np.float32)
    rows[:2, 0] = [122, 60, 128, 70, 0.1], [37, 60, 50, 70, 0.9]  # the second window starts at 85
    tiled_frame = TileWriter(TILED_SPEC, np.empty(TILED_SPEC.batch_shape, np.uint8)).write(draw_boxes())
    assert TiledPostprocessor("a", 0.05, TILING)(rows, tiled_frame).boxes.tolist() == [[122, 60, 135, 70]]


def test_tiled_detector_keeps_adjacent_patches_separate():
    patches = [[100, 20, 170, 100], [182, 25, 260, 105]]
    assert detect_boxes(draw_boxes(*patches), get_full_width_spec(TILED_SPEC)) == patches


def test_tiled_detector_keeps_specks_near_seam_separate():
    specks = [[x, 60, x + 6, 66] for x in range(80, 150, 10)]
    assert detect_boxes(draw_boxes(*specks)) == specks


def test_tiled_detector_keeps_faint_segment_only_with_confident_one():
    faint = draw_boxes([10, 60, 600, 62], value=140)
    assert detect_boxes(faint) == []
    assert detect_boxes(faint | draw_boxes([10, 60, 50, 62])) == [[10, 60, 600, 62]]


def test_tiled_detector_merges_fragments_from_full_width_input():
    fragments = [[x, 60, x + 110, 70] for x in range(0, 500, 115)]
    assert detect_boxes(draw_boxes(*fragments), get_full_width_spec(TILED_SPEC)) == [[0, 60, 570, 70]]


def test_tiled_detector_returns_source_pixels_and_clears_stale_input():
    detector = Detector(
        FakeBrightRegionBackend(TILED_SPEC.model_copy(update={"tiling": TILING.model_copy(update={"scale": 0.5})}))
    )
    assert detector(draw_boxes([100, 20, 600, 100])).boxes.tolist() == [[100, 20, 600, 100]]
    assert not detector(draw_boxes(size=(20, 20)))


def test_tiled_detector_copies_frame_on_submit():
    detector = Detector(FakeBrightRegionBackend(TILED_SPEC))
    frame = draw_boxes([600, 9, 620, 19])
    detector.submit(frame)
    frame[:] = 0
    assert detector.collect().boxes.tolist() == [[600, 9, 620, 19]]
