"""Derives defaults from the dataset: input size, tiling, channels, tone curve, pyramid levels and epoch count.

`box_sizes` are always rows of width and height, in pixels.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from flawline.data.dataset import Sample
from flawline.imaging.boxes import get_box_sizes
from flawline.imaging.images import read_image
from flawline.imaging.preprocess import (
    MAX_BATCH_SIZE,
    MAX_INPUT_SIDE,
    MAX_STRIDE,
    InputSpec,
    Tiling,
    compute_scaled_size,
    round_up_to_stride,
)
from flawline.imaging.tiling import compute_tile_boxes
from flawline.imaging.tone_mapping import UINT16_LEVEL_COUNT, fit_tone_curve
from flawline.models.config import ModelConfig
from flawline.models.heads import HEADS
from flawline.utils.statistics import subsample_evenly

_PIXEL_BUDGET = 640 * 640
_MAX_BATCH_PIXELS = 1 << 21
_MIN_DEFECT_SIZE = 12  # pixels across, below which downscaling starts to lose defects
_MIN_DEFECT_THICKNESS = 2  # pixels
_MIN_BOXES_PER_CLASS = 5  # for a class to get a size percentile of its own
_MIN_TILING_GAIN = 1.25  # times the scale that resizing would give
_MIN_DEFECT_SIZE_FOR_FREEZING = 16  # pixels across, from which the pretrained first stage needs no adaptation
_MIN_CROP_SIDE = 256  # the side of a tile or a crop
_IMAGE_BUDGET = 60_000  # on NEU-DET, more than this overfits
_MAX_INSPECTED_IMAGES = 64
_COLOUR_TOLERANCE = 8  # JPEG compression makes a grey image's channels differ by up to this much


class InputPlan(NamedTuple):
    """A model's input, and the explanation that the user is shown for it."""

    spec: InputSpec
    reason: str


def choose_input(
    samples: Sequence[Sample],
    size: int | None,
    max_short_side: int | None = None,
    tiling: bool | None = None,
    zoom: float = 1.0,
) -> InputPlan:
    """Choose the input for `samples`: the typical image at `zoom` times its scale.

    A large image is downscaled, or tiled if that would lose its small defects. `size`, `max_short_side` and `tiling`
    override the choice, as in `TrainSettings`.
    """
    frame = get_typical_frame_size(samples)
    height, width = frame
    long_side = max(frame)
    resize_scale = min(zoom, zoom * math.sqrt(_PIXEL_BUDGET / (height * width)), MAX_INPUT_SIDE / long_side)
    box_sizes = np.concatenate([get_box_sizes(sample.boxes) for sample in samples])
    small_size = _estimate_small_defect_size(
        box_sizes, np.array([label for sample in samples for label in sample.labels])
    )
    required_scale = min(max(_MIN_DEFECT_SIZE / small_size, resize_scale), 1.0)
    pixel_format = choose_pixel_format(samples)
    summary = f"the typical image is {width}×{height}, and a small defect measures {small_size:.0f} px"
    if tiling is None:
        uses_tiles = not (size or max_short_side) and required_scale > _MIN_TILING_GAIN * resize_scale
    else:
        uses_tiles = tiling
    if uses_tiles:
        scale = 1.0 if required_scale > 0.8 else required_scale
        spec = _plan_tiles(frame, box_sizes * scale, scale, size, pixel_format)
        cause = "as the recipe asks" if tiling else f"since resizing would leave it {small_size * resize_scale:.1f} px"
        return InputPlan(spec, f"Tiling at {scale:.0%} scale: {summary}; {cause}.")

    if size is None:
        scale = resize_scale
    elif 0 <= size - long_side < MAX_STRIDE:
        scale = 1.0  # padding alone reaches `size`
    else:
        scale = size / long_side
    if max_short_side:
        scale = min(scale, max_short_side / min(frame))
    scaled_size = [max(round(side * scale), 1) for side in frame]
    padded_size = list(map(round_up_to_stride, scaled_size))
    border = min(padded - unpadded for padded, unpadded in zip(padded_size, scaled_size, strict=True)) // 2
    spec = InputSpec(height=padded_size[0], width=padded_size[1], border=border, **pixel_format)
    if scale == 1:
        return InputPlan(spec, f"No tiling or resizing: {summary}.")
    return InputPlan(
        spec, f"Resizing to {scale:.0%}, with no tiling: {summary}, which becomes {small_size * scale:.0f} px."
    )


