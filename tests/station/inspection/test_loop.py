import itertools
import json
import signal
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import pytest

from flawline import Detector
from flawline.station.settings import StationSettings
from flawline.station.sources.factory import open_source
from flawline.station.sources.opencv_config import CaptureConfig
from flawline.station.sources.opencv_source import OpenCVSource
from flawline.station.station import Station
from tests.support.factories import assert_same_detections, read_video, write_video
from tests.support.station import CollectingOutput, start_process


def inspect_source(source, detector=None, collector=None, stop=None, threshold=0.02, **camera):
    collector = collector or CollectingOutput()
    detector = detector or Detector("neu-det", threshold=0.02, pipelined=True)
    station = Station(detector, source, StationSettings(camera=camera), threshold=threshold).open(lambda: [collector])
    totals = station.run(stop or threading.Event())
    assert totals["captured"] == totals["inspected"] + totals["skipped"] == sum(totals["verdicts"].values())
    assert [r.frame_index for r in collector.results if r.frame_index is not None] == list(range(totals["captured"]))
    return totals, collector.results


def test_loop_loses_no_video_frame_with_a_slow_output(frames, tmp_path):
    video = write_video(tmp_path / "line.avi", frames * 5)
    detector = Detector("neu-det", threshold=0.02, pipelined=True)
    totals, results = inspect_source(open_source(str(video)), detector, CollectingOutput(lambda _: time.sleep(0.003)))
    assert (totals["inspected"], totals["skipped"], totals["gaps"]) == (60, 0, 0)
    for result, frame in zip(results, read_video(video), strict=True):
        fault = detector.check_frame(frame)
        if fault and not (fault.is_marginal and len(detector(frame))):  # a defect in a marginal frame is a REJECT
            assert (result.verdict, result.reason_code) == ("FAULT", fault.reason_code)
        else:
            assert_same_detections(result.found, detector(frame))
            assert result.verdict == ("REJECT" if len(result.found) else "PASS")
    assert totals["verdicts"].get("FAULT", 0) < 30


def test_loop_faults_a_truncated_video(frames, tmp_path):
    video = write_video(tmp_path / "line.avi", frames * 5)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    _, results = inspect_source(open_source(str(video)))
    assert results[-1].verdict == "FAULT"
    assert "of its 60 frames" in results[-1].reason


def test_loop_reports_damaged_frames_and_continues(frames, tmp_path):
    video = write_video(tmp_path / "line.avi", frames * 25)
    content = bytearray(video.read_bytes())
    content[len(content) // 2 : len(content) // 2 + len(content) // 100] = bytes(len(content) // 100)
    video.write_bytes(content)
    totals, _ = inspect_source(open_source(str(video)))
    assert 290 < totals["inspected"] < 300
    assert totals["gaps"]


def test_loop_recovers_from_100_failed_reads(frames, monkeypatch):
    detector = Detector("neu-det", pipelined=True)
    valid_frames = [frame for frame in frames if not detector.check_frame(frame)]
    generator = np.random.default_rng(0)
    # With sensor noise in the lowest bit, since an exact cycle would be stale.
    images = (
        frame ^ generator.integers(0, 2, (*frame.shape[:2], 1), np.uint8) for frame in itertools.cycle(valid_frames)
    )

    class FailingCapture:
        def __init__(self):
            self._reads = iter([(True, next(images)), (False, np.zeros_like(frames[0]))])

        def read(self):
            return next(self._reads)

        def isOpened(self):
            return True

        def get(self, property_id):
            return 0

        def release(self):
            pass

    monkeypatch.setattr(CaptureConfig, "open", lambda self: FailingCapture())
    monkeypatch.setattr("flawline.station.sources.opencv_source._RECONNECT_INTERVAL_SECONDS", 0.002)
    stop = threading.Event()
    collector = CollectingOutput(lambda _: sum(r.frame_index is None for r in collector.results) >= 100 and stop.set())
    totals, results = inspect_source(
        OpenCVSource(CaptureConfig(0, 0, True, ""), "camera"),
        detector,
        collector=collector,
        stop=stop,
        backlog_seconds=30,
        deadline_seconds=30,
    )
    assert totals["gaps"] >= 100
    assert totals["captured"] >= 100
    assert {result.verdict for result in results if result.frame_index is None} == {"FAULT"}
    assert {result.verdict for result in results if result.pixels is not None} <= {"PASS", "REJECT"}
    assert totals["inspected"] >= 100


def test_run_ends_on_sigterm_with_a_hung_camera(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import time, flawline\nclass Hanging(flawline.Source):\n  live = True\n  def read(self, _): time.sleep(999)"
    )
    (tmp_path / "s.toml").write_text("camera.deadline_seconds = 0.1")
    command = ["run", "neu-det", "--source", "plugin.py:Hanging", "--station", "s.toml", "--json"]
    with start_process(sys.executable, "-m", "flawline", *command, cwd=tmp_path, stdout=subprocess.PIPE) as station:
        assert json.loads(station.stdout.readline())["verdict"] == "FAULT"
        station.terminate()
        assert json.loads(station.communicate(timeout=30)[0].splitlines()[-1])["captured"] == 0
    assert station.returncode == 0


def test_loop_faults_blank_unreadable_and_unsupported_frames(frames, tmp_path):
    images = {"1.png": frames[0], "2.png": np.zeros((99, 99), np.uint8), "10.png": np.ones((9, 9), np.uint16)}
    for name, image in images.items():
        cv2.imwrite(str(tmp_path / name), image)
    (tmp_path / "3.png").write_text("not an image")
    detector = Detector("neu-det", "onnxruntime")
    _, results = inspect_source(open_source(str(tmp_path)), detector, threshold=1)
    assert [result.verdict for result in results] == ["PASS", "FAULT", "FAULT", "FAULT"]

    detector.backend.wait_for_output = lambda slot: np.full((196, 10), np.nan, np.float32)
    assert "Inference failed" in inspect_source(open_source(str(tmp_path / "1.png")), detector)[1][0].reason


def test_loop_raises_an_output_error_for_a_file_source(frames, tmp_path):
    def raise_disk_full(result):
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        inspect_source(
            open_source(str(write_video(tmp_path / "line.avi", frames * 5))),
            collector=CollectingOutput(raise_disk_full),
        )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_ends_on_signal_with_totals_and_a_complete_video(number, frames, tmp_path):
    video = write_video(tmp_path / "line.avi", frames * 300)
    command = ["run", "neu-det", "--source", video, "--json", "--save", tmp_path / "out.mp4"]
    with subprocess.Popen([sys.executable, "-m", "flawline", *command], stdout=subprocess.PIPE, text=True) as station:
        lines = [station.stdout.readline()]
        station.send_signal(number)
        lines += station.stdout.readlines()
    totals = json.loads(lines[-1])
    assert station.returncode == 0
    assert 0 < totals["captured"] == totals["inspected"] == len(lines) - 1 < 3600
    assert len(read_video(tmp_path / "out.mp4")) == totals["inspected"]


def test_stop_on_signal_ignores_a_duplicate_and_exits_on_a_later_signal():
    code = """if True:
        import signal, time
        from flawline.cli.common import stop_on_signal
        with stop_on_signal() as stop:
            for pause in (0, 0, 1.1):
                time.sleep(pause)
                signal.raise_signal(signal.SIGTERM)
                print(stop.is_set(), flush=True)
    """
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (ended.stdout.split(), ended.returncode) == (["True", "True"], -signal.SIGTERM)
