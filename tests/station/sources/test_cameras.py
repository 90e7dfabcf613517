"""USB and CSI cameras, on fakes of OpenCV's capture and of the V4L2 driver."""

import fcntl
import itertools
import os
import struct
import sys
import threading
from contextlib import closing

import cv2
import numpy as np
import pytest

from flawline import FlawlineError, Frame, Gap
from flawline.station.sources import opencv_config
from flawline.station.sources.factory import open_source
from flawline.utils import system_info
from tests.support.annotations import write_files

IMX219 = [(3280, 2464, 21), (3280, 1848, 28), (1920, 1080, 30), (1640, 1232, 30), (1280, 720, 60)]
IMAGES = list(np.random.default_rng(0).integers(0, 256, (12, 48, 64, 3), np.uint8))


class FakeCapture:
    """Gives `images` at `timestamps` in ms. Like OpenCV, it accepts any pixel format and keeps `pixel_format`."""

    def __init__(self, images, timestamps, pixel_format):
        self.locations = []
        self.settings = {}
        self._reads = zip(images, timestamps, strict=False)
        self._properties = {cv2.CAP_PROP_FOURCC: cv2.VideoWriter.fourcc(*pixel_format), cv2.CAP_PROP_FPS: 25}

    def open(self, location, *_):
        self.locations.append(location)
        self._is_open = True
        return self

    def isOpened(self):
        return self._is_open

    def release(self):
        self._is_open = False

    def set(self, name, value):
        self.settings[name] = value
        return True

    def get(self, name):
        return self._properties.get(name, 0)

    def read(self):
        image, self._properties[cv2.CAP_PROP_POS_MSEC] = next(self._reads, (None, 0))
        return image is not None, image


@pytest.fixture
def connect_camera(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opencv_config, "has_gstreamer", lambda: True)
    monkeypatch.setattr(system_info, "SYSTEM_ROOT", tmp_path)
    monkeypatch.setenv("DISPLAY", "localhost:10.0")

    def connect(images=IMAGES, timestamps=range(0, 4000, 40), pixel_format="YUYV", sensor_modes=()):
        def ioctl(_, request, query):
            fields = list(struct.unpack(f"{len(query) // 4}I", query))
            command = request & 0xFF
            entries = {
                2: [{11: 0x30314752}],
                74: [{2: 1, 3: width, 4: height} for width, height, _ in sensor_modes],
                75: [{4: 1, 5: 1, 6: fps} for *size, fps in sensor_modes if size == fields[2:4]],
            }[command]
            if fields[0] >= len(entries):
                raise OSError(22, "Invalid argument")
            answer = [entries[fields[0]].get(index, value) for index, value in enumerate(fields)]
            return struct.pack(f"{len(answer)}I", *answer)

        write_files(tmp_path, {"sys/class/video4linux/video0/name": "vi-output, imx219 9-0010", "dev/video0": ""})
        monkeypatch.setattr(fcntl, "ioctl", ioctl)
        capture = FakeCapture(images, timestamps, pixel_format)
        monkeypatch.setattr(cv2, "VideoCapture", capture.open)
        return capture

    return connect


def read_reason_codes(source, count):
    """Return None for a frame, and the reason code for a gap."""
    with closing(source.read(threading.Event())) as items:
        return [item.reason_code if isinstance(item, Gap) else None for item in itertools.islice(items, count)]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [640, 480, 30]), ({"fps": 60, "width": 1280, "height": 720}, [1280, 720, 60])]
)
def test_usb_camera_is_asked_for_the_training_size_and_then_a_rate(options, expected, connect_camera):
    capture = connect_camera()
    open_source("0", options=options, frame_size=(640, 480))
    mode = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS)
    assert [value for name, value in capture.settings.items() if name in mode] == expected


def test_usb_camera_without_y16_is_refused(connect_camera):
    connect_camera(pixel_format="Y16 ")
    assert open_source("0", sixteen_bits=True).live
    connect_camera(pixel_format="YUYV")
    with pytest.raises(FlawlineError, match="that it offers Y16"):
        open_source("0", sixteen_bits=True)


def test_usb_camera_reports_a_short_transfer(connect_camera):
    short = np.concatenate([IMAGES[2][:30], IMAGES[0][30:]])
    connect_camera([IMAGES[0], IMAGES[1], short, IMAGES[3]])
    assert read_reason_codes(open_source("0"), 4) == [None, None, "frame_damaged", None]


