import cv2
import numpy as np
import pytest

from flawline import FlawlineError
from flawline.imaging.images import write_image
from flawline.imaging.preprocess import preprocess_frame
from flawline.train.auto_config import (
    can_freeze_first_stage,
    choose_crop_size,
    choose_input,
    choose_strides,
    compute_input_box_sizes,
)
from tests.support.factories import make_model, make_sample


@pytest.mark.parametrize(
    ("image", "size", "expected"),
    [
        ((200, 200), None, (224, 224, 12)),
        ((200, 200), 224, (224, 224, 12)),
        ((640, 480), None, (640, 480, 0)),
        ((640, 480), 320, (320, 256, 0)),
        ((4096, 256), None, (2560, 160, 0)),
    ],
)
def test_choose_input_derives_size_from_images(image, size, expected, tmp_path):
    write_image(tmp_path / "a.png", np.zeros((*image[::-1], 3), np.uint8))
    spec = choose_input([make_sample(path=tmp_path / "a.png", size=image)], size).spec
    assert (spec.width, spec.height, spec.border, spec.channels) == (*expected, 1)


@pytest.mark.parametrize(("image", "expected"), [((200, 200), (800, 800)), ((2446, 1000), (1344, 576))])
def test_choose_input_limits_short_side(image, expected, tmp_path):
    write_image(tmp_path / "a.png", np.zeros((8, 8), np.uint8))
    spec = choose_input([make_sample(path=tmp_path / "a.png", size=image)], 1344, 800).spec
    assert (spec.width, spec.height) == expected


@pytest.mark.parametrize(("side", "strides"), [(10, (8, 16)), (80, (16,)), (400, (16, 32))])
def test_choose_strides_follows_box_sizes(side, strides, tmp_path):
    write_image(tmp_path / "a.png", np.zeros((480, 640), np.uint8))
    samples = [make_sample([[0, 0, side, side]], "a", tmp_path / "a.png", (640, 480))]
    assert choose_strides(compute_input_box_sizes(samples, choose_input(samples, None).spec)) == strides


@pytest.mark.parametrize(
    ("image", "side", "scale", "crop"),
    [
        ((4096, 256), 5, 1, None),
        ((4096, 3000), 24, 0.5, None),
        ((2048, 1000), 90, None, (256, 256)),
        ((200, 200), 5, None, None),
    ],
)
def test_choose_input_tiles_only_if_resizing_loses_defects(image, side, scale, crop, tmp_path):
    write_image(tmp_path / "a.png", np.zeros((8, 8), np.uint8))
    samples = [make_sample([[0, 0, side, side]], "a", tmp_path / "a.png", image)]
    spec, reason = choose_input(samples, None)
    assert (spec.tiling and spec.tiling.scale, choose_crop_size(compute_input_box_sizes(samples, spec), spec)) == (
        scale,
        crop,
    )
    assert reason.startswith("Tiling") == bool(scale)
    assert f"{side} px" in reason


def test_choose_input_keeps_full_scale_for_thin_scratch(tmp_path):
    write_image(tmp_path / "a.png", np.zeros((8, 8), np.uint8))
    samples = [make_sample([[0, 0, 600, 2]], "a", tmp_path / "a.png", (2048, 2048))]
    assert choose_input(samples, None).spec.tiling.scale == 1


def test_choose_input_tone_curve_keeps_12_bit_contrast_despite_outliers(tmp_path):
    image = np.random.default_rng(0).normal(3000, 2, (256, 256)).astype(np.uint16)
    image[:, :100] = 60
    image[0, :200] = 65535
    image[120:130, 150:160] += 12
    write_image(tmp_path / "a.tif", image)
    spec = choose_input([make_sample([[150, 120, 160, 130]], "a", tmp_path / "a.tif", (256, 256))], None).spec
    pixels = preprocess_frame(image, spec)[0].astype(float)
    assert pixels[120:130, 150:160].mean() - pixels[140:, 150:].mean() > 10  # a straight line from 60 would leave 1
    image[200:] = 0
    assert (preprocess_frame(image, spec)[0][:200] == pixels[:200]).all()
    with pytest.raises(FlawlineError, match="for 16-bit"):
        preprocess_frame((image >> 4).astype(np.uint8), spec)


@pytest.mark.parametrize(("side", "expected"), [(60, True), (20, True), (12, False), (3, False)])
def test_can_freeze_first_stage_requires_large_defects(side, expected):
    samples = [make_sample([[0, 0, side, side]], "a", size=(128, 128))]
    assert can_freeze_first_stage(samples, make_model((128, 128)).config) == expected


def test_choose_input_applies_zoom(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((200, 200), np.uint8))
    spec = choose_input([make_sample(path=tmp_path / "a.png", size=(200, 200))], None, zoom=1.5).spec
    assert (spec.shape, spec.frame_size) == ((320, 320, 1), (300, 300))
