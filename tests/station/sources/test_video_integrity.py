"""Video files and streams that FFmpeg encodes, whole and with losses."""

import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from flawline import Frame, Gap
from flawline.station.sources.factory import open_source
from flawline.station.sources.stream_integrity import TimestampMonitor

PATTERN = "-f lavfi -i testsrc2=size=96x64:rate=25:duration=4"
AUDIO = "-f lavfi -i sine=duration=4.6"
VARIABLE_RATE = r"-vf select=lt(n\,30)+not(mod(n\,3)) -fps_mode vfr"
VP8 = "-c:v libvpx -deadline realtime"
VIDEOS = {
    "plain.mp4": "-i base.mp4 -c copy -movflags faststart",
    "trimmed.mp4": "-ss 1.3 -i base.mp4 -t 1.5 -c copy -movflags faststart",
    "trimmed.mov": "-ss 1.3 -i base.mp4 -c copy -movflags faststart",
    "fragmented.mp4": f"-i base.mp4 {AUDIO} -c:v copy -movflags frag_keyframe+empty_moov",
    "variable.mp4": f"-i base.mp4 {VARIABLE_RATE} -movflags faststart",
    "variable.mkv": f"-i base.mp4 {VARIABLE_RATE}",
    "variable.webm": f"-i base.mp4 {VARIABLE_RATE} {VP8}",
    "variable.avi": f"-i base.mp4 {VARIABLE_RATE} -c:v mjpeg",
    "variable.ts": f"-i base.mp4 {VARIABLE_RATE} -c:v libx264",
    "audio.mkv": f"-i base.mp4 {AUDIO} -c:v copy -c:a aac",
    "audio.ts": f"-i base.mp4 {AUDIO} -c:v copy",
    "plain.ts": "-i base.mp4 -c:v mpeg2video",
    "audio.m2ts": f"-i base.mp4 {AUDIO} -c:v copy",
    "audio.mpg": f"-i base.mp4 {AUDIO}",
    "audio.vob": f"-i base.mp4 {AUDIO}",
    "audio.wmv": f"-i base.mp4 {AUDIO}",
    "audio.flv": f"-i base.mp4 {AUDIO} -c:v copy",
    "copied.avi": "-i base.mp4 -c copy",
    "unfinalized.mkv": "-i base.mp4 -c copy -live 1",
}


def run_ffmpeg(arguments, directory):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the system package ffmpeg")
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", *arguments.split()], cwd=directory, check=True)


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    run_ffmpeg(f"{PATTERN} -c:v libx264 -preset veryfast -g 50 base.mp4", directory)
    for name, arguments in VIDEOS.items():
        run_ffmpeg(f"{arguments} {name}", directory)
    return directory


def read_video(path):
    return list(open_source(str(path)).read(threading.Event()))


@pytest.mark.parametrize("name", VIDEOS)
def test_video_has_no_gap_when_intact(name, video_directory):
    items = read_video(video_directory / name)
    assert {type(item) for item in items} == {Frame}
    assert len(items) > 30


@pytest.mark.parametrize("name", VIDEOS)
def test_video_ends_in_a_gap_when_truncated(name, video_directory, tmp_path):
    content = (video_directory / name).read_bytes()
    odd_length = int(0.7 * len(content)) | 1  # a transport stream that ends between two packets is a valid shorter one
    (tmp_path / name).write_bytes(content[:odd_length])
    assert "cut off" in read_video(tmp_path / name)[-1].reason


@pytest.mark.parametrize("name", ["plain.mp4", "trimmed.mov", "variable.mkv", "variable.avi", "variable.ts"])
@pytest.mark.parametrize(("start", "end"), [(0.6, 0.7), (0.8, 1.0)])
def test_video_has_a_gap_when_partly_zeroed(name, start, end, video_directory, tmp_path):
    content = np.fromfile(video_directory / name, np.uint8)
    content[int(start * len(content)) : int(end * len(content))] = 0
    content.tofile(tmp_path / name)
    assert any(isinstance(item, Gap) for item in read_video(tmp_path / name))


def split_into_frames(transport_stream):
    """Group the 188-byte packets of `transport_stream` by the video frame that they belong to."""
    frames = [[]]
    for offset in range(0, len(transport_stream), 188):
        packet = transport_stream[offset : offset + 188]
        if packet[1:3] == b"\x41\x00":  # a frame begins on the video's PID
            frames.append([])
        frames[-1].append(packet)
    return [frames[0] + frames[1], *frames[2:]]


@pytest.mark.parametrize("lost_packets", [slice(0, 0), slice(1, 2), slice(None)], ids=["none", "packet", "frame"])
def test_udp_stream_gives_gaps_from_a_loss_to_the_next_keyframe(lost_packets, tmp_path):
    encoder = "-vf noise=alls=20:allf=t -c:v libx264 -preset ultrafast -tune zerolatency -qp 20 -g 20"
    run_ffmpeg(f"-f lavfi -i testsrc2=size=64x48:rate=25:duration=10 {encoder} a.ts", tmp_path)
    frame_indices = {frame.pixels.tobytes(): index for index, frame in enumerate(read_video(tmp_path / "a.ts"))}
    frames = split_into_frames((tmp_path / "a.ts").read_bytes())
    is_lossy = bool(frames[170][lost_packets])
    del frames[170][lost_packets]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    is_done = threading.Event()

    def send_stream():
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            time.sleep(0.3)
            for packets in filter(None, frames):
                sender.sendto(b"".join(packets), address)
                if is_done.wait(0.004):
                    return

    sender_thread = threading.Thread(target=send_stream)
    sender_thread.start()
    indices = []
    gap_frame_count = 0
    source = open_source(f"udp://127.0.0.1:{address[1]}?localaddr=127.0.0.1&buffer_size=1000000")
    with closing(source.read(is_done)) as items:
        while not indices or indices[-1] < 200:
            item = next(items)
            if isinstance(item, Frame):
                indices.append(frame_indices[item.pixels.tobytes()])  # so each is exactly as it was encoded
            else:
                assert item.frames, item.reason
                gap_frame_count += item.frames
    is_done.set()
    sender_thread.join()
    missing = set(range(indices[0], 201)) - set(indices)
    assert len(missing) == gap_frame_count
    assert missing - {169} == (set(range(170, 180)) if is_lossy else set())


def count_lost_frames(timestamps, nominal_fps):
    monitor = TimestampMonitor(nominal_fps)
    return [gap.frames for timestamp in timestamps if (gap := monitor.find_gap(timestamp))]


@pytest.mark.parametrize("nominal_fps", [None, 25, 50, 12])
def test_timestamp_monitor_counts_lost_frames_whatever_rate_is_declared(nominal_fps):
    timestamps = np.delete(40.0 * np.arange(100), [20, 50, 51, 52])
    assert count_lost_frames(timestamps, nominal_fps) == [1, 3]


def test_timestamp_monitor_counts_frequent_losses():
    assert count_lost_frames(np.delete(40.0 * np.arange(100), range(2, 99, 3)), 25) == [1] * 33


def test_timestamp_monitor_tolerates_jitter_and_missing_timestamps():
    timestamps = 40.0 * np.arange(5000) + np.random.default_rng(0).uniform(-12, 12, 5000)
    assert count_lost_frames(timestamps, 25) == []
    assert count_lost_frames([0.0] * 100, 25) == []


def test_timestamp_monitor_reports_a_clock_that_restarts():
    assert count_lost_frames([*range(0, 800, 40), *range(0, 800, 40)], 25) == [0]
