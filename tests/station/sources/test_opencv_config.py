import sys

import cv2
import pytest

from flawline.station.sources import opencv_config
from flawline.utils.redaction import redact_credentials


@pytest.mark.parametrize(
    ("text", "location", "api"),
    [
        ("1", "1", cv2.CAP_V4L2),
        ("/dev/video2", "/dev/video2", cv2.CAP_V4L2),
        ("csi:1", "nvarguscamerasrc sensor-id=1 ! ", cv2.CAP_GSTREAMER),
        (
            'v4l2src ! appsink name=a caps="video/x-raw, format=NV12"',
            "v4l2src ! videoconvert ! video/x-raw,format=BGR ! appsink max",
            cv2.CAP_GSTREAMER,
        ),
        ("rtsp://user:pa!ss@127.0.0.1/line", "rtsp://user:pa!ss@", cv2.CAP_FFMPEG),
    ],
)
def test_parse_source_recognizes_live_cameras(text, location, api, monkeypatch):
    monkeypatch.setattr(opencv_config, "has_gstreamer", lambda: True)
    monkeypatch.setattr(sys, "platform", "linux")
    config = opencv_config.parse_source(text)
    assert str(config.location).startswith(location)
    assert '"' not in str(config.location)
    assert (config.api, config.live) == (api, True)


def test_parse_source_requests_largest_or_given_size(monkeypatch):
    monkeypatch.setattr(opencv_config, "has_gstreamer", lambda: True)
    mode = {"width": 1280, "height": 720, "fps": 60}
    assert dict(opencv_config.parse_source("0").optional_properties)[cv2.CAP_PROP_FRAME_WIDTH] > 8000
    assert dict(opencv_config.parse_source("0", mode=mode).optional_properties)[cv2.CAP_PROP_FRAME_HEIGHT] == 720
    assert "NV12,width=1280,height=720,framerate=60/1 !" in opencv_config.parse_source("csi:0", mode=mode).location


@pytest.mark.parametrize(
    "text",
    [
        "rtsp://a:my secret@h/x",
        "a:secret@h/x",
        "http://h/v?user=a&password=secret",
        'rtspsrc user-pw="a secret" ! fakesink',
    ],
)
def test_redact_credentials_hides_source_passwords(text):
    assert "secret" not in redact_credentials(text)
