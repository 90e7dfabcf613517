"""Measures latency from frame to detections, and holds the function behind `flawline bench`."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from flawline.artifacts.device_profile import add_to_profile
from flawline.data.run_dataset import list_val_images
from flawline.imaging.images import list_images, read_image
from flawline.imaging.synthetic import generate_synthetic_frames
from flawline.imaging.tone_mapping import to_uint16
from flawline.inference.detector import Detector
from flawline.utils.statistics import subsample_evenly
from flawline.utils.system_info import describe_cpu, read_peak_memory_mb

K = TypeVar("K")
FrameCallable = Callable[[np.ndarray], object]

MIN_CALL_COUNT = 10
_WARMUP_DURATION_SECONDS = 0.3
_MAX_FRAME_COUNT = 32
_MIN_SPEEDUP = 1.03


def benchmark_model(
    model: str | Path,
    *,
    backend: str = "auto",
    images: str | Path | None = None,
    seconds: float = 3.0,
    save_profile: str | Path | None = None,
) -> dict[str, Any]:
    """Time `model` on `backend` for `seconds`, and return its frame rate, latencies (ms), cost and peak memory (MB).

    The frames come from the directory `images`, or else the run's val images, or else are synthetic. The result is
    added to the device profile at `save_profile`, if that is given.
    """
    detector = Detector(model, backend)
    paths = list_images(Path(images)) if images else list_val_images(str(model))
    if paths:
        frames = [read_image(path) for path in subsample_evenly(paths, _MAX_FRAME_COUNT)]
        frame_origin = "the given" if images else "val"
    else:
        spec = detector.info.input
        frames = generate_synthetic_frames(_MAX_FRAME_COUNT, *spec.frame_size)
        if spec.intensity:
            frames = [to_uint16(frame[..., 0], spec.intensity) for frame in frames]
        frame_origin = "synthetic"
    result = benchmark_detector(detector, frames, seconds) | {"frames": frame_origin}
    if save_profile:
        add_to_profile(Path(save_profile), result)
    return result


def benchmark_detector(detector: Detector, frames: Sequence[np.ndarray], seconds: float) -> dict[str, Any]:
    """Warm `detector` up, time it on `frames` for `seconds`, and return the measurements of `benchmark_model`."""
    measure_latencies(detector, frames, _WARMUP_DURATION_SECONDS)
    latencies_ms = measure_latencies(detector, frames, seconds)
    info = detector.info
    backend = detector.backend
    return {
        "fps": round(1000 / float(latencies_ms.mean()), 1),
        "latency_ms": compute_percentiles(latencies_ms),
        "stages_ms": _measure_stage_latencies(detector, frames, max(len(latencies_ms) // 4, MIN_CALL_COUNT)),
        "gflops": info.gflops,
        "params": info.params,
        "backend": backend.name,
        "precision": backend.precision,
        "target": info.target,
        "input_size": [info.input.height, info.input.width],
        "frame_size": list(frames[0].shape[:2]),
        "frames_timed": len(latencies_ms),
        "peak_memory_mb": read_peak_memory_mb(),
        "hardware": "; ".join(filter(None, (backend.gpu_name, describe_cpu()))),
    }


def _measure_stage_latencies(detector: Detector, frames: Sequence[np.ndarray], call_count: int) -> dict[str, float]:
    """Return the median latency (ms) of each stage of `detector`, over `call_count` calls on `frames`."""
    timestamps = []
    for frame in itertools.islice(itertools.cycle(frames), call_count):
        start_time = time.perf_counter()
        slot, transform = detector.preprocess(frame)
        preprocess_end_time = time.perf_counter()
        candidates = detector.backend.run_inference(slot)
        network_end_time = time.perf_counter()
        detector.postprocess(slot, candidates, transform)
        timestamps.append((start_time, preprocess_end_time, network_end_time, time.perf_counter()))
    medians_ms = np.median(1000 * np.diff(timestamps), axis=0).round(4).tolist()
    return dict(zip(("preprocess", "network", "postprocess"), medians_ms, strict=True))


def measure_latencies(
    call: FrameCallable, frames: Sequence[np.ndarray], seconds: float, min_call_count: int = MIN_CALL_COUNT
) -> np.ndarray:
    """Return the latency (ms) of each `call` on `frames` in a cycle, for `seconds` and at least `min_call_count`."""
    timestamps = [time.perf_counter()]
    for frame in itertools.cycle(frames):
        call(frame)
        timestamps.append(time.perf_counter())
        if timestamps[-1] - timestamps[0] > seconds and len(timestamps) > min_call_count:
            break
    return 1000 * np.diff(timestamps)


def compute_percentiles(latencies_ms: np.ndarray) -> dict[str, float]:
    """Return the `p50` and `p99` of `latencies_ms`."""
    return {f"p{rank}": round(float(np.percentile(latencies_ms, rank)), 4) for rank in (50, 99)}


def measure_interleaved_latencies(
    calls: Mapping[K, FrameCallable], frames: Sequence[np.ndarray], seconds: float, rounds: int = 10
) -> dict[K, list[np.ndarray]]:
    """Time `calls` on `frames` round-robin, for `seconds` in total. Return each one's latencies (ms) in each round.

    Interleaving them over `rounds` makes the machine's load affect all equally. An extra first round, and each turn's
    first call, only warm the caches and are discarded.
    """
    latencies: dict[K, list[np.ndarray]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            latencies[name].append(measure_latencies(call, frames, seconds / rounds / len(calls), min_call_count=2)[1:])
    return {name: round_latencies[1:] for name, round_latencies in latencies.items()}


def measure_median_latency(
    calls: Mapping[K, FrameCallable], frames: Sequence[np.ndarray], seconds: float, rounds: int = 10
) -> dict[K, float]:
    """Return the median latency (ms) of each of `calls`. The parameters are `measure_interleaved_latencies`'s."""
    latencies = measure_interleaved_latencies(calls, frames, seconds, rounds)
    return {name: round(float(np.median(np.concatenate(values))), 4) for name, values in latencies.items()}


def compute_speedup(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float | None:
    """Return the median ratio of each round's latencies `before` to those `after`.

    Returns None if the speedup is within noise: below 3%, or absent in more than 15% of the rounds.
    """
    ratios = [np.median(slow) / np.median(fast) for slow, fast in zip(before, after, strict=True)]
    speedup = float(np.median(ratios))
    if speedup >= _MIN_SPEEDUP and np.percentile(ratios, 15) > 1:
        return round(speedup, 2)
    return None
