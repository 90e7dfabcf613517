"""A Jetson's CSI cameras: their sensor modes, and the Argus pipeline that reads one."""

import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from flawline.utils.errors import FlawlineError, check_choice
from flawline.utils.system_info import get_system_path, read_system_value

DEFAULT_FPS = 30
_ARGUS_DEFAULT_SIZE = (1920, 1080)
OVERLAY_ADVICE = (
    "A CSI camera needs its overlay: run `sudo /opt/nvidia/jetson-io/jetson-io.py`, configure the CSI connector for "
    "the sensor, and reboot."
)
CONTROL_OPTIONS = ("exposure_us", "gain", "white_balance", "lock_exposure", "lock_white_balance")
_LOCK_PROPERTIES = {"lock_exposure": "aelock", "lock_white_balance": "awblock"}
# In the order of nvarguscamerasrc's wbmode.
_WHITE_BALANCE_MODES = (
    "off", "auto", "incandescent", "fluorescent", "warm-fluorescent", "daylight", "cloudy-daylight", "twilight", "shade"
)  # fmt: skip
# From linux/videodev2.h. Bits 16 to 29 of a request hold the size of its structure.
_VIDIOC_ENUM_FMT = 0xC0405602
_VIDIOC_ENUM_FRAMESIZES = 0xC02C564A
_VIDIOC_ENUM_FRAMEINTERVALS = 0xC034564B
_BUF_TYPE_VIDEO_CAPTURE = 1
_TYPE_DISCRETE = 1


class SensorMode(NamedTuple):
    """A frame size in pixels, and a frame rate."""

    width: int
    height: int
    fps: int

    def __str__(self) -> str:
        return f"{self.width}×{self.height} at {self.fps} FPS"


def list_video_nodes() -> list[Path]:
    """List each camera's directory in sysfs. A camera's further nodes, whose index is not 0, give no frames."""
    nodes = sorted(get_system_path("sys/class/video4linux").glob("video*"), key=lambda node: int(node.name[5:]))
    return [node for node in nodes if read_system_value(node / "index") in ("0", None)]


def is_csi_node(node: Path) -> bool:
    """Return whether the sysfs directory `node` belongs to a CSI camera."""
    return (read_system_value(node / "name") or "").startswith("vi-output")


def list_sensor_modes(sensor_id: int) -> list[SensorMode]:
    """List the modes that the driver of `csi:sensor_id` offers, or none if it cannot be asked."""
    nodes = list(filter(is_csi_node, list_video_nodes()))
    modes: set[SensorMode] = set()
    with (
        suppress(OSError, IndexError),
        (get_system_path("dev") / nodes[sensor_id].name).open("rb", buffering=0) as device,
    ):
        for format_fields in _enumerate_v4l2(device.fileno(), _VIDIOC_ENUM_FMT, _BUF_TYPE_VIDEO_CAPTURE):
            modes.update(_iterate_format_modes(device.fileno(), pixel_format=format_fields[11]))
    return sorted(modes, reverse=True)


def _iterate_format_modes(descriptor: int, pixel_format: int) -> Iterator[SensorMode]:
    """Yield the discrete modes that the device open as `descriptor` has for the FourCC `pixel_format`."""
    for _, _, size_type, width, height, *_ in _enumerate_v4l2(descriptor, _VIDIOC_ENUM_FRAMESIZES, pixel_format):
        for fields in _enumerate_v4l2(descriptor, _VIDIOC_ENUM_FRAMEINTERVALS, pixel_format, width, height):
            interval_type, numerator, denominator = fields[4:7]
            if size_type == interval_type == _TYPE_DISCRETE and numerator:
                yield SensorMode(width, height, round(denominator / numerator))


def _enumerate_v4l2(descriptor: int, request: int, *inputs: int) -> Iterator[tuple[int, ...]]:
    """Yield the 32-bit fields of each response to a V4L2 `request`, whose struct begins with an index and `inputs`."""
    import fcntl  # Windows has none

    size = request >> 16 & 0x3FFF
    for index in count():
        query = struct.pack(f"{1 + len(inputs)}I", index, *inputs).ljust(size, b"\0")
        try:
            response = fcntl.ioctl(descriptor, request, query)
        except OSError:  # how the driver ends the list
            return
        yield struct.unpack(f"{size // 4}I", response)


