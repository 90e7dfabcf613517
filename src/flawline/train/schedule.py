"""Schedules over a training phase: the learning rate, the number of frozen backbone stages, and the augmentation."""

import math
from dataclasses import dataclass
from pathlib import Path

from flawline.train.settings import TrainSettings

_DECAY_MILESTONES = (8 / 12, 11 / 12)  # fractions of the phase at which the "steps" schedule divides the rate by 10
_UNFREEZE_END = 0.5  # fraction of the phase by which `unfreeze` has released every stage
_EARLY_FREEZE_START = 0.25  # fraction of the phase from which the first stage is frozen


@dataclass(frozen=True)
class Phase:
    """One run of the training loop, such as training, sparsity training or fine-tuning."""

    name: str
    directory: Path
    epochs: int | None  # with `minutes` too, whichever ends first
    minutes: float | None = None
    learning_rate_multiplier: float = 1.0  # applied to the settings' learning rate
    first_epoch: int = 0  # a later phase continues the count, so that it sees new augmentations
    decays_learning_rate: bool = True  # whether it ends with a low rate and weak augmentation
    teachers: tuple[Path, ...] = ()  # checkpoints to distil from, beside the labels
    freezes_first_stage: bool = False  # early, since that stage's gradients take a quarter of a step's time
    selects_last_epoch: bool = False  # whether the best checkpoint holds the final weights, whatever their val score


def compute_learning_rate(settings: TrainSettings, phase: Phase, progress: float) -> float:
    """Return the learning rate of `settings`, with warm-up and decay, at `progress` (0 to 1) through `phase`."""
    multiplier = phase.learning_rate_multiplier
    if phase.decays_learning_rate and settings.schedule == "steps":
        multiplier *= 0.1 ** sum(progress >= milestone for milestone in _DECAY_MILESTONES)
    elif phase.decays_learning_rate:
        multiplier = settings.final_rate + (multiplier - settings.final_rate) * (1 + math.cos(math.pi * progress)) / 2
    return settings.learning_rate * multiplier * min(0.05 + progress / settings.warm_up, 1.0)


def count_frozen_stages(settings: TrainSettings, phase: Phase, progress: float) -> int:
    """Return the number of frozen backbone stages at `progress` (0 to 1) through `phase`.

    With `settings.unfreeze`, the deepest frozen stage is released first, at even intervals.
    """
    unfrozen_count = 0
    if settings.unfreeze:
        unfrozen_count = math.floor(settings.freeze * progress / _UNFREEZE_END)
    is_first_stage_frozen = phase.freezes_first_stage and progress >= _EARLY_FREEZE_START
    return max(settings.freeze - unfrozen_count, int(is_first_stage_frozen))


def uses_weak_augmentation(settings: TrainSettings, phase: Phase, progress: float) -> bool:
    """Return whether `settings` select weak augmentation at `progress` (0 to 1) through `phase`."""
    return phase.decays_learning_rate and progress >= 1 - settings.augmentation.calm_share
