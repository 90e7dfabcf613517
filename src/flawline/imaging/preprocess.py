"""Turns a frame into a network's input, the same way for training, calibration, evaluation and the camera."""

import math
from typing import Literal, NamedTuple

import cv2
import numpy as np
from pydantic import Field, PositiveInt, model_validator

from flawline.imaging.tone_mapping import to_uint8
from flawline.utils.errors import FlawlineError
from flawline.utils.schema import StrictModel

PAD_VALUE = 114
MAX_INPUT_SIDE = 16384
MAX_BATCH_SIZE = 64
MAX_STRIDE = 32  # the coarsest stride
# By the channel counts of the frame and of the network.
_COLOR_CONVERSIONS = {
    (3, 1): cv2.COLOR_BGR2GRAY,
    (4, 1): cv2.COLOR_BGRA2GRAY,
    (1, 3): cv2.COLOR_GRAY2BGR,
    (4, 3): cv2.COLOR_BGRA2BGR,
}


class Tiling(StrictModel):
    """Parameters of tiled inference: a frame keeps one scale, and is covered by tiles of the input's size."""

    scale: float = Field(gt=0)  # input pixels per source pixel
    tile: tuple[PositiveInt, PositiveInt]  # height and width of the training crops
    frame: tuple[PositiveInt, PositiveInt]  # height and width of the typical source image
    overlap: int = Field(ge=0)
    batch: int = Field(default=1, gt=0, le=MAX_BATCH_SIZE)  # tiles that the network takes at once


class InputSpec(StrictModel):
    """A network's input: uint8 pixels of shape (height, width, channels), BGR if in colour."""

    height: int = Field(gt=0, le=MAX_INPUT_SIDE)
    width: int = Field(gt=0, le=MAX_INPUT_SIDE)
    channels: Literal[1, 3]
    border: int = Field(default=0, ge=0)  # pixels of padding on every side
    intensity: tuple[int, ...] | None = Field(default=None, min_length=2)  # the tone curve of a 16-bit model
    tiling: Tiling | None = None
    stretch: bool = False  # whether an untiled frame fills the input, whatever its aspect ratio

    @model_validator(mode="after")
    def _check_tile_overlap(self) -> "InputSpec":
        """Require a positive stride between tiles."""
        if self.tiling and self.tiling.overlap >= min(self.height, self.width):
            raise ValueError(f"tiles of {self.width}×{self.height} must be larger than `overlap` {self.tiling.overlap}")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channel count."""
        return self.height, self.width, self.channels

    @property
    def batch_shape(self) -> tuple[int, int, int, int]:
        """The shape of the input tensor: batch size, height, width and channel count."""
        return self.tiling.batch if self.tiling else 1, *self.shape

    @property
    def frame_size(self) -> tuple[int, int]:
        """Width and height of the frames that suit the model best."""
        return self.tiling.frame[::-1] if self.tiling else (self.width - 2 * self.border, self.height - 2 * self.border)

    def __str__(self) -> str:
        size = f"{self.width}×{self.height}"
        batch_size = self.batch_shape[0]
        return f"{size}, {batch_size} at once" if batch_size > 1 else size


class LetterboxTransform(NamedTuple):
    """The position and scale of a frame inside the network's input."""

    window: tuple[slice, slice]
    size: tuple[int, int]  # width and height of the window
    origin: np.ndarray  # x, y, x, y of its corner
    scale: np.ndarray  # x, y, x, y: input pixels per source pixel
    source_bounds: np.ndarray  # width, height, width, height of the source


def round_up_to_stride(side: float) -> int:
    """Return the smallest valid input side of at least `side` pixels: a multiple of `MAX_STRIDE`, and at least 64."""
    return max(math.ceil(side / MAX_STRIDE), 2) * MAX_STRIDE


def compute_fit_scale(spec: InputSpec, height: int, width: int) -> float:
    """Return the largest scale at which a frame of `height` × `width` pixels fits inside the border of `spec`."""
    return min((spec.height - 2 * spec.border) / height, (spec.width - 2 * spec.border) / width)


def compute_scaled_size(spec: InputSpec, height: int, width: int) -> tuple[int, int]:
    """Return the width and height at which a network with `spec` sees a frame of `height` × `width` pixels."""
    if spec.stretch and not spec.tiling:
        return spec.frame_size
    scale = spec.tiling.scale if spec.tiling else compute_fit_scale(spec, height, width)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def compute_letterbox(spec: InputSpec, height: int, width: int) -> LetterboxTransform:
    """Return the transform that scales and centres a frame of `height` × `width` pixels in the input `spec`."""
    inner_width, inner_height = compute_scaled_size(spec, height, width)
    left = (spec.width - inner_width) // 2
    top = (spec.height - inner_height) // 2
    return LetterboxTransform(
        window=np.s_[top : top + inner_height, left : left + inner_width],
        size=(inner_width, inner_height),
        origin=np.array([left, top] * 2, np.float32),
        scale=np.array([inner_width / width, inner_height / height] * 2, np.float32),
        source_bounds=np.array([width, height] * 2, np.float32),
    )


