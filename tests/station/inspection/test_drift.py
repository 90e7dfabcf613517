import itertools

import cv2
import pytest

from flawline import Frame
from flawline.station.inspection import drift
from tests.support.station import (
    inspect_frames,
    make_frame,
)


@pytest.mark.parametrize(
    ("change", "alarms"),
    [
        (make_frame, set()),
        (lambda: make_frame() - 35, {"brightness"}),
        (lambda: cv2.blur(make_frame(), (3, 3)), {"focus"}),
        (lambda: make_frame((20, 20, 21, 21)), {"reject rate"}),
    ],
)
def test_drift_monitor_alarms_until_reset(change, alarms, monkeypatch):
    monkeypatch.setattr(drift, "_SAMPLE_INTERVAL_SECONDS", 0)
    frames = itertools.chain((make_frame() for _ in range(200)), (change() for _ in range(200)))
    station = inspect_frames(map(Frame, frames), "metrics.port = 0")
    assert set(station.status.alarms) == alarms
    station.drift_monitor.reset_reference()
    assert not station.status.alarms
