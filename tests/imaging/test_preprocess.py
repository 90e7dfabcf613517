import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flawline.imaging.postprocess import Postprocessor
from flawline.imaging.preprocess import PAD_VALUE, InputSpec, preprocess_frame

SPEC = InputSpec(height=224, width=224, channels=1, border=12)


def test_preprocess_frame_pads_native_size_without_resampling():
    frame = np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)
    assert (preprocess_frame(frame, SPEC)[0][..., 0] == np.pad(frame, 12, constant_values=PAD_VALUE)).all()


@given(st.integers(1, 1500), st.integers(1, 1500))
def test_letterbox_transform_maps_window_to_full_frame(height, width):
    pixels, transform = preprocess_frame(np.full((height, width, 3), 255, np.uint8), SPEC)
    rows, columns = (pixels[..., 0] == 255).nonzero()
    candidate = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 0.9]], np.float32)
    np.testing.assert_allclose(Postprocessor(["a"])(candidate, transform).boxes, [[0, 0, width, height]], atol=0.01)


@pytest.mark.parametrize("shape", [(1600, 1600), (1000, 2048), (256, 4096)])
def test_preprocess_frame_keeps_one_pixel_scratch_when_downscaling(shape):
    for column in range(500, 520):
        frame = np.full(shape, PAD_VALUE, np.uint8)
        frame[:, column] = 255
        assert preprocess_frame(frame, SPEC)[0].max() > PAD_VALUE


def test_preprocess_frame_keeps_faint_12_bit_defect():
    spec = InputSpec(height=2, width=2, channels=1, intensity=(1000, 1510))
    frame = np.array([[0, 1200], [1210, 4095]], np.uint16)
    assert preprocess_frame(frame, spec)[0].ravel().tolist() == [0, 100, 105, 255]
