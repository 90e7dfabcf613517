"""The image scores of an anomaly model on labelled images, and the figures that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from flawline.data.dataset import Sample
from flawline.evaluate.image_metrics import ImageErrorRates, compute_auroc
from flawline.imaging.detections import Detections
from flawline.utils.schema import StrictModel, VersionedModel

SCORES_FILE = "scores.json"
UNKNOWN_ESCAPE_RATE = (
    "The escape rate is unknown: no val image is defective, so nothing shows which defects this model finds. "
    "Collect defective parts in a directory named NG, and measure it with `flawline eval`."
)


@dataclass(frozen=True)
class AnomalyMetrics:
    """The image `auroc`, None without defective images, and the `error_rates` at the model's threshold."""

    auroc: float | None
    error_rates: ImageErrorRates

    @classmethod
    def from_detections(
        cls, samples: Sequence[Sample], detections: Sequence[Detections], thresholds: dict[str, float]
    ) -> "AnomalyMetrics":
        """Measure the `detections` of `samples`, which include good parts, with `thresholds`."""
        error_rates = ImageErrorRates.from_detections(samples, detections, thresholds)
        return cls(compute_auroc(samples, detections) if error_rates.missed else None, error_rates)

    def __str__(self) -> str:
        """Return the figures as a clause."""
        rates = {"good images flagged": self.error_rates.flagged, "defective missed": self.error_rates.missed}
        clauses = [f"{rate.count} of {rate.of} {title}" for title, rate in rates.items() if rate]
        if self.auroc is not None:
            clauses.insert(0, f"AUROC {100 * self.auroc:.1f}")
        return ", ".join(clauses)


class ScoredImage(StrictModel):
    """The `score` of the val image `name`. The few that the report shows have a base64 JPEG `thumbnail`."""

    name: str
    is_defective: bool
    score: float
    thumbnail: str | None = None


class StoredScores(VersionedModel):
    """The content of `SCORES_FILE`: the scores that set the threshold, and those of the val images."""

    threshold_scores: list[float]
    val: list[ScoredImage]