@pytest.mark.parametrize("last_rows", [[IMAGES[0][-1]] * 4, [255, 0, 255, 0]], ids=["constant", "flat"])
def test_usb_camera_accepts_a_last_row_that_recurs_by_itself(last_rows, connect_camera):
    images = np.array(IMAGES[:4])
    for image, row in zip(images, last_rows, strict=True):
        image[-1] = row
    connect_camera(images)
    assert read_reason_codes(open_source("0"), 4) == [None] * 4


def test_usb_camera_decodes_motion_jpeg_strictly(connect_camera):
    jpeg = cv2.imencode(".jpg", IMAGES[0])[1].reshape(1, -1)
    capture = connect_camera([jpeg, jpeg[:, :-2], jpeg[:, :2000]], pixel_format="MJPG")
    with closing(open_source("0").read(threading.Event())) as items:
        complete, unterminated, truncated = itertools.islice(items, 3)
    assert capture.settings[cv2.CAP_PROP_CONVERT_RGB] == 0
    np.testing.assert_array_equal(complete.pixels, cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    np.testing.assert_array_equal(unterminated.pixels, complete.pixels)
    assert truncated.reason_code == "frame_damaged"


def test_usb_camera_reports_a_dropped_frame(connect_camera):
    connect_camera(timestamps=[0, 40, 80, 160, 200])
    assert read_reason_codes(open_source("0"), 6) == [None, None, None, "frame_lost", None, None]


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([0, 40, 80, 200, 200, 200, 240, 280], [Frame] * 8),
        ([0, 40, 80, 200, 240, 280, 320], [Frame] * 3 + [2] + [Frame] * 4),
        ([0, 40, 80, 200, 200, 240, 280], [Frame] * 3 + [1] + [Frame] * 4),
    ],
    ids=["backlog", "loss", "both"],
)
def test_csi_camera_tells_a_backlog_from_a_loss(timestamps, expected, connect_camera):
    connect_camera(timestamps=timestamps)
    with closing(open_source("csi:0").read(threading.Event())) as items:
        assert [item.frames if isinstance(item, Gap) else Frame for item in itertools.islice(items, 8)] == expected


@pytest.mark.parametrize(
    ("sensor_modes", "options", "frame_size", "expected"),
    [
        (IMX219, {}, None, (3280, 2464, 21)),
        (IMX219, {}, (1920, 1080), (1920, 1080, 30)),
        (IMX219, {}, (640, 480), (640, 480, 30)),
        (IMX219, {}, (200, 200), (1280, 720, 30)),
        (IMX219, {}, (4096, 256), (3280, 2464, 21)),
        (IMX219, {"width": 3280, "height": 2464}, (640, 480), (3280, 2464, 21)),
        (IMX219, {"fps": 60}, None, (1280, 720, 60)),
        ([(4608, 2592, 14)], {}, (1920, 1080), (1920, 1080, 14)),
        ([], {}, (640, 480), (640, 480, 30)),
    ],
)
def test_csi_camera_is_asked_for_a_mode_that_it_has(sensor_modes, options, frame_size, expected, connect_camera, capfd):
    capture = connect_camera(sensor_modes=sensor_modes)
    open_source("csi:0", options=options, frame_size=frame_size)
    assert "width={},height={},framerate={}/1".format(*expected) in capture.locations[0]
    assert "The camera gives" in capfd.readouterr().err
    assert "DISPLAY" not in os.environ


def test_csi_camera_fixes_exposure_and_white_balance(connect_camera):
    capture = connect_camera()
    open_source("csi:0", options={"exposure_us": 2000, "white_balance": "daylight", "lock_exposure": True})
    expected = 'exposuretimerange="2000000 2000000" gainrange="1 1" ispdigitalgainrange="1 1" wbmode=5 aelock=true !'
    assert expected in capture.locations[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 3280, "height": 2464, "fps": 30}, "It offers 3280×2464 at 21 FPS"),
        ({"gain": "1 ! fakesink"}, "must be a number"),
        ({"white_balance": "dayligt"}, "Did you mean 'daylight'"),
        ({"lock_exposure": "no"}, "true or false"),
    ],
)
def test_csi_camera_refuses_invalid_options(options, message, connect_camera):
    connect_camera(sensor_modes=IMX219)
    with pytest.raises(FlawlineError, match=message):
        open_source("csi:0", options=options)


def test_csi_camera_without_frames_fails_at_once(connect_camera):
    connect_camera(images=[])
    with pytest.raises(FlawlineError, match=r"flawline doctor.*jetson-io\.py"):
        open_source("csi:0")


def test_video_backs_off_between_reconnections(connect_camera):
    connect_camera(images=IMAGES[:1])
    delays = []
    stop = threading.Event()
    stop.wait = lambda delay: delays.append(delay) or len(delays) == 7
    list(open_source("csi:0").read(stop))
    assert delays == [0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
