"""Finds the smallest speed-up that reaches a frame rate. Candidates are timed, since FLOPs do not predict latency."""

import bisect
import logging
import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from flawline.artifacts.device_profile import DeviceProfile
from flawline.imaging.tiling import get_full_width_spec
from flawline.inference.benchmark import measure_median_latency
from flawline.inference.detector import Detector
from flawline.models.detection_model import DetectionModel
from flawline.prune.evaluation import build_onnx_detector
from flawline.prune.pruner import Pruner, PruningPlan
from flawline.utils.errors import FlawlineError, QualityError
from flawline.utils.system_info import describe_cpu

logger = logging.getLogger(__name__)

_SPEEDUP_STEP = 1.06  # ratio between successive candidate speed-ups
_FPS_MARGIN = 1.05  # for the noise of timing, and since a rate follows the mean time and not the median
_TIMING_DURATION_SECONDS = 2.0


class Trial(NamedTuple):
    """One pruning plan, with its measured cost."""

    plan: PruningPlan
    gflops: float
    latency_ratio: float  # to the unpruned network, on this machine


class FpsSearch:
    """Times the plans of `pruner` on `frames`, for this machine or for the device that `profile` describes."""

    def __init__(self, pruner: Pruner, frames: Sequence[np.ndarray], profile: DeviceProfile | None) -> None:
        self._pruner = pruner
        self._frames = frames
        self._profile = profile
        spec = pruner.network.config.input
        layouts = {(layout.height, layout.width): layout for layout in (get_full_width_spec(spec), spec) if layout}
        if profile and profile.input_size not in layouts:
            height, width = profile.input_size
            raise FlawlineError(
                f"`profile` was saved with an input of {width}×{height}, and this model takes {spec}. "
                "Run `flawline bench` there with this run's own export."
            )
        # A tiled model's file may take one wide input, and its GFLOPs are counted on that.
        profiled_spec = layouts[profile.input_size] if profile else spec
        self._gflops_scale = math.prod(spec.batch_shape) / math.prod(profiled_spec.batch_shape)
        self._unpruned_detector = _build_timing_detector(pruner.network)
        self._trials = {1.0: Trial(PruningPlan(speedup=1), self._unpruned_detector.info.gflops, 1.0)}
        latencies = measure_median_latency(
            {"all": Detector(self._unpruned_detector.backend), "network": self._unpruned_detector},
            frames,
            _TIMING_DURATION_SECONDS,
        )
        self._unpruned_latencies_ms = [latencies["network"]]
        self._host_ms = max(latencies["all"] - latencies["network"], 0)
        self._device = profile.device if profile else f"{self._unpruned_detector.backend} on {describe_cpu()}"

    def find_min_speedup(self, fps: float) -> PruningPlan:
        """Return the plan with the smallest speed-up that reaches `fps`, or raise `QualityError` if none does."""
        max_speedup = self._pruner.compute_max_speedup()
        speedups = [_SPEEDUP_STEP**step for step in range(math.ceil(math.log(max_speedup, _SPEEDUP_STEP)))] + [
            max_speedup
        ]

        def reaches_target(speedup: float) -> bool:
            """Return whether the plan for `speedup` reaches `fps` with the margin."""
            return self._estimate_fps(self._run_trial(speedup)) >= _FPS_MARGIN * fps

        if self._profile:  # its timings are interpolated between the trials, so both extremes are needed first
            self._run_trial(max_speedup)
        if reaches_target(1.0):
            chosen_speedup = 1.0
        elif reaches_target(max_speedup):
            chosen_speedup = speedups[bisect.bisect_left(speedups, True, 1, len(speedups) - 1, key=reaches_target)]
        else:
            max_fps = self._estimate_fps(self._trials[max_speedup]) / _FPS_MARGIN
            raise QualityError(
                f"No pruning reaches {fps:g} FPS with {self._device}: with every layer at its floor it holds "
                f"{max_fps:.0f}. Reduce `fps`, lower `floor` in the recipe, or train at a smaller `size`."
            )
        rates = sorted((trial.gflops, round(self._estimate_fps(trial), 1)) for trial in self._trials.values())
        chosen_fps = self._estimate_fps(self._trials[chosen_speedup])
        logger.info(f"Chose to prune by {chosen_speedup:.2f}×, for {chosen_fps:.0f} FPS with {self._device}.")
        return self._trials[chosen_speedup].plan.model_copy(update={"rates": rates, "rated_on": self._device})

    def _run_trial(self, speedup: float) -> Trial:
        """Prune a copy of the network for `speedup`, and time it against the unpruned one. The result is cached."""
        if speedup not in self._trials:
            plan = self._pruner.create_plan(speedup)
            network, graph, selector = self._pruner.prepare_model(plan)
            prune_masks = selector.select_channels()
            widths = graph.count_kept_channels(prune_masks)
            graph.remove_channels(prune_masks)
            detector = _build_timing_detector(network)
            latencies = measure_median_latency(
                {"unpruned": self._unpruned_detector, "pruned": detector}, self._frames, _TIMING_DURATION_SECONDS
            )
            self._unpruned_latencies_ms.append(latencies["unpruned"])  # their median rejects a transient load
            latency_ratio = latencies["pruned"] / latencies["unpruned"]
            self._trials[speedup] = Trial(
                plan.model_copy(update={"widths": widths}), detector.info.gflops, latency_ratio
            )
            logger.info(f"Pruned by {speedup:.2f}×, it is {1 / latency_ratio:.2f} times as fast here.")
        return self._trials[speedup]

    def _estimate_fps(self, trial: Trial) -> float:
        """Return the frame rate of `trial` on the target device, including preprocessing and postprocessing."""
        if not self._profile:
            return 1000 / (self._host_ms + trial.latency_ratio * median(self._unpruned_latencies_ms))
        trial_gflops, trial_ratios = zip(
            *sorted((known.gflops, known.latency_ratio) for known in self._trials.values()), strict=True
        )
        timings = self._profile.timings
        profiled_ratios = np.interp(
            [self._gflops_scale * timing.gflops for timing in timings], trial_gflops, trial_ratios
        )
        network_ms = _extrapolate_latency(
            trial.latency_ratio, profiled_ratios, [timing.network_ms for timing in timings]
        )
        return 1000 / (max(timing.host_ms for timing in timings) + network_ms)


def _build_timing_detector(network: DetectionModel) -> Detector:
    """Return a detector for `network` that reports no boxes, whose number is arbitrary before fine-tuning."""
    return Detector(build_onnx_detector(network).backend, threshold=1)


def _extrapolate_latency(latency_ratio: float, known_ratios: np.ndarray, known_ms: Sequence[float]) -> float:
    """Return another device's latency in ms for a network whose local latency ratio is `latency_ratio`.

    The device took `known_ms` for networks at `known_ratios`. One point can only be scaled proportionally. More points
    also reveal the fixed overhead, which pruning does not reduce.
    """
    if np.ptp(known_ratios) < _FPS_MARGIN - 1:
        return float(np.mean(known_ms) * latency_ratio / known_ratios.mean())
    slope = max(np.polyfit(known_ratios, known_ms, 1)[0], 0)
    nearest = int(np.abs(known_ratios - latency_ratio).argmin())
    proportional_ms = known_ms[nearest] * min(latency_ratio / known_ratios[nearest], 1)
    return float(max(known_ms[nearest] + slope * (latency_ratio - known_ratios[nearest]), proportional_ms))