def get_typical_frame_size(samples: Sequence[Sample]) -> tuple[int, int]:
    """Return the height and width of the image of median area in `samples`."""
    return sorted(((sample.height, sample.width) for sample in samples), key=math.prod)[len(samples) // 2]


def _estimate_small_defect_size(box_sizes: np.ndarray, labels: np.ndarray) -> float:
    """Return the lowest 10th percentile of `box_sizes` in pixels, over all boxes and each class in `labels`.

    A thin box is measured by its thickness.
    """
    effective_sizes = np.minimum(
        np.sqrt(box_sizes.prod(axis=1)), _MIN_DEFECT_SIZE / _MIN_DEFECT_THICKNESS * box_sizes.min(axis=1)
    )
    sizes_by_class = [effective_sizes[labels == name] for name in set(labels)]
    groups = [effective_sizes, *(sizes for sizes in sizes_by_class if len(sizes) >= _MIN_BOXES_PER_CLASS)]
    return min((float(np.percentile(sizes, 10)) for sizes in groups if len(sizes)), default=math.inf)


def _plan_tiles(
    frame: tuple[int, int], box_sizes: np.ndarray, scale: float, side: int | None, pixel_format: dict[str, Any]
) -> InputSpec:
    """Return a tiled input for frames of size `frame` at `scale`, with the InputSpec fields `pixel_format`.

    Unless `side` fixes the tile size, most `box_sizes` fit in a tile and the median one in the overlap. Longer defects
    are merged from fragments.
    """
    median_length, upper_quartile_length = np.percentile(box_sizes.max(axis=1), [50, 75])
    side = side or round_up_to_stride(min(max(1.1 * upper_quartile_length, _MIN_CROP_SIDE), 2 * _MIN_CROP_SIDE))
    # A frame a little larger than a tile would otherwise need two rows of them.
    height, width = (round_up_to_stride(length * scale) if length * scale <= 1.25 * side else side for length in frame)
    overlap = round(min(max(1.5 * median_length, MAX_STRIDE), min(height, width) / 4))
    tiling = Tiling(scale=scale, tile=(height, width), frame=frame, overlap=overlap)
    return choose_tile_batch(InputSpec(height=height, width=width, tiling=tiling, **pixel_format))


def choose_tile_batch(spec: InputSpec) -> InputSpec:
    """Return the tiled `spec` with the batch size that covers its typical frame in the fewest equal batches."""
    tiling = spec.tiling
    assert tiling
    tile_count = len(compute_tile_boxes(spec, *tiling.frame))
    max_batch_size = min(max(_MAX_BATCH_PIXELS // (spec.height * spec.width), 1), MAX_BATCH_SIZE)
    batch_count = math.ceil(tile_count / max_batch_size)
    batch = math.ceil(tile_count / batch_count)
    return spec.model_copy(update={"tiling": tiling.model_copy(update={"batch": batch})})


def choose_pixel_format(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the InputSpec fields `channels` and `intensity` (the 16-bit tone curve) for `samples`."""
    is_colour = False
    image_histogram = np.zeros(UINT16_LEVEL_COUNT)
    defect_histogram = np.zeros(UINT16_LEVEL_COUNT)
    for sample in subsample_evenly(samples, _MAX_INSPECTED_IMAGES):
        image = read_image(sample.path)
        is_colour |= image.ndim == 3 and int(np.ptp(image[::4, ::4], axis=2).max()) > _COLOUR_TOLERANCE
        if image.dtype == np.uint16:
            image_histogram += _compute_histogram(image)
            for x1, y1, x2, y2 in sample.boxes.astype(int).tolist():
                defect_histogram += _compute_histogram(image[y1 : y2 + 1, x1 : x2 + 1])
    # The defects' histogram has the same weight as the full images', however few pixels it covers.
    counts = image_histogram / max(image_histogram.sum(), 1) + defect_histogram / max(defect_histogram.sum(), 1)
    return {"channels": 3 if is_colour else 1, "intensity": fit_tone_curve(counts) if counts.any() else None}


def _compute_histogram(image: np.ndarray) -> np.ndarray:
    """Return the fraction of the pixels of the 16-bit `image` at each level."""
    return np.bincount(image.ravel(), minlength=UINT16_LEVEL_COUNT) / max(image.size, 1)


def choose_crop_size(box_sizes: np.ndarray, spec: InputSpec) -> tuple[int, int] | None:
    """Return the height and width of crops that contain most `box_sizes`, or None to train on all of `spec`.

    Where defects fill little of the input, crops give the same accuracy in less time.
    """
    width, height = (
        round_up_to_stride(max(1.05 * side, _MIN_CROP_SIDE)) for side in np.percentile(box_sizes, 98, axis=0)
    )
    height = min(height, spec.height)
    width = min(width, spec.width)
    if spec.tiling or 2 * height * width > spec.height * spec.width:
        return None
    return height, width


def compute_input_box_sizes(samples: Sequence[Sample], spec: InputSpec) -> np.ndarray:
    """Return the width and height of each box of `samples` in the input pixels of `spec`, clipped to its size."""
    scaled = [
        get_box_sizes(sample.boxes)
        * compute_scaled_size(spec, sample.height, sample.width)
        / (sample.width, sample.height)
        for sample in samples
    ]
    return np.minimum(np.concatenate(scaled), (spec.width, spec.height))


def can_freeze_first_stage(samples: Sequence[Sample], config: ModelConfig) -> bool:
    """Return whether the model `config` keeps its accuracy on `samples` if its first stage is frozen early."""
    labels = np.array([label for sample in samples for label in sample.labels])
    has_large_defects = (
        _estimate_small_defect_size(compute_input_box_sizes(samples, config.input), labels)
        >= _MIN_DEFECT_SIZE_FOR_FREEZING
    )
    return has_large_defects and HEADS[config.architecture.head].SUPPORTS_EARLY_FREEZING and not config.trains_on_crops


def choose_proposal_count(spec: InputSpec) -> int:
    """Return the number of region proposals for `spec`: the usual 1,000 from 640×640 up, and fewer below.

    Each region costs the same however small the image is.
    """
    return min(max(1000 * spec.height * spec.width // _PIXEL_BUDGET, 64), 1000)


def choose_strides(box_sizes: np.ndarray) -> tuple[Literal[8, 16, 32], ...]:
    """Return only the pyramid levels that `box_sizes` need, since every level adds latency."""
    small_size, large_size = np.percentile(np.sqrt(box_sizes.prod(axis=1)), [10, 90])
    fine: tuple[Literal[8], ...] = (8,) if small_size < 24 else ()
    coarse: tuple[Literal[32], ...] = (32,) if large_size > 256 else ()
    return (*fine, 16, *coarse)


def choose_batch_size(config: ModelConfig) -> int:
    """Return the default batch size for `config`. Crops come from few images, so they gain more from more steps."""
    return 8 if config.trains_on_crops else 16


def choose_epoch_count(train_image_count: int) -> int:
    """Return the default number of epochs for `train_image_count` images."""
    return min(max(round(_IMAGE_BUDGET / train_image_count / 10) * 10, 20), 300)
