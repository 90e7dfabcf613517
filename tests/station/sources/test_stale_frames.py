"""Cameras that deliver old pixels. The frames are synthetic."""

import itertools

import cv2
import numpy as np
import pytest

from flawline import Frame
from flawline.station.sources.replay import ReplaySource
from flawline.station.sources.stale_frames import HISTORY_LENGTH, StaleFrameDetector
from tests.support.station import FakeCamera, FakeFileSource, inspect_frames, make_frame, run_station

SHAPES = [(200, 200), (480, 640, 3), (256, 4096)]


def check_frames(frames):
    return list(map(StaleFrameDetector().check_frame, frames))


def draw_clock(frame, index):
    frame = cv2.rectangle(frame.copy(), (0, 0), (150, 20), (0, 0, 0), cv2.FILLED)
    return cv2.putText(
        frame, f"12:00:{index * 0.137:06.3f}", (2, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 2
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("buffer_count", [1, 2, 4, HISTORY_LENGTH])
@pytest.mark.parametrize("has_clock", [False, True])
def test_detector_flags_a_ring_of_stale_buffers(shape, buffer_count, has_clock):
    buffers = [make_frame(shape=shape) for _ in range(buffer_count)]
    frames = [draw_clock(frame, index) if has_clock else frame for index, frame in enumerate(buffers * 3)]
    assert check_frames(frames) == [False] * buffer_count + [True] * 2 * buffer_count


@pytest.mark.parametrize("noise_sigma", [0.2, 1, 4])
@pytest.mark.parametrize("visible_size", [200, 40, 10])
def test_detector_accepts_a_live_still_scene_on_a_clipped_background(noise_sigma, visible_size):
    generator = np.random.default_rng(0)
    scene = np.full((200, 200), 300.0)
    scene[-visible_size:, -visible_size:] = generator.uniform(80, 120, (visible_size, visible_size))
    frames = [generator.normal(scene, noise_sigma).clip(0, 255).astype(np.uint8) for _ in range(12)]
    assert check_frames([*frames, frames[-2]]) == [False] * 12 + [True]


def test_station_faults_on_two_buffers_in_turn():
    with run_station(camera := FakeCamera()) as station:
        camera.push_items(*map(Frame, itertools.islice(itertools.cycle([make_frame(), make_frame()]), 5)))
    assert [result.reason_code for result in station.results] == [None, None, *["stale_frame"] * 3]


def test_station_accepts_a_replayed_recording_that_repeats():
    frames = [Frame(make_frame()), Frame(make_frame())] * 3
    assert inspect_frames(ReplaySource(lambda: FakeFileSource(frames), fps=1000, repeat=False)).verdicts == ["PASS"] * 6