def select_mode(modes: list[SensorMode], options: Mapping[str, Any], frame_size: tuple[int, int] | None) -> SensorMode:
    """Choose the output size and rate, so that Argus never falls back on a mode of its own choice.

    `modes` are the sensor's, or empty if unknown. The `width`, `height` and `fps` in `options` come first, then the
    model's training `frame_size` as (width, height), and then the sensor's largest mode.
    """
    size = (options["width"], options["height"]) if "width" in options else None
    if not modes:
        width, height = size or frame_size or _ARGUS_DEFAULT_SIZE
        return SensorMode(width, height, options.get("fps", DEFAULT_FPS))
    usable_modes = [mode for mode in modes if mode.fps >= options.get("fps", 0) and _covers_size(mode, size or (0, 0))]
    if not usable_modes:
        requested = ", ".join(f"{name} = {options[name]}" for name in SensorMode._fields if name in options)
        raise FlawlineError(
            f"The CSI camera has no mode for [camera] options {requested}. It offers {', '.join(map(str, modes))}."
        )
    width, height = size or _select_size(usable_modes, frame_size)
    highest_fps = max(mode.fps for mode in usable_modes if _covers_size(mode, (width, height)))
    return SensorMode(width, height, options.get("fps", min(highest_fps, DEFAULT_FPS)))


def _select_size(modes: list[SensorMode], frame_size: tuple[int, int] | None) -> tuple[int, int]:
    """Return `frame_size` if one of `modes` can be scaled down to it, and else the nearest mode's (width, height)."""
    covering_modes = [mode for mode in modes if frame_size and _covers_size(mode, frame_size)]
    if frame_size is None or not covering_modes:
        return max(modes)[:2]
    # Argus would stretch the image to any other shape, which the frame check could not notice.
    aspect_ratio = frame_size[0] / frame_size[1]
    if any(abs(mode.width / mode.height / aspect_ratio - 1) < 0.01 for mode in covering_modes):
        return frame_size
    return min(covering_modes)[:2]


def _covers_size(mode: SensorMode, size: tuple[int, int]) -> bool:
    """Return whether `mode` is at least as large as `size`, which is (width, height)."""
    return mode.width >= size[0] and mode.height >= size[1]


def build_pipeline(sensor_id: int, options: Mapping[str, Any], frame_size: tuple[int, int] | None) -> str:
    """Return the GStreamer pipeline for `csi:sensor_id`, without a sink. `select_mode` describes the parameters."""
    # With the display of `ssh -X` or VNC, NVIDIA's EGL does not start. Flawline opens no window.
    os.environ.pop("DISPLAY", None)
    mode = select_mode(list_sensor_modes(sensor_id), options, frame_size)
    source = " ".join([f"nvarguscamerasrc sensor-id={sensor_id}", *_iterate_control_properties(options)])
    caps = f"video/x-raw(memory:NVMM),format=NV12,width={mode.width},height={mode.height},framerate={mode.fps}/1"
    return f"{source} ! {caps} ! nvvidconv ! video/x-raw,format=BGRx"


def _iterate_control_properties(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield nvarguscamerasrc's properties for the exposure and white balance `options`."""
    for name, (minimum, maximum) in {"exposure_us": (1, 10_000_000), "gain": (1, 1000)}.items():
        value = options.get(name, minimum)
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            raise FlawlineError(f"[camera] option {name} = {value!r} must be a number from {minimum} to {maximum:,}.")
    if "exposure_us" in options:
        nanoseconds = round(1000 * options["exposure_us"])
        yield f'exposuretimerange="{nanoseconds} {nanoseconds}"'
    if "exposure_us" in options or "gain" in options:  # automatic gain would undo a fixed exposure time
        gain = options.get("gain", 1)
        yield f'gainrange="{gain:g} {gain:g}" ispdigitalgainrange="1 1"'
    if "white_balance" in options:
        check_choice("[camera] option white_balance", str(options["white_balance"]), _WHITE_BALANCE_MODES)
        yield f"wbmode={_WHITE_BALANCE_MODES.index(options['white_balance'])}"
    for name, property_name in _LOCK_PROPERTIES.items():
        if not isinstance(options.get(name, False), bool):
            raise FlawlineError(f"[camera] option {name} = {options[name]!r} must be true or false.")
        if options.get(name):
            yield f"{property_name}=true"
