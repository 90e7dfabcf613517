"""Finds the frames of a live source that were lost or damaged on their way, which OpenCV does not report."""

import statistics
from abc import ABC, abstractmethod
from collections import deque

import cv2
import numpy as np

from flawline.imaging.jpeg import JPEG_END, DamagedJpegError, decode_jpeg
from flawline.station.sources.base import Frame, Gap

_INTERVAL_HISTORY_LENGTH = 32
_MIN_INTERVALS_FOR_MEDIAN = 5
_JUMP_PERIODS = 1.5  # an interval of more frame periods than this has room for a lost frame
_JITTER_FACTOR = 5
_MAX_LOST_FRAMES = 10_000  # a larger jump is a clock that was reset
_KEYFRAME_TIMEOUT_MS = 10_000  # a stream with intra refresh has no keyframes, and has recovered by then
_FRAME_TYPE = getattr(cv2, "CAP_PROP_FRAME_TYPE", 69)
_PREDICTED_FRAME_TYPES = (ord("P"), ord("B"))
_MAX_DRIVER_BUFFERS = 8
_MAX_QUEUED_FRAMES = 3  # two in the appsink, and one that waits to enter it


class TimestampMonitor:
    """Reports jumps in the timestamps of one connection, whose declared rate is `nominal_fps`."""

    def __init__(self, nominal_fps: float | None) -> None:
        self._nominal_period = 1000 / nominal_fps if nominal_fps else None
        self._intervals: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._previous_timestamp: float | None = None

    def find_gap(self, timestamp_ms: float) -> Gap | None:
        """Return the gap before the frame at `timestamp_ms`, if there is one."""
        previous = self._previous_timestamp
        self._previous_timestamp = timestamp_ms
        if previous is None or timestamp_ms == previous:  # a source without timestamps repeats one value
            return None
        interval = timestamp_ms - previous
        is_ordinary = not self._intervals or 0 < interval <= _JUMP_PERIODS * min(self._intervals)
        gap = None if is_ordinary else self._describe_jump(interval)
        if interval > 0:
            self._intervals.append(interval)
        return gap

    def _describe_jump(self, interval: float) -> Gap | None:
        """Return the gap that an `interval` of this many ms implies, or None if jitter can explain it."""
        period = self._estimate_period()
        if period is None:
            return None
        reason = f"The timestamps jumped by {interval:.0f} ms, with a frame every {period:.0f} ms"
        lost_count = round(interval / period) - 1
        if interval < 0 or lost_count > _MAX_LOST_FRAMES:
            return Gap(f"{reason}, so frames may be lost.", reason_code="frame_lost")
        jitter = statistics.median(abs(past / period - max(round(past / period), 1)) for past in self._intervals)
        if interval / period <= _JUMP_PERIODS + _JITTER_FACTOR * jitter:
            return None
        return Gap(f"{reason}: {lost_count} lost.", frames=lost_count, reason_code="frame_lost")

    def _estimate_period(self) -> float | None:
        """Return the frame period in ms. Cameras often declare a rate that they do not keep."""
        if nominal := self._nominal_period:
            match_count = sum(abs(interval / nominal - 1) < 0.1 for interval in self._intervals)
            if match_count >= len(self._intervals) / 4:
                return nominal
        return statistics.median(self._intervals) if len(self._intervals) >= _MIN_INTERVALS_FOR_MEDIAN else None


class FrameValidator(ABC):
    """Validates the frames of one connection, `capture`, whose declared rate is `nominal_fps`."""

    def __init__(self, capture: cv2.VideoCapture, nominal_fps: float | None) -> None:
        self._capture = capture
        self._timestamps = TimestampMonitor(nominal_fps)

    def validate(self, pixels: np.ndarray) -> list[Frame | Gap]:
        """Return the frames and gaps that are known, in order, now that the capture has read `pixels`."""
        timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC)
        return self._validate_frame(pixels, timestamp, self._timestamps.find_gap(timestamp))

    @abstractmethod
    def _validate_frame(self, pixels: np.ndarray, timestamp: float, gap: Gap | None) -> list[Frame | Gap]:
        """Return the items for `pixels`, captured at `timestamp` in ms. `gap` is the timestamp jump before it."""


