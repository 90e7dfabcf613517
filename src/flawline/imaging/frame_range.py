"""The range of frames that a model is valid for, and its measurement on the training images."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from flawline.imaging.frame_statistics import (
    STATISTICS,
    compute_squared_distances,
    measure_channel_difference,
    measure_statistics,
)
from flawline.imaging.images import read_image, read_image_size
from flawline.imaging.preprocess import InputSpec, compute_scaled_size, convert_and_resize
from flawline.utils.progress import show_progress
from flawline.utils.schema import StrictModel
from flawline.utils.statistics import subsample_evenly

_MAX_MEASURED_IMAGES = 4000
_MAX_REFERENCES = 256
_REFERENCE_SPACING = 0.15  # a training image nearer than this distance to a reference adds no information
_NEIGHBOR_PERCENTILE = 95
_NEIGHBOR_MARGIN = 1.5
_SMALL_SET_MARGIN = 5
_MAX_DISTANCE = 2.5  # a wider limit would accept a covered lens
_CONSTANT_LINE_FACTOR = 1.5
CONSTANT_LINE_MARGIN = 0.05  # fraction of the rows or columns
_NEARLY_GREY_CHANNEL_DIFFERENCE = 8

_Size = tuple[PositiveInt, PositiveInt]
_Reference = Annotated[tuple[float, ...], Field(min_length=len(STATISTICS), max_length=len(STATISTICS))]


class FrameRange(StrictModel):
    """The frames that a model is valid for, measured on its training images. Sizes are (width, height) in pixels."""

    typical_size: _Size
    min_size: _Size
    max_size: _Size
    has_single_channel_images: bool
    has_grey_images: bool  # in one channel or three
    max_constant_row_fraction: float = Field(ge=0)
    max_constant_column_fraction: float = Field(ge=0)
    references: tuple[_Reference, ...] = Field(min_length=1)  # STATISTICS of training images that cover all others
    max_distance: float = Field(gt=0)  # from the nearest reference


def measure_frame_range(paths: Sequence[Path], spec: InputSpec) -> FrameRange:
    """Measure the training images at `paths`, one at a time, as a network with the input `spec` sees them."""
    sizes = sorted(map(read_image_size, paths), key=math.prod)
    measurements = []
    has_single_channel_images = False
    has_grey_images = False
    for path in show_progress(subsample_evenly(paths, _MAX_MEASURED_IMAGES), "Measuring the frame range"):
        image = read_image(path)
        frame = convert_and_resize(image, spec, compute_scaled_size(spec, *image.shape[:2]))
        measurements.append(measure_statistics(frame))
        has_single_channel_images |= image.ndim == 2
        has_grey_images |= frame.ndim == 2 or measure_channel_difference(frame) <= _NEARLY_GREY_CHANNEL_DIFFERENCE

    values = np.array([measurement.values for measurement in measurements]).T
    references, covered_distance = _select_references(values)
    return FrameRange(
        typical_size=sizes[len(sizes) // 2],
        min_size=np.min(sizes, axis=0).tolist(),
        max_size=np.max(sizes, axis=0).tolist(),
        has_single_channel_images=has_single_channel_images,
        has_grey_images=has_grey_images,
        max_constant_row_fraction=_get_line_limit([item.constant_row_fraction for item in measurements]),
        max_constant_column_fraction=_get_line_limit([item.constant_column_fraction for item in measurements]),
        references=references.T.round(3).tolist(),
        max_distance=round(max(_estimate_max_distance(values), _NEIGHBOR_MARGIN * covered_distance), 3),
    )


def _get_line_limit(fractions: Sequence[float]) -> float:
    """Return the maximum fraction of constant rows or columns, from the training images' `fractions`."""
    return round(_CONSTANT_LINE_FACTOR * max(fractions) + CONSTANT_LINE_MARGIN, 3)


def _select_references(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Select columns of `values` (statistics, images) by farthest-point sampling.

    Returns them, and the largest distance of an image from its nearest reference.
    """
    indices = [0]
    squared_distances = compute_squared_distances(values, values[:, [0]])
    while len(indices) < _MAX_REFERENCES and squared_distances.max() > _REFERENCE_SPACING**2:
        indices.append(int(squared_distances.argmax()))
        squared_distances = np.minimum(squared_distances, compute_squared_distances(values, values[:, indices[-1:]]))
    return values[:, indices], math.sqrt(squared_distances.max())


def _estimate_max_distance(values: np.ndarray) -> float:
    """Return the distance limit for the training images' `values` (statistics, images).

    It is about 1 for a large set. A small or varied set leaves larger gaps, which unseen valid frames fall into; the
    distances between nearest neighbours measure them.
    """
    image_count = values.shape[1]
    neighbor_distance = 0.0
    if image_count > 1:
        # The smallest distance is that of an image from itself.
        squared_distances = [
            np.partition(compute_squared_distances(column[:, None], values), 1)[1] for column in values.T
        ]
        neighbor_distance = math.sqrt(np.percentile(squared_distances, _NEIGHBOR_PERCENTILE))
    neighbor_limit = neighbor_distance * (_NEIGHBOR_MARGIN + _SMALL_SET_MARGIN / math.sqrt(image_count))
    return min(max(neighbor_limit, 1 + _SMALL_SET_MARGIN / image_count), _MAX_DISTANCE)
