"""Times Flawline and the baselines round-robin, so that other load on the machine affects all equally."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from baselines import BaselineProcess

from flawline import Detector
from flawline.imaging.images import list_images
from flawline.utils.progress import show_progress
from flawline.utils.statistics import subsample_evenly
from flawline.utils.system_info import describe_cpu

SETTLE_DELAY_SECONDS = 0.2  # lets the previous configuration's threads stop spinning


def subsample_image_paths(source: Path | Sequence[Path], count: int = 40) -> list[str]:
    """Return up to `count` absolute paths, evenly spread over the directory or list `source`."""
    paths = list_images(source) if isinstance(source, Path) else source
    return [str(path.absolute()) for path in subsample_evenly(paths, count)]


class InterleavedTiming:
    """Latencies of `detector` and `baselines` on the images at `paths`, in ms: the total, and outside the network."""

    def __init__(self, title: str, detector: Detector, paths: list[str], baselines: dict[str, BaselineProcess]) -> None:
        self.title = title
        self.detector = detector
        self.paths = paths
        self.baselines = baselines
        self.flawline_name = f"flawline {detector.backend}"
        self._frames = [cv2.imread(path) for path in paths]
        self._times = defaultdict(list)

    def run_round(self) -> None:
        """Time each configuration once on all images."""
        timers = {self.flawline_name: self._time_flawline}
        timers |= {name: baseline.send_request for name, baseline in self.baselines.items()}
        for name, measure in timers.items():
            time.sleep(SETTLE_DELAY_SECONDS)
            self._times[name].append(measure())

    def _time_flawline(self) -> list[tuple[float, float]]:
        """Return each frame's total latency and its latency outside the network, in ms."""
        backend = self.detector.backend
        run_inference = backend.run_inference
        network_times = []
        times = []

        def run_and_time(slot: int) -> np.ndarray:
            """Run the network on `slot`, and append its duration to `network_times`."""
            start = time.perf_counter()
            candidates = run_inference(slot)
            network_times.append(time.perf_counter() - start)
            return candidates

        backend.run_inference = run_and_time
        for frame in self._frames:
            network_times.clear()
            start = time.perf_counter()
            self.detector(frame)
            total = time.perf_counter() - start
            times.append((1000 * total, 1000 * (total - sum(network_times))))
        backend.run_inference = run_inference
        return times

    def get_median_ms(self, name: str) -> float:
        """Return the median total latency of the configuration `name`."""
        return float(np.median(np.array(self._times[name])[..., 0]))

    def get_fastest_baseline(self, model: str = "") -> str:
        """Return the name of the fastest baseline configuration that starts with `model`."""
        return min((name for name in self.baselines if name.startswith(model)), key=self.get_median_ms)

    def print_table(self) -> None:
        """Print the latencies and their ratios as a Markdown table."""
        version = next(iter(self.baselines.values())).first_response["version"]
        print(f"\n{self.title} at {self.detector.info.input}, {len(self.paths)} images a round; {version}\n")
        print("| Configuration | p50, ms | p99, ms | Outside the network, ms | Time ÷ Flawline's (range over rounds) |")
        print("|---" * 5 + "|")
        by_round = {name: np.median(np.array(rounds)[..., 0], axis=1) for name, rounds in self._times.items()}
        for name in sorted(self._times, key=self.get_median_ms):
            total, outside = np.array(self._times[name]).T
            ratios = by_round[name] / by_round[self.flawline_name]
            times = " | ".join(f"{ms:.2f}" for ms in (*np.percentile(total, [50, 99]), np.median(outside)))
            print(f"| {name} | {times} | {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) |")


def run_timings(timings: Sequence[InterleavedTiming], rounds: int) -> None:
    """Run `rounds` rounds of all `timings`, and print their tables."""
    for _ in show_progress(range(rounds), "Timing"):
        for timing in timings:
            timing.run_round()
    print(f"{describe_cpu()}, {rounds} rounds")
    for timing in timings:
        timing.print_table()
