"""The settings of a pruning recipe."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from flawline.train.settings import Fraction, Teachers
from flawline.utils.schema import Settings, StrictModel

DEFAULT_SPEEDUP = 1.5
UNLIMITED_DROP = 100  # as `max_drop`, it accepts a model that pruning made unfit


class DistillationOverrides(StrictModel):
    """The `[distillation]` table of a pruning recipe. A key that is None keeps the training's value."""

    weight: Fraction | None = Field(default=None, description="As in the training recipe; by default the training's.")
    cached_epochs: int | None = Field(
        default=None, gt=0, description="As in the training recipe; by default the training's."
    )


class PruneSettings(Settings):
    """The target, method, schedule and accuracy limits of `prune`."""

    OVERRIDDEN_KEYS: ClassVar[dict[str, set[str]]] = {"speedup": {"fps", "profile"}, "fps": {"speedup"}}

    method: Literal["taylor", "l1", "lamp", "slim", "group-slim", "group-norm", "group-sl"] = Field(
        default="slim", description="The importance criterion that ranks channels."
    )
    speedup: float | None = Field(
        default=None,
        gt=1,
        description="Ratio of multiply-adds before pruning to after; by default 1.5, unless `fps` is set.",
    )
    fps: float | None = Field(
        default=None, gt=0, description="Frame rate to reach, in frames per second, in place of `speedup`."
    )
    profile: Path | None = Field(
        default=None, description="Profile of the device that `fps` is for; by default this machine is timed."
    )
    block_share: float = Field(
        default=0.3,
        ge=0,
        le=1,
        description="Largest fraction of the saving that comes from dropping whole residual blocks.",
    )
    align: int = Field(
        default=16, gt=0, le=128, description="Every pruned layer keeps a multiple of this many channels."
    )
    floor: float = Field(default=0.25, gt=0, le=1, description="Fraction of its channels that a layer always keeps.")
    sparsity_epochs: int | None = Field(
        default=None, gt=0, description="Epochs of sparsity training; by default 20% of the training's."
    )
    finetune_epochs: int | None = Field(
        default=None, gt=0, description="Epochs of fine-tuning; by default 30% of the training's."
    )
    minutes: float | None = Field(
        default=None, gt=0, description="Minutes for sparsity training and fine-tuning together, in place of epochs."
    )
    select_last_epoch: bool = Field(
        default=False, description="Whether the result has the final weights, in place of the best epoch's on val."
    )
    rate: float = Field(default=0.5, gt=0, description="Learning rate, as a multiple of the training's.")
    distil: bool = Field(
        default=True, description="Whether fine-tuning uses knowledge distillation from the unpruned model."
    )
    teacher: Teachers = Field(default=(), description="Models to distil from, in place of the unpruned model.")
    distillation: DistillationOverrides = Field(
        default=DistillationOverrides(), description="Knowledge distillation during fine-tuning."
    )
    rest_first_stage: bool | None = Field(
        default=None, description="As in the training recipe, for fine-tuning; by default the training's."
    )
    seed: int | None = Field(
        default=None, ge=0, lt=2**32, description="Seed of sampling and augmentation; by default the training's."
    )
    max_drop: float | None = Field(
        default=10,
        ge=0,
        le=UNLIMITED_DROP,
        description="Largest drop in val mAP50, in points, before pruning fails; 100 accepts even an unfit model.",
    )
    max_recall_drop: float = Field(
        default=0.15,
        ge=0,
        le=1,
        description="Largest drop in any one class's recall, from 0 to 1, before pruning fails.",
    )
    control: bool = Field(
        default=False, description="Whether to train an unpruned copy for the same extra epochs, for comparison."
    )
    device: str = Field(
        default="auto", description="The device to train on, such as cpu or cuda; auto takes a GPU if there is one."
    )
