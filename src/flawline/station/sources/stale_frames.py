"""Detects a camera that delivers old pixels: a frozen image, or a ring of buffers that are no longer written."""

import zlib
from collections import deque

import numpy as np

HISTORY_LENGTH = 10  # frames; a longer cycle is taken for a recording that is played in a loop
_GRID_SIZE = 32  # samples along each side, at least
_MIN_TEXTURED_SAMPLES = 64
_MAX_CHANGED_SAMPLE_FRACTION = 0.05  # fraction of the textured samples
_MAX_CHANGED_ROW_FRACTION = 0.25  # an on-screen clock changes a few rows, and sensor noise changes all


class StaleFrameDetector:
    """Compares a sparse grid of each frame with those of the last `HISTORY_LENGTH` frames.

    Sensor noise changes most pixels of a live image, even of a still scene. Clipped areas have no noise, so a
    frame that is nearly all flat is stale only if every pixel repeats.
    """

    def __init__(self) -> None:
        self._grids = np.empty((0, 0, 0), np.uint8)  # (frames, rows, columns), a ring buffer
        self._grid_count = 0
        self._checksums: deque[int] = deque(maxlen=HISTORY_LENGTH)

    def check_frame(self, pixels: np.ndarray) -> bool:
        """Record `pixels`, of shape (height, width) or (height, width, channels), and return whether it is stale."""
        if pixels.ndim not in (2, 3) or not pixels.size:
            return False
        grid = _sample_grid(pixels)
        textured_count = np.count_nonzero(grid[:, 1:] != grid[:, :-1])
        if textured_count < _MIN_TEXTURED_SAMPLES:
            checksum = zlib.crc32(np.ascontiguousarray(pixels).data)
            is_stale = checksum in self._checksums
            self._checksums.append(checksum)
            return is_stale
        if grid.shape != self._grids.shape[1:] or grid.dtype != self._grids.dtype:
            self._grids = np.empty((HISTORY_LENGTH, *grid.shape), grid.dtype)
            self._grid_count = 0
        max_changed_count = _MAX_CHANGED_SAMPLE_FRACTION * textured_count
        max_changed_rows = _MAX_CHANGED_ROW_FRACTION * len(grid)
        is_stale = any(
            np.count_nonzero(changed) <= max_changed_count and np.count_nonzero(changed.any(axis=1)) <= max_changed_rows
            for changed in self._grids[: self._grid_count] != grid
        )
        self._grids[self._grid_count % HISTORY_LENGTH] = grid
        self._grid_count += 1
        return is_stale


def _sample_grid(pixels: np.ndarray) -> np.ndarray:
    """Return evenly spaced samples of the middle channel of `pixels`, of shape (rows, columns)."""
    if pixels.ndim == 3:
        pixels = pixels[..., pixels.shape[2] // 2]
    row_step = max(pixels.shape[0] // _GRID_SIZE, 1)
    column_step = max(pixels.shape[1] // _GRID_SIZE, 1)
    return np.ascontiguousarray(pixels[::row_step, ::column_step])