def list_halved_sizes(spec: InputSpec, height: int, width: int, size: tuple[int, int]) -> list[tuple[int, int]]:
    """Return each (width, height) that a frame of `height` × `width` is resized to before `size`, for the input `spec`.

    Bilinear sampling below half size skips pixels, and with them thin scratches. Halving averages them in.
    """
    sizes = []
    while width > 2 * size[0] and height > 2 * size[1]:
        width //= 2
        height //= 2
        sizes.append((width, height))
    while spec.stretch and (width > 2 * size[0] or height > 2 * size[1]):
        if width > 2 * size[0]:
            width //= 2
        else:
            height //= 2
        sizes.append((width, height))
    return sizes


def convert_and_resize(
    frame: np.ndarray, spec: InputSpec, size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Return `frame` as uint8 with the channels of `spec`, at `size` (width, height). A grey result is 2-D.

    `interpolation` is OpenCV's flag for the last resizing, after any halving.
    """
    if spec.intensity and frame.dtype == np.uint16:
        frame = to_uint8(frame, spec.intensity)
    channels = frame.shape[2] if frame.ndim == 3 else 1
    if channels != spec.channels:
        frame = cv2.cvtColor(frame, _COLOR_CONVERSIONS[channels, spec.channels])
    elif channels == 1:
        frame = frame.reshape(frame.shape[:2])
    for halved_size in list_halved_sizes(spec, frame.shape[0], frame.shape[1], size):
        frame = cv2.resize(frame, halved_size, interpolation=cv2.INTER_LINEAR)
    if (frame.shape[1], frame.shape[0]) != size:
        frame = cv2.resize(frame, size, interpolation=interpolation)
    return frame


def compute_exact_reduction(spec: InputSpec, height: int, width: int) -> int:
    """Return the side of the pixel blocks that `convert_and_resize` averages in a frame of `height` × `width`.

    It is the product of the halvings for the input `spec` that come before a side is odd.
    """
    scaled_width, scaled_height = compute_scaled_size(spec, height, width)
    reduction = 1
    while width > 2 * scaled_width and height > 2 * scaled_height and width % 2 == 0 and height % 2 == 0:
        width //= 2
        height //= 2
        reduction *= 2
    return reduction


def validate_frame_format(frame: np.ndarray, spec: InputSpec) -> None:
    """Raise FlawlineError unless `frame` is one grey, BGR or BGRA image with the bit depth of `spec`."""
    if frame.ndim < 2 or frame.shape[2:] not in ((), (1,), (3,), (4,)) or not frame.size:
        raise FlawlineError(f"An array of shape {frame.shape} is not an image. Give one grey, BGR or BGRA frame.")
    if frame.dtype not in (np.uint8, np.uint16):
        raise FlawlineError(f"The image has {frame.dtype} pixels. Give uint8 or uint16, as OpenCV reads them.")
    # Nothing says how 8 bits were made from 16, so the grey levels would not be the ones that the model learnt.
    bit_depth = 8 * frame.itemsize
    expected_bit_depth = 16 if spec.intensity else 8
    if bit_depth != expected_bit_depth:
        raise FlawlineError(
            f"The image has {bit_depth}-bit pixels and the model is for {expected_bit_depth}-bit ones. "
            f"Give {expected_bit_depth}-bit images, or train on {bit_depth}-bit ones."
        )


class InputWriter:
    """Letterboxes frames into `buffer`, the input of a network with `spec`. It pads only when the format changes."""

    scaled_frame: np.ndarray  # the last frame as the network sees it, without the border

    def __init__(self, spec: InputSpec, buffer: np.ndarray) -> None:
        self._spec = spec
        self._buffer = buffer.reshape(spec.shape if spec.channels > 1 else spec.shape[:2])
        self._frame_format: tuple[tuple[int, ...], np.dtype, int] | None = None

    def get_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the width and height at which the network sees a frame of `height` × `width` pixels."""
        return compute_scaled_size(self._spec, height, width)

    def write(self, frame: np.ndarray, reduction: int = 1) -> LetterboxTransform:
        """Write `frame` into the buffer, and return the transform from a source that is `reduction` times its size."""
        if (frame.shape, frame.dtype, reduction) != self._frame_format:
            validate_frame_format(frame, self._spec)
            self._transform = compute_letterbox(self._spec, reduction * frame.shape[0], reduction * frame.shape[1])
            self._window = self._buffer[self._transform.window]
            self._buffer.fill(PAD_VALUE)
            self._frame_format = frame.shape, frame.dtype, reduction
        self.scaled_frame = convert_and_resize(frame, self._spec, self._transform.size)
        self._window[...] = self.scaled_frame
        return self._transform


def preprocess_frame(frame: np.ndarray, spec: InputSpec) -> tuple[np.ndarray, LetterboxTransform]:
    """Return `frame` letterboxed into a new array of `spec.shape`, and its transform."""
    pixels = np.empty(spec.shape, np.uint8)
    return pixels, InputWriter(spec, pixels).write(frame)
