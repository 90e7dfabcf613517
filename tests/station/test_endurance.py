"""Soak tests. The command, the network, FFmpeg and the connections are real; the frames are synthetic."""

import gc
import itertools
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from flawline import Gap
from flawline.imaging.synthetic import generate_synthetic_frames
from tests.support.simulation import SimulatedStation
from tests.support.soak import select_by_soak_mode
from tests.support.station import DEFECT_BOX, make_frame, start_process

FRAME_COUNT, RECONNECT_COUNT = select_by_soak_mode((1500, 5), (1_000_000, 500))
STATION_TOML = """
line = { position = "frames", mm_per_pixel = 1 }
archive.max_mb = 16
modbus.port = 0
metrics.port = 0
page.port = 0
outputs = [{ use = "stalled.py:Stalled" }]
"""
# The short form ends before the output's queue is full. It keeps no images there, so that memory can be checked.
STALLED_PLUGIN = f"""
import threading, flawline
class Stalled(flawline.Output):
    def write(self, result): threading.Event().wait()
    def needs_image(self, result): return {select_by_soak_mode(False, True)}
"""
MAX_FRAMES_IN_FLIGHT = (
    100  # frames that the camera may send before their results come, so that it goes as fast as the station
)


def serve_mjpeg(listener, frame_slots):
    """Serve Motion JPEG over HTTP, as low-cost network cameras do, and disconnect periodically."""
    images = (cv2.imencode(".jpg", frame)[1].tobytes() for frame in generate_synthetic_frames(50, 64, 64))
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
    parts = itertools.cycle([part % (len(image), image) for image in images])
    for _ in range(RECONNECT_COUNT + 1):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
            for _ in range(FRAME_COUNT // RECONNECT_COUNT):
                frame_slots.acquire()
                connection.sendall(next(parts))
    listener.close()


def measure_resources(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    memory, threads = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "Threads"))
    return memory / 1024, threads, len(list(Path(f"/proc/{pid}/fd").iterdir()))


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_run_accounts_for_every_frame_and_leaks_no_resources(v1_fixture_directory):
    (v1_fixture_directory / "shift.toml").write_text(STATION_TOML)
    (v1_fixture_directory / "stalled.py").write_text(STALLED_PLUGIN)
    listener = socket.create_server(("127.0.0.1", 0))
    frame_slots = threading.Semaphore(MAX_FRAMES_IN_FLIGHT)
    frames_per_connection = FRAME_COUNT // RECONNECT_COUNT
    threading.Thread(target=serve_mjpeg, args=(listener, frame_slots), daemon=True).start()
    command = ["run", "run/export/fp32.onnx", "--source", f"http://127.0.0.1:{listener.getsockname()[1]}/line"]
    command += ["--station", "shift.toml", "--json"]
    pipes = {"cwd": v1_fixture_directory, "stdout": subprocess.PIPE, "stderr": (v1_fixture_directory / "log").open("w")}
    counts = Counter()
    resource_samples = []
    start = time.monotonic()
    with start_process(sys.executable, "-m", "flawline", *command, **pipes) as station:
        (kill_timer := threading.Timer(select_by_soak_mode(120, 3600), station.kill)).start()
        for line in map(json.loads, station.stdout):
            if "captured" in line:
                break
            assert line["id"] == counts.total() + 1
            assert line["frame"] == (counts["frame"] if line["kind"] == "frame" else None)
            counts[line["kind"]] += 1
            if line["kind"] == "frame":
                frame_slots.release()
                if counts["frame"] % frames_per_connection == frames_per_connection // 2:
                    resource_samples.append(measure_resources(station.pid))
                if counts["frame"] == FRAME_COUNT + frames_per_connection:
                    station.terminate()
        assert station.wait() == 0
    kill_timer.cancel()

    assert (
        line["captured"]
        == line["inspected"] + line["skipped"]
        == counts["frame"]
        == FRAME_COUNT + frames_per_connection
    )
    assert line["gaps"] == counts["gap"] >= RECONNECT_COUNT
    assert line["missed"]["Stalled"] == counts.total()
    warm_samples = np.array(resource_samples[max(len(resource_samples) // 10, 1) :])
    print(f"{line} in {time.monotonic() - start:.0f} s")
    print(f"MB, threads and handles after warm-up: first {warm_samples[0]}, last {warm_samples[-1]}")
    print(f"Maximum: {warm_samples.max(0)}")
    # A map or the archive holds a file for a moment.
    assert (warm_samples[-2:, 1:].min(axis=0) <= warm_samples[:2, 1:].max(axis=0)).all()
    assert warm_samples[:, 0].max() <= 1.05 * warm_samples[0, 0]


@pytest.mark.parametrize("triggered", [False, True])
def test_state_machines_keep_no_objects_from_past_parts_results_or_clients(triggered):
    toml = 'line = { position = "frames", mm_per_pixel = 1 }\nrules.classes.scratch.per_metre = 1'
    station = SimulatedStation(f"{toml}\nmodbus.triggered = {str(triggered).lower()}")
    plc = station.connect_client()
    station.connect_client()  # never reads
    object_counts = []
    for part_id in range(601):
        temporary_client = station.connect_client()
        plc.write_trigger(part_id, 1)
        station.run_tick(make_frame(DEFECT_BOX), Gap("lost", frames=1), make_frame())
        plc.write_trigger(part_id, 0)
        plc.take_result()
        temporary_client.read_result()
        temporary_client.disconnect()
        station.results.clear()
        if part_id in (300, 600):
            gc.collect()
            object_counts.append(len(gc.get_objects()))
    assert object_counts[1] - object_counts[0] < 100  # a leak of one object for each part would add 300
