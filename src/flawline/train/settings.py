"""The schema of a training recipe."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from flawline.artifacts.model_file import Task
from flawline.data.settings import DatasetSettings
from flawline.imaging.anchors import DEFAULT_RATIO_COUNT, MAX_RATIO_COUNT
from flawline.models.backbones.base import STAGE_COUNT
from flawline.models.config import ProposalCount, Strides
from flawline.utils.schema import Settings, StrictModel

Fraction = Annotated[float, Field(ge=0, le=1)]
# Runs, checkpoints or packaged models. A single one needs no list.
Teachers = Annotated[
    tuple[Path, ...], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value)
]


class AugmentationSettings(StrictModel):
    """The `[augmentation]` table of a training recipe."""

    mosaic: Fraction = Field(default=0.25, description="Probability that a training image is a mosaic of four images.")
    mixup: Fraction = Field(default=0.0, description="Probability that a training image is blended with a second one.")
    class_balance: Fraction = Field(
        default=0.0, description="Oversampling of images with rare classes, from 0 (none) to 1 (inverse frequency)."
    )
    zoom: float = Field(default=1.25, ge=1, le=4, description="Maximum factor of random scaling, up or down.")
    stretch: float = Field(default=1.1, ge=1, le=4, description="Maximum factor of random aspect-ratio change.")
    shift: Fraction = Field(default=0.1, description="Maximum random translation, as a fraction of the input size.")
    flip_horizontal: Fraction = Field(default=0.5, description="Probability of a left-right flip.")
    flip_vertical: Fraction = Field(default=0.5, description="Probability of a top-bottom flip.")
    brightness: Fraction = Field(default=0.1, description="Maximum relative change of brightness.")
    contrast: Fraction = Field(default=0.1, description="Maximum relative change of contrast.")
    crops: bool = Field(default=True, description="Train on crops when the defects are much smaller than the images.")
    calm_share: Fraction = Field(
        default=0.1,
        description="Final fraction of training with weak augmentation: no mosaic, mixup or shift, and a quarter of "
        "the other variation.",
    )


class DistillationSettings(StrictModel):
    """The `[distillation]` table of a training recipe."""

    weight: Fraction = Field(
        default=0.75, description="Fraction of the loss that the teachers contribute; the labels give the rest."
    )
    cached_epochs: int | None = Field(
        default=None,
        gt=0,
        description="Number of augmented epochs that the teachers label, and that later epochs repeat; by default "
        "10,000 images' worth, and at least 8.",
    )


class TrainSettings(Settings):
    """The options of `train`, and the top-level keys of a training recipe."""

    OVERRIDDEN_KEYS: ClassVar[dict[str, set[str]]] = {"epochs": {"minutes"}, "minutes": {"epochs"}}

    task: Task | None = Field(
        default=None,
        description="`detect` learns boxes and `anomaly` good parts; by default `anomaly` if boxes are absent or few.",
    )
    model: str = Field(default="nano", description="Name of the model; `flawline models` lists them.")
    backbone: str | None = Field(
        default=None, description="A timm model, `elan-tiny` or an LSNet variant; by default the model's backbone."
    )
    neck: str | None = Field(default=None, description="Name of the neck; by default the model's.")
    head: str | None = Field(default=None, description="Name of the head; by default the model's.")
    width: int | None = Field(
        default=None,
        gt=0,
        le=1024,
        multiple_of=8,
        description="Channel count of the neck and the head; by default the model's, halved for a tiled GFL head.",
    )
    strides: Strides | None = Field(
        default=None, description="Pyramid levels of the `adding` neck, in pixels; by default chosen from box sizes."
    )
    proposals: ProposalCount | None = Field(
        default=None, description="Region proposals per image of a two-stage head; by default 64 to 1000 by input size."
    )
    aab_am: bool | None = Field(
        default=None, description="Fit the anchors' aspect ratios to the boxes (AAB-AM); by default as the model does."
    )
    ratio_count: int = Field(
        default=DEFAULT_RATIO_COUNT, gt=0, le=MAX_RATIO_COUNT, description="Number of aspect ratios that AAB-AM fits."
    )
    pretrained: bool = Field(default=True, description="Start from the backbone's ImageNet weights.")
    weights: Path | None = Field(
        default=None, description="File of pretrained backbone weights; by default they come from the model hub."
    )
    start_from: Path | None = Field(
        default=None, description="Run, checkpoint or packaged model to fine-tune; by default a new model is built."
    )
    teacher: Teachers = Field(default=(), description="Runs, checkpoints or packaged models to distil from.")
    size: int | None = Field(
        default=None,
        ge=64,
        le=8192,
        multiple_of=32,
        description="Long side of the input, or with `tiling` a tile's side, in pixels; by default from the images.",
    )
    tiling: bool | None = Field(
        default=None, description="Split images into tiles; by default only if resizing would lose small defects."
    )
    max_short_side: int | None = Field(
        default=None, ge=64, description="Upper limit of the input's short side, in pixels; by default none."
    )
    freeze: int = Field(default=0, ge=0, le=STAGE_COUNT, description="Number of leading backbone stages to freeze.")
    unfreeze: bool = Field(
        default=False, description="Unfreeze the frozen stages, deepest first, during the first half of training."
    )
    freeze_statistics: bool = Field(
        default=False, description="Freeze the backbone's BatchNorm statistics, for batches too small to estimate them."
    )

    epochs: int | None = Field(
        default=None, gt=0, description="Number of epochs; by default about 60,000 images' worth, from 20 to 300."
    )
    minutes: float | None = Field(default=None, gt=0, description="Time budget in minutes; by default none.")
    rest_first_stage: bool = Field(
        default=True, description="If the defects are large, freeze the first stage after a quarter of the training."
    )
    batch: int | None = Field(
        default=None, ge=2, le=4096, description="Batch size over all processes; by default 16 images, or 8 crops."
    )
    optimizer: Literal["muon", "adamw", "sgd"] = Field(default="muon", description="The optimiser.")
    learning_rate: float = Field(default=1.5e-3, gt=0, description="Peak learning rate.")
    schedule: Literal["cosine", "steps"] = Field(
        default="cosine", description="Learning-rate decay: a cosine, or division by 10 at 8/12 and 11/12 of training."
    )
    warm_up: float = Field(default=0.03, gt=0, le=1, description="Length of the warm-up, as a fraction of training.")
    final_rate: Fraction = Field(default=0.02, description="End of the cosine, as a fraction of `learning_rate`.")
    weight_decay: float = Field(default=0.05, ge=0, description="Weight decay of the convolution kernels.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed of initialisation, sampling and augmentation.")
    device: str = Field(default="auto", description="Training device: `auto`, `cpu`, `cuda` or `cuda:N`.")
    augmentation: AugmentationSettings = Field(default=AugmentationSettings(), description="Data augmentation.")
    distillation: DistillationSettings = Field(
        default=DistillationSettings(), description="Knowledge distillation from `teacher`."
    )
    dataset: DatasetSettings = Field(default=DatasetSettings(), description="How the dataset is read and split.")

    @classmethod
    def merge(cls, recipe: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """Return `recipe` overridden by `options`, with the options of `DatasetSettings` in the `dataset` table."""
        dataset_options = {name: value for name, value in options.items() if name in DatasetSettings.model_fields}
        train_options = {name: value for name, value in options.items() if name not in dataset_options}
        merged = super().merge(recipe, train_options)
        dataset_table = merged.get("dataset", {})
        if dataset_options and isinstance(dataset_table, dict):
            merged["dataset"] = dataset_table | dataset_options
        return merged
