"""The accuracy gate, which compares a model file's detections on the val split with those of its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from flawline.artifacts.stage_results import ValScores
from flawline.data.dataset import Sample
from flawline.evaluate.anomaly_scores import AnomalyMetrics
from flawline.evaluate.coco_metrics import DetectionMetrics, compute_coco_metrics
from flawline.evaluate.image_metrics import ImageErrorRates
from flawline.evaluate.matching import filter_by_threshold
from flawline.evaluate.thresholds import choose_thresholds
from flawline.export.settings import AccuracyTolerance
from flawline.imaging.detections import Detections
from flawline.imaging.postprocess import SCORING_THRESHOLD
from flawline.inference.backends.base import Backend
from flawline.inference.backends.parity import OutputDeviation, compute_max_deviation, compute_ranked_deviation
from flawline.inference.detector import Detector
from flawline.inference.file_inference import detect_samples
from flawline.utils.errors import QualityError

_PARITY_TOLERANCE = OutputDeviation(pixels=0.5, score=0.001)
_PARITY_FRAME_SIZES = ((400, 400), (640, 360), (1024, 64))  # (width, height)


@dataclass(frozen=True)
class GateResult:
    """A file's detections, metrics and thresholds on the val split. `rejection_reason` is None if it is accepted."""

    detections: list[Detections]
    metrics: DetectionMetrics | AnomalyMetrics
    thresholds: dict[str, float]
    changed_verdict_count: int
    rejection_reason: str | None


def get_val_scores(metrics: DetectionMetrics | AnomalyMetrics) -> ValScores:
    """Return the figures of `metrics` that an export stores."""
    if isinstance(metrics, AnomalyMetrics):
        return ValScores(auroc=metrics.auroc)
    return ValScores(map50=metrics.map50, map=metrics.map)


class BaseGate:
    """Runs the back end `checkpoint` on `val_samples` once, as the reference for each exported file."""

    def __init__(self, checkpoint: Backend, val_samples: Sequence[Sample]) -> None:
        self._reference_detector = Detector(checkpoint, threshold=SCORING_THRESHOLD)
        self._val_samples = val_samples
        self._reference_detections = detect_samples(self._reference_detector, val_samples)

    def check_parity(self, backend: Backend, frame: np.ndarray, fixed_rows: bool = True) -> None:
        """Raise `QualityError` unless `backend` gives the checkpoint's candidates for `frame`.

        The frame is resized to 1:1, 16:9 and 16:1. `fixed_rows` is as in `compute_output_deviation`.
        """
        for size in _PARITY_FRAME_SIZES:
            slot, _ = self._reference_detector.preprocess(cv2.resize(frame, size))
            # The entire batch is copied, including the tiles that this frame does not overwrite.
            backend.inputs[0][...] = self._reference_detector.backend.inputs[slot]
            expected = self._reference_detector.backend.run_inference(slot)
            actual = backend.run_inference(0)
            deviation = compute_output_deviation(expected, actual, fixed_rows)
            if not deviation.is_within(_PARITY_TOLERANCE):
                raise QualityError(
                    f"The ONNX graph differs from its checkpoint by {deviation}, so nothing was exported. This "
                    "backbone may not export faithfully: try another."
                )


class AccuracyGate(BaseGate):
    """The gate of a detector, which compares mAP and verdicts. See `BaseGate` for `checkpoint` and `val_samples`."""

    def __init__(self, checkpoint: Backend, val_samples: Sequence[Sample]) -> None:
        super().__init__(checkpoint, val_samples)
        self.reference_metrics = compute_coco_metrics(val_samples, self._reference_detections)

    def count_wrong_verdicts(self) -> int:
        """Count the checkpoint's escapes and false rejects on the val split, at its own best thresholds."""
        thresholds = choose_thresholds(self._val_samples, self._reference_detections, self._reference_detector.classes)
        error_rates = ImageErrorRates.from_detections(self._val_samples, self._reference_detections, thresholds)
        return sum(rate.count for rate in (error_rates.missed, error_rates.flagged) if rate)

    def evaluate_backend(self, backend: Backend, tolerance: AccuracyTolerance) -> GateResult:
        """Run `backend` on the val split, and compare its accuracy with the checkpoint's under `tolerance`."""
        detections = detect_samples(Detector(backend, threshold=SCORING_THRESHOLD), self._val_samples)
        metrics = compute_coco_metrics(self._val_samples, detections)
        thresholds = choose_thresholds(self._val_samples, detections, backend.info.classes)
        # mAP sees only the order of scores. Verdicts also see scores that have moved against their thresholds.
        pairs = zip(detections, self._reference_detections, strict=True)
        changed_count = sum(
            bool(filter_by_threshold(actual, thresholds)) != bool(filter_by_threshold(expected, thresholds))
            for actual, expected in pairs
        )
        violations = list_tolerance_violations(self.reference_metrics, metrics, tolerance)
        if changed_count > max(tolerance.verdicts * len(detections), 1):
            violations.append(f"{changed_count} of {len(detections)} verdicts change")
        return GateResult(detections, metrics, thresholds, changed_count, "; ".join(violations) or None)


def compute_output_deviation(expected: np.ndarray, actual: np.ndarray, fixed_rows: bool) -> OutputDeviation:
    """Return the deviation between the (rows, 4 + classes) candidates `expected` and `actual`.

    With `fixed_rows`, each row belongs to one grid cell, so rows are compared by index. Otherwise they are ranked.
    """
    if fixed_rows:
        return compute_max_deviation(expected, actual)
    return compute_ranked_deviation(expected, actual, _PARITY_TOLERANCE)


def list_tolerance_violations(
    reference: DetectionMetrics, metrics: DetectionMetrics, tolerance: AccuracyTolerance
) -> list[str]:
    """Describe each drop in mAP from `reference` to `metrics` that exceeds `tolerance`."""
    drops = [
        ("mAP50", reference.map50 - metrics.map50, tolerance.map),
        ("mAP50-95", reference.map - metrics.map, tolerance.map),
    ]
    drops += [
        (f"mAP50 of {name}", class_metrics.map50 - metrics.per_class[name].map50, tolerance.class_map)
        for name, class_metrics in reference.per_class.items()
    ]
    return [
        f"{name} falls {100 * drop:.1f} points, over {100 * limit:g}" for name, drop, limit in drops if drop > limit
    ]
