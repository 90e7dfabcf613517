"""The accuracy gate of an anomaly model, which compares verdicts and AUROC at the checkpoint's threshold."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from flawline.data.dataset import Sample
from flawline.evaluate.anomaly_scores import AnomalyMetrics
from flawline.export.accuracy_gate import BaseGate, GateResult
from flawline.export.settings import AccuracyTolerance
from flawline.export.synthetic_defects import add_synthetic_defect
from flawline.imaging.detections import Detections
from flawline.imaging.images import read_image
from flawline.imaging.postprocess import SCORING_THRESHOLD
from flawline.inference.backends.base import Backend
from flawline.inference.detector import Detector
from flawline.inference.file_inference import detect_samples
from flawline.utils.statistics import subsample_evenly

MAX_CHANGED_VERDICT_RATE = 0.01
# INT8 changes 1 to 2% of the verdicts on real parts, which a smaller val split can miss by chance (rule of three).
_MIN_INT8_IMAGE_COUNT = 300
_MIN_DEFECTIVE_COUNT = 32  # synthetic defects make up what val lacks of this


class AnomalyGate(BaseGate):
    """Runs the back end `checkpoint` on `val_samples` once, as the reference for each exported file.

    A file that has lost its response to defects would agree on every good image. So where val has few defective
    images, copies of its good ones with a synthetic defect are compared too.
    """

    def __init__(self, checkpoint: Backend, val_samples: Sequence[Sample]) -> None:
        super().__init__(checkpoint, val_samples)
        self._thresholds = dict(zip(checkpoint.info.classes, checkpoint.info.thresholds, strict=True))
        self.reference_metrics = AnomalyMetrics.from_detections(
            val_samples, self._reference_detections, self._thresholds
        )
        self._reference_verdicts = self._get_verdicts(self._reference_detections)
        self._synthetic_verdicts = self._get_verdicts(list(self._detect_synthetic_defects(self._reference_detector)))

    def evaluate_backend(self, backend: Backend, tolerance: AccuracyTolerance) -> GateResult:
        """Run `backend` on the val split, and compare it with the checkpoint. `tolerance.map` limits the AUROC drop."""
        detector = Detector(backend, threshold=SCORING_THRESHOLD)
        detections = detect_samples(detector, self._val_samples)
        metrics = AnomalyMetrics.from_detections(self._val_samples, detections, self._thresholds)
        changed_count = int((self._get_verdicts(detections) != self._reference_verdicts).sum())
        synthetic_verdicts = self._get_verdicts(list(self._detect_synthetic_defects(detector)))
        changed_synthetic_count = int((synthetic_verdicts != self._synthetic_verdicts).sum())
        violations = []
        if changed_count > min(tolerance.verdicts, MAX_CHANGED_VERDICT_RATE) * len(detections):
            violations.append(f"{changed_count} of {len(detections)} verdicts change")
        if backend.info.target.endswith("int8") and len(detections) < _MIN_INT8_IMAGE_COUNT:
            violations.append(
                f"val has {len(detections)} images, and it takes {_MIN_INT8_IMAGE_COUNT} to show that INT8 changes at "
                f"most {MAX_CHANGED_VERDICT_RATE:.0%} of the verdicts"
            )
        if changed_synthetic_count > 1:  # their contrast is random, so one may lie at the threshold
            violations.append(
                f"{changed_synthetic_count} of {len(synthetic_verdicts)} verdicts on synthetic defects change"
            )
        if metrics.auroc is not None and self.reference_metrics.auroc is not None:
            defective_count = sum(sample.is_defective for sample in self._val_samples)
            # Rounding can always swap one good and one defective image of nearly equal score.
            limit = max(tolerance.map, 1.5 / (defective_count * (len(detections) - defective_count)))
            drop = self.reference_metrics.auroc - metrics.auroc
            if drop > limit:
                violations.append(f"AUROC falls {100 * drop:.1f} points, over {100 * limit:.2g}")
        return GateResult(detections, metrics, self._thresholds, changed_count, "; ".join(violations) or None)

    def _get_verdicts(self, detections: Sequence[Detections]) -> np.ndarray:
        """Return (n,): whether each of `detections` is flagged at the checkpoint's threshold."""
        [threshold] = self._thresholds.values()
        return np.array([image.anomaly_score for image in detections], np.float32) >= np.float32(threshold)

    def _detect_synthetic_defects(self, detector: Detector) -> Iterator[Detections]:
        """Yield the results of `detector` on good val images with a synthetic defect, the same ones on every call."""
        good_samples = [sample for sample in self._val_samples if not sample.is_defective]
        count = _MIN_DEFECTIVE_COUNT - (len(self._val_samples) - len(good_samples))
        if count <= 0:
            return
        rng = np.random.default_rng(0)
        for sample in islice(cycle(subsample_evenly(good_samples, count)), count):
            yield detector(add_synthetic_defect(read_image(sample.path), rng))
