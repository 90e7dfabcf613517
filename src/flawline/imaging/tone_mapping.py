"""The tone curve from 16-bit pixels to a network's 8 bits. It is fitted once, and never to a single frame.

A tone curve is an ascending tuple of 16-bit knots, which map to evenly spaced grey levels from 0 to 255.
"""

from functools import lru_cache

import cv2
import numpy as np

UINT16_LEVEL_COUNT = 1 << 16
_SEGMENT_COUNT = 32
_OUTLIER_FRACTION = 1e-4  # hot and dead pixels, at either end
_HEADROOM_FRACTION = 0.3  # fraction of the value, at either end
# The histogram is smoothed with two box filters: a narrow one for noise, and a wide one for drifting light.
_NOISE_FILTER_WIDTH = 64  # 16-bit levels
_DRIFT_FILTER_FRACTION = 0.2  # fraction of the median
# The fractions of the grey levels that go to those two densities, and to the full range.
_NOISE_WEIGHT = 0.4
_DRIFT_WEIGHT = 0.35
_UNIFORM_WEIGHT = 0.25
_CLIPPING_ITERATIONS = 16


def fit_tone_curve(histogram: np.ndarray) -> tuple[int, ...]:
    """Fit a tone curve to the (65536,) `histogram` of the training pixels, by clipped histogram equalisation.

    Most grey levels go to the values that the surfaces have, and at most one to each value.
    """
    quantiles = [_OUTLIER_FRACTION, 0.5, 1 - _OUTLIER_FRACTION]
    low, median, high = np.searchsorted(histogram.cumsum() / histogram.sum(), quantiles).tolist()
    low = min(max(round(low * (1 - _HEADROOM_FRACTION)) - _NOISE_FILTER_WIDTH, 0), UINT16_LEVEL_COUNT - 257)
    high = max(min(round(high * (1 + _HEADROOM_FRACTION)) + _NOISE_FILTER_WIDTH, UINT16_LEVEL_COUNT - 1), low + 256)
    frequencies = histogram[None, low : high + 1] / histogram.sum()
    drift_filter_width = max(round(_DRIFT_FILTER_FRACTION * median), _NOISE_FILTER_WIDTH)
    noise_density = cv2.blur(frequencies, (_NOISE_FILTER_WIDTH, 1))[0]
    drift_density = cv2.blur(frequencies, (drift_filter_width, 1))[0]
    density = _NOISE_WEIGHT * noise_density + _DRIFT_WEIGHT * drift_density + _UNIFORM_WEIGHT / frequencies.size
    for _ in range(_CLIPPING_ITERATIONS):
        density = np.minimum(density / density.sum(), 1 / 256)
    distribution = density.cumsum() / density.sum()
    knots = low + np.searchsorted(distribution, np.arange(1, _SEGMENT_COUNT) / _SEGMENT_COUNT)
    return tuple(np.unique([low, *knots, high]).tolist())


@lru_cache(8)
def _build_lookup_table(tone_curve: tuple[int, ...]) -> np.ndarray:
    """Return the uint8 grey level of each 16-bit value under `tone_curve`."""
    grey_levels = np.linspace(0, 255, len(tone_curve))
    return np.interp(np.arange(UINT16_LEVEL_COUNT), tone_curve, grey_levels).round().astype(np.uint8)


def to_uint8(frame: np.ndarray, tone_curve: tuple[int, ...]) -> np.ndarray:
    """Map the uint16 `frame` to uint8 with `tone_curve`."""
    return _build_lookup_table(tone_curve).take(frame)


def to_uint16(frame: np.ndarray, tone_curve: tuple[int, ...]) -> np.ndarray:
    """Map the uint8 `frame` to uint16 with the inverse of `tone_curve`."""
    return np.interp(frame, np.linspace(0, 255, len(tone_curve)), tone_curve).round().astype(np.uint16)