class StreamValidator(FrameValidator):
    """For a network stream. After a loss, its decoder predicts from the wrong image until the next keyframe."""

    _loss_timestamp: float | None = None

    def _validate_frame(self, pixels: np.ndarray, timestamp: float, gap: Gap | None) -> list[Frame | Gap]:
        """Replace `pixels` with a gap if it is a predicted frame that follows a loss."""
        items: list[Frame | Gap] = []
        if gap is not None:
            items.append(gap)
            self._loss_timestamp = timestamp
        if self._loss_timestamp is not None:
            is_predicted = self._capture.get(_FRAME_TYPE) in _PREDICTED_FRAME_TYPES
            if is_predicted and timestamp - self._loss_timestamp < _KEYFRAME_TIMEOUT_MS:
                return [*items, _create_damage_gap("The frame is predicted from a lost one; waiting for a keyframe.")]
            self._loss_timestamp = None
        return [*items, Frame(pixels)]


class PipelineValidator(FrameValidator):
    """For GStreamer, where OpenCV gives the timestamp of the newest queued frame and not of the frame read.

    A backlog therefore shows as a jump, after which the timestamp repeats once for each queued frame. The frames after
    a jump are held until it is known how much of it was a loss.
    """

    def __init__(self, capture: cv2.VideoCapture, nominal_fps: float | None) -> None:
        super().__init__(capture, nominal_fps)
        self._held_frames: list[Frame] = []
        self._lost_count = 0
        self._previous_timestamp: float | None = None

    def _validate_frame(self, pixels: np.ndarray, timestamp: float, gap: Gap | None) -> list[Frame | Gap]:
        """Hold `pixels` back while a timestamp jump is unresolved, and else release the held frames."""
        is_repeat = timestamp == self._previous_timestamp
        self._previous_timestamp = timestamp
        self._held_frames.append(Frame(pixels))
        items: list[Frame | Gap] = []
        if gap is not None and gap.frames:
            self._lost_count += gap.frames
        elif gap is not None:
            items.append(gap)
        elif is_repeat and self._lost_count:
            self._lost_count -= 1
        if self._lost_count:
            if not items and len(self._held_frames) <= _MAX_QUEUED_FRAMES:
                return []
            reason = f"The timestamps of the pipeline jumped: {self._lost_count} lost."
            items.append(Gap(reason, frames=self._lost_count, reason_code="frame_lost"))
        items += self._held_frames
        self._held_frames = []
        self._lost_count = 0
        return items


class UsbValidator(FrameValidator):
    """For a USB camera. OpenCV ignores the driver's error flag, so the content has to show an incomplete transfer."""

    def __init__(self, capture: cv2.VideoCapture, nominal_fps: float | None) -> None:
        super().__init__(capture, nominal_fps)
        self._last_rows: deque[bytes] = deque(maxlen=_MAX_DRIVER_BUFFERS)

    def _validate_frame(self, pixels: np.ndarray, timestamp: float, gap: Gap | None) -> list[Frame | Gap]:
        """Return `gap`, if there is one, and the result of checking the content of `pixels`."""
        item = self._validate_content(pixels)
        return [item] if gap is None else [gap, item]

    def _validate_content(self, pixels: np.ndarray) -> Frame | Gap:
        """Return `pixels` as a decoded frame, or a gap if its JPEG data or its transfer is incomplete."""
        if pixels.ndim == 2 and len(pixels) == 1:  # Motion JPEG, which OpenCV was asked not to decode
            try:
                image = decode_jpeg(pixels.tobytes() + JPEG_END)  # some cameras omit the end marker
            except DamagedJpegError as error:
                return _create_damage_gap(f"The camera's JPEG is damaged ({error}).")
            return Frame(image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))
        # The driver fills its buffers in turn, and a short transfer leaves the end of an older frame in one.
        # A row that is constant in time or flat can recur by itself.
        last_row = pixels[-1].tobytes()
        is_recurring = last_row in self._last_rows and last_row != self._last_rows[-1]
        self._last_rows.append(last_row)
        if is_recurring and (pixels[-1] != pixels[-1, 0]).any():
            return _create_damage_gap("The camera's transfer was incomplete: the frame ends with an older one's rows.")
        return Frame(pixels)


def _create_damage_gap(reason: str) -> Gap:
    """Return the gap that replaces one damaged frame, with the message `reason`."""
    return Gap(reason, frames=1, reason_code="frame_damaged")
