"""The results that `train`, `prune` and `export` store in stage.json and return.

Field names are stored keys. A field that a later release added has a default, so that older records load.
mAP and recall values are fractions from 0 to 1, measured on the val split.
"""

from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer

from flawline.imaging.preprocess import InputSpec
from flawline.utils.schema import StrictModel, create_damaged_file_error
from flawline.utils.statistics import ProportionEstimate

if TYPE_CHECKING:
    from flawline.artifacts.run_directory import StageRecord

ResultT = TypeVar("ResultT", bound="StageResult")


class StageResult(StrictModel):
    """Base class of a stage's result."""

    @classmethod
    def from_dict(cls: type[ResultT], values: dict[str, Any]) -> ResultT:
        """Validate the stored `values`. Raise FlawlineError if they do not fit the schema."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise create_damaged_file_error("The run's stage.json", error) from error

    @classmethod
    def from_record(cls: type[ResultT], record: "StageRecord") -> ResultT:
        """Return the result in the completed stage's `record`."""
        return cls.from_dict(record.result)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `StageDirectory.commit` stores and the public functions return."""
        return self.model_dump(mode="json")


class MapScores(StrictModel):
    """mAP at IoU 0.5, and its mean over IoU 0.5 to 0.95."""

    map50: float
    map: float


class ValScores(StrictModel):
    """A detector's mAP, or an anomaly model's image AUROC, which is None if no val image is defective."""

    map50: float | None = None
    map: float | None = None
    auroc: float | None = None

    @model_serializer(mode="wrap")
    def _omit_absent_scores(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Return the values from `serialize` without the scores that are None, so that each task has its own keys."""
        return {
            name: value
            for name, value in serialize(self).items()
            if value is not None or name not in ValScores.model_fields
        }


class _BaseTrainResult(StageResult):
    """What the result of `train` has for every task."""

    data: Any  # as `Dataset.serialize_sources` returns it
    dataset: dict[str, Any]  # the data set's settings
    classes: list[str]
    input: InputSpec
    input_reason: str  # why this input size and tiling were chosen
    hardware: str
    seconds: float


class AnomalyTrainResult(_BaseTrainResult):
    """The result of `train` for an anomaly model. `auroc` and `missed` are None if no val image is defective."""

    task: Literal["anomaly"] = "anomaly"
    good_images: int  # that it was fitted to
    boxed_images: int
    threshold: float
    threshold_summary: str  # the false-reject rate of the good images that set it, with its confidence interval
    auroc: float | None
    missed: ProportionEstimate | None
    flagged: ProportionEstimate


class TrainResult(_BaseTrainResult):
    """The result of `train` for a detector. `map50` and `map` are those of the best epoch."""

    task: Literal["detect"] = Field(default="detect", exclude=True)  # a record without the key is a detector's
    epochs: int
    steps: int
    best_epoch: int
    map50: float
    map: float
    scales: list[int] = []  # noqa: RUF012 (histogram of the BatchNorm gammas, which only rank 0 computes)


def load_train_result(record: "StageRecord") -> TrainResult | AnomalyTrainResult:
    """Return the result in the completed training's `record`, in the class of its task."""
    if record.result.get("task") == "anomaly":
        return AnomalyTrainResult.from_record(record)
    return TrainResult.from_record(record)


class ClassScores(MapScores):
    """The accuracy for one class, which has `boxes` labelled boxes."""

    boxes: int
    recall: float


class LatencyPercentiles(StrictModel):
    """The median and 99th percentile of a frame's latency, in milliseconds."""

    p50: float
    p99: float


class ModelScores(MapScores):
    """The size, accuracy and latency of a model before or after pruning."""

    params: int
    gflops: float
    map75: float
    mar: float
    map_small: float | None  # None if val has no box of this size
    map_medium: float | None
    map_large: float | None
    per_class: dict[str, ClassScores]
    latency_ms: LatencyPercentiles


class PruneResult(StageResult):
    """The result of `prune`."""

    before: ModelScores
    after: ModelScores
    measured_speedup: float | None  # None if the gain is within the timing noise
    timed_with: str  # back end and precision
    speedup: float  # the planned ratio of FLOPs; 1 if nothing was pruned
    dropped: list[str]  # residual blocks that were removed
    rates: list[tuple[float, float]]  # GFLOPs and FPS of each candidate of the FPS search
    rated_on: str | None  # the device that `rates` apply to
    method: str
    fps: float | None  # the requested frame rate
    epochs: int  # total of sparsity training and fine-tuning
    control: MapScores | None  # scores of the unpruned model after the same extra epochs
    scales: dict[str, list[int]]  # histograms of the BatchNorm gammas, by phase
    widths: dict[str, tuple[int, int]]  # channel counts before and after, by channel group
    left_whole: list[str]  # layers that cannot be pruned
    silent_channels: float | None = None  # fraction of channels at zero after sparsity training

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values, without `silent_channels` if there was no sparsity training."""
        values = super().to_dict()
        if self.silent_channels is None:
            del values["silent_channels"]
        return values


class TargetResult(ValScores):
    """The measurements of one exported file."""

    scored_with: str  # back end and precision
    thresholds: list[float]  # one for each class
    params: int
    gflops: float
    rejected: str | None  # why the file exceeds its accuracy tolerance
    unfit: str | None = None  # why the model must not inspect a line
    undetected_classes: list[str] = []  # noqa: RUF012 (pydantic copies defaults)
    latency_ms: float | None  # None if this machine lacks the target's runtime
    changed_verdicts: int  # val images whose verdict differs from the checkpoint's
    bytes: int


class LayoutResult(StrictModel):
    """The measurements of one input layout: a batch of tiles, or the full frame width."""

    input: str
    latency_ms: float
    map50: float
    chosen: bool


class ExportResult(StageResult):
    """The stored result of `export`."""

    checkpoint: ValScores
    targets: dict[str, TargetResult]
    layouts: list[LayoutResult]  # empty if there was no choice
    dropped_tunings: list[str] = []  # noqa: RUF012 (targets whose tuned thresholds were for another checkpoint)
