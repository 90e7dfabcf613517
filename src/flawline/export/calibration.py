"""Selects the inputs from which INT8 calibration takes its ranges."""

import math
from collections.abc import Sequence

import numpy as np

from flawline.data.dataset import Sample
from flawline.export.synthetic_defects import add_synthetic_defect
from flawline.imaging.boxes import compute_iou_matrix
from flawline.imaging.images import read_image
from flawline.imaging.preprocess import InputSpec, preprocess_frame
from flawline.imaging.tiling import TileWriter

_MAX_CALIBRATION_PIXELS = 1 << 26


def load_calibration_inputs(train_samples: Sequence[Sample], spec: InputSpec, max_count: int) -> list[np.ndarray]:
    """Return at most `max_count` uint8 inputs of shape `spec.batch_shape`, drawn from `train_samples`.

    Each contains a defect: ranges taken from clean surfaces would clip the defects' activations. If no sample has a
    box, the defects are synthetic.
    """
    samples = [sample for sample in train_samples if sample.labels] or train_samples
    count = min(max_count, math.ceil(_MAX_CALIBRATION_PIXELS / math.prod(spec.batch_shape[:3])))
    rng = np.random.default_rng(0)
    indices = rng.permutation(len(samples))[:count]
    return [_load_input(samples[index], spec, rng) for index in indices]


def _load_input(sample: Sample, spec: InputSpec, rng: np.random.Generator) -> np.ndarray:
    """Preprocess `sample` for `spec`. Of a tiled image, return the batch of tiles that contains its first box.

    A sample without a box gets a synthetic defect from `rng`.
    """
    frame = read_image(sample.path)
    if not sample.labels:
        frame = add_synthetic_defect(frame, rng)
    if not spec.tiling:
        return preprocess_frame(frame, spec)[0][None]
    pixels = np.empty(spec.batch_shape, np.uint8)
    tiled_frame = TileWriter(spec, pixels).write(frame)
    if sample.labels:
        tile_index = int(compute_iou_matrix(sample.boxes[:1] * spec.tiling.scale, tiled_frame.tile_boxes).argmax())
        tiled_frame.write_batch(tile_index // len(pixels))
    return pixels
