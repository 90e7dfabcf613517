"""Parses a source string for OpenCV: a file, a USB or CSI camera, a stream or a GStreamer pipeline."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2

from flawline.station.sources.csi import CONTROL_OPTIONS, DEFAULT_FPS, OVERLAY_ADVICE, build_pipeline
from flawline.utils.errors import FlawlineError, check_choice
from flawline.utils.redaction import redact_credentials

NO_GSTREAMER_MESSAGE = (
    "CSI cameras and pipelines need an OpenCV with GStreamer, which pip's lacks. Use JetPack's or the system's "
    "python3-opencv, in an environment made with --system-site-packages."
)
_TIMEOUTS = (cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 5000, cv2.CAP_PROP_READ_TIMEOUT_MSEC, 5000)
_PIPELINE_TIMEOUTS = (cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 30_000, *_TIMEOUTS[2:])  # a CSI sensor is slow to start
_APPSINK = "videoconvert ! video/x-raw,format={} ! appsink max-buffers=2 sync=false"
_MODE_PROPERTIES = {"width": cv2.CAP_PROP_FRAME_WIDTH, "height": cv2.CAP_PROP_FRAME_HEIGHT, "fps": cv2.CAP_PROP_FPS}
_LARGEST_SIZE = (10_000, 10_000)  # a driver gives the nearest that it has, and OpenCV would ask for VGA
_MOTION_JPEG = cv2.VideoWriter.fourcc(*"MJPG")
_GRAY_16 = cv2.VideoWriter.fourcc(*"Y16 ")
_CSI_ERROR_HINT = (
    f"Run `flawline doctor`, check the ribbon cable, and close other programs that use it. {OVERLAY_ADVICE}"
)


@dataclass(frozen=True)
class CaptureConfig:
    """The arguments and properties of a `cv2.VideoCapture`. `error_hint` is the advice if it fails to open."""

    location: str | int
    api: int
    live: bool
    error_hint: str
    open_options: tuple[int, ...] = ()
    required_properties: tuple[tuple[int, float], ...] = ()  # without these, the pixels would not be the 16-bit ones
    optional_properties: tuple[tuple[int, float], ...] = ()  # a camera that lacks one keeps its own
    is_camera: bool = False  # USB or CSI

    def open(self) -> cv2.VideoCapture:
        """Open and configure the capture. It is returned closed if it lacks one of `required_properties`."""
        capture = cv2.VideoCapture(self.location, self.api, list(self.open_options))
        if capture.isOpened() and not all(capture.set(*setting) for setting in self.required_properties):
            capture.release()
        for setting in self.optional_properties:
            capture.set(*setting)
        if self.api == cv2.CAP_V4L2:
            # OpenCV falls back on any other pixel format, and still reports success.
            pixel_format = capture.get(cv2.CAP_PROP_FOURCC)
            if pixel_format != dict(self.required_properties).get(cv2.CAP_PROP_FOURCC, pixel_format):
                capture.release()
            elif pixel_format == _MOTION_JPEG:  # OpenCV's own decoder would conceal damage
                capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        return capture


def parse_source(
    text: str,
    sixteen_bits: bool = False,
    mode: Mapping[str, Any] | None = None,
    frame_size: tuple[int, int] | None = None,
) -> CaptureConfig:
    """Parse the source string `text`.

    Without `sixteen_bits`, OpenCV keeps only a mono camera's high byte. `mode` holds the [camera] options. A camera is
    asked for `frame_size`, as (width, height), unless `mode` gives a size.
    """
    csi_match = re.fullmatch(r"csi(?::([0-9]{1,4}))?", text)
    url_match = re.match(r"(rtsps?|https?|udp)://", text, re.IGNORECASE)
    usb_match = re.fullmatch(r"([0-9]{1,4})|/dev/(video|v4l/).*", text)
    is_file = os.path.isfile(text)  # noqa: PTH113 (any length)
    mode = _validate_mode(mode or {}, is_camera=bool(csi_match or usb_match) and not is_file, is_csi=bool(csi_match))
    if sixteen_bits and (csi_match or url_match):
        raise FlawlineError(
            f"`source` {redact_credentials(text)} gives only 8 bits. Give a pipeline that ends in GRAY16_LE."
        )
    raw_properties = ((cv2.CAP_PROP_CONVERT_RGB, 0),) if sixteen_bits else ()
    if is_file:
        error_hint = "It is damaged, or is not a video."
        if sixteen_bits:
            error_hint += " 16 bits need OpenCV 4.7 or later."
        return CaptureConfig(
            str(Path(text).absolute()), cv2.CAP_FFMPEG, False, error_hint, required_properties=raw_properties
        )
    if usb_match:
        return _build_usb_config(int(text) if usb_match[1] else text, sixteen_bits, mode, frame_size)
    if csi_match:
        pipeline = build_pipeline(int(csi_match[1] or 0), mode, frame_size)
        return replace(_build_pipeline_config(pipeline, _CSI_ERROR_HINT), is_camera=True)
    if url_match:
        return CaptureConfig(text, cv2.CAP_FFMPEG, True, "Check the address, the password and the network.", _TIMEOUTS)
    if "!" in text:
        return _build_pipeline_config(
            text, "Try the pipeline with gst-launch-1.0.", "GRAY16_LE" if sixteen_bits else "BGR"
        )
    raise FlawlineError(
        f"`source` {redact_credentials(text)} does not exist. Give a video, a directory, a camera's number, "
        "csi:0, genicam, an rtsp:// address or a GStreamer pipeline."
    )


def _build_usb_config(
    location: str | int, sixteen_bits: bool, mode: Mapping[str, Any], frame_size: tuple[int, int] | None
) -> CaptureConfig:
    """Configure the USB camera with the number or device path `location`. `parse_source` describes the rest."""
    width, height = frame_size or _LARGEST_SIZE
    # The rate comes last: OpenCV would keep that of the slow, uncompressed mode that it opens first.
    mode = {"width": width, "height": height, "fps": DEFAULT_FPS, **mode}
    optional_properties = [(_MODE_PROPERTIES[name], value) for name, value in mode.items()]
    optional_properties.append((cv2.CAP_PROP_BUFFERSIZE, 2))
    if sixteen_bits:
        required_properties = [(cv2.CAP_PROP_FOURCC, _GRAY_16), (cv2.CAP_PROP_CONVERT_RGB, 0)]
        error_hint = "Check the cable, that it offers Y16, and that no other program has the camera."
    else:
        required_properties = []
        optional_properties.insert(0, (cv2.CAP_PROP_FOURCC, _MOTION_JPEG))
        error_hint = "Check the cable, and that no other program has the camera."
    return CaptureConfig(
        location,
        cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY,
        live=True,
        error_hint=error_hint,
        required_properties=tuple(required_properties),
        optional_properties=tuple(optional_properties),
        is_camera=True,
    )


def _validate_mode(mode: Mapping[str, Any], is_camera: bool, is_csi: bool) -> dict[str, Any]:
    """Return the [camera] options `mode`, or raise `FlawlineError` if they do not suit this kind of source."""
    if mode and not is_camera:
        raise FlawlineError("[camera] options are for a USB, CSI or GenICam camera, or your own class. Remove them.")
    for name, value in mode.items():
        check_choice("[camera] option", name, [*_MODE_PROPERTIES, *(CONTROL_OPTIONS if is_csi else ())])
        if name in _MODE_PROPERTIES and not (type(value) is int and 0 < value < 100_000):
            raise FlawlineError(f"[camera] option {name} = {value!r} must be a whole number above 0.")
    if ("width" in mode) != ("height" in mode):
        raise FlawlineError("[camera] options need both width and height, or neither.")
    return dict(mode)


def _build_pipeline_config(text: str, error_hint: str, pixel_format: str = "BGR") -> CaptureConfig:
    """Configure the GStreamer pipeline `text`, with a sink that delivers `pixel_format`.

    A user's own appsink is replaced: OpenCV would deliver NV12's chroma planes as rows of the image.
    """
    if not has_gstreamer():
        raise FlawlineError(f"Cannot open this `source`. {NO_GSTREAMER_MESSAGE}")
    sink = _APPSINK.format(pixel_format)
    pipeline, replacement_count = re.subn(r'!\s*appsink\b(\s+[\w-]+=("[^"]*"|[^\s!]+))*', f"! {sink}", text)
    is_finite = bool(re.search(r"filesrc|file://|num-buffers", text))
    # OpenCV before 4.7 refuses to open a pipeline with timeouts. The wheels have no GStreamer, so a pipeline may well
    # run on a distribution's python3-opencv, which is 4.6 in Debian 12.
    supports_timeouts = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 7)
    timeouts = _PIPELINE_TIMEOUTS if supports_timeouts else ()
    if not replacement_count:
        pipeline = f"{text} ! {sink}"
    return CaptureConfig(pipeline, cv2.CAP_GSTREAMER, not is_finite, error_hint, timeouts)


def has_gstreamer() -> bool:
    """Return whether OpenCV was built with GStreamer."""
    return bool(re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()))
