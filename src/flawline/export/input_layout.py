"""Chooses how a tiled model's files take a frame: as a batch of tiles, or as one full-width input."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.stage_results import LayoutResult
from flawline.data.dataset import Sample
from flawline.evaluate.coco_metrics import estimate_map_noise
from flawline.export.accuracy_gate import AccuracyGate, list_tolerance_violations
from flawline.export.onnx_export import build_model_info, to_onnx
from flawline.export.settings import AccuracyTolerance
from flawline.imaging.tiling import get_full_width_spec
from flawline.inference.backends.registry import get_default_backend
from flawline.inference.benchmark import compute_speedup, measure_interleaved_latencies
from flawline.inference.detector import Detector
from flawline.models.detection_model import DetectionModel
from flawline.models.torch_backend import TorchBackend

logger = logging.getLogger(__name__)


class InputLayout(NamedTuple):
    """A network built for one input shape, with its FP32 ONNX graph and its accuracy gate."""

    network: DetectionModel
    graph: onnx.ModelProto
    gate: AccuracyGate

    @classmethod
    def from_model(cls, network: DetectionModel, val_samples: Sequence[Sample]) -> "InputLayout":
        """Export `network`, and run it on `val_samples` for the gate's reference."""
        return cls(network, to_onnx(network), AccuracyGate(TorchBackend(network), val_samples))


def choose_input_layout(
    network: DetectionModel,
    val_samples: Sequence[Sample],
    frames: Sequence[np.ndarray],
    tolerance: AccuracyTolerance,
    temporary_path: Path,
) -> tuple[InputLayout, list[LayoutResult]]:
    """Return the layout to export `network` with, and the measurements of each candidate.

    The wide input is chosen only if it is faster on `frames`, and within `tolerance` of the tiles on `val_samples`. The
    candidates' files are written to `temporary_path`.
    """
    tiled_layout = InputLayout.from_model(network, val_samples)
    spec = get_full_width_spec(network.config.input)
    if not (spec and network.head.SUPPORTS_ANY_SIZE):
        return tiled_layout, []
    wide_layout = InputLayout.from_model(network.copy_for_input(spec), val_samples)
    layouts = {str(layout.network.config.input): layout for layout in (tiled_layout, wide_layout)}
    detectors = {
        name: Detector(
            ModelFile.write(temporary_path, layout.graph, build_model_info(layout.network, layout.graph)),
            get_default_backend(),
        )
        for name, layout in layouts.items()
    }
    latencies = measure_interleaved_latencies(detectors, frames, seconds=1)
    for detector in detectors.values():
        detector.close()
    limits = {name: max(getattr(tolerance, name), estimate_map_noise(val_samples)) for name in ("map", "class_map")}
    violations = list_tolerance_violations(
        tiled_layout.gate.reference_metrics, wide_layout.gate.reference_metrics, tolerance.model_copy(update=limits)
    )
    added_error_count = wide_layout.gate.count_wrong_verdicts() - tiled_layout.gate.count_wrong_verdicts()
    if added_error_count > max(tolerance.verdicts * len(val_samples), 1):
        violations.append(f"{added_error_count} more verdicts are wrong")
    is_wide_faster = compute_speedup(*latencies.values()) is not None
    chosen_layout = wide_layout if is_wide_faster and not violations else tiled_layout
    rows = []
    for name, layout in layouts.items():
        latency_ms = round(float(np.median(np.concatenate(latencies[name]))), 2)
        metrics = layout.gate.reference_metrics
        is_chosen = layout is chosen_layout
        rows.append(LayoutResult(input=name, latency_ms=latency_ms, map50=metrics.map50, chosen=is_chosen))
        suffix = "; chosen" if is_chosen else ""
        logger.info(f"With an input of {name}: {latency_ms} ms a frame, val {metrics}{suffix}.")
    if violations:
        logger.info(f"With the wide input, {'; '.join(violations)}.")
    return chosen_layout, rows
