"""The one training loop. Plain training, sparsity training and fine-tuning differ only in their `Phase` and `Hook`."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch

from flawline.artifacts.run_directory import BEST_CHECKPOINT
from flawline.artifacts.training_log import write_training_log
from flawline.data.dataset import Dataset
from flawline.evaluate.coco_metrics import compute_coco_metrics
from flawline.imaging.preprocess import compute_scaled_size
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.detection_model import DetectionModel
from flawline.models.flops import make_dummy_input
from flawline.train.augment import AugmentedDataset
from flawline.train.auto_config import choose_batch_size, get_typical_frame_size
from flawline.train.dataloader import BatchLoader
from flawline.train.device import DeviceContext
from flawline.train.distillation import (
    SoftTargetCache,
    Teacher,
    choose_cached_epoch_count,
    choose_soft_target_count,
    flip_boxes,
)
from flawline.train.schedule import Phase, compute_learning_rate, count_frozen_stages, uses_weak_augmentation
from flawline.train.settings import TrainSettings
from flawline.train.tensorboard_log import TensorBoardLog
from flawline.train.train_state import TrainState
from flawline.train.validation import compute_fitness, predict_samples
from flawline.utils.errors import QualityError
from flawline.utils.progress import ProgressLine, format_eta

logger = logging.getLogger(__name__)

_StepInputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # pixels, targets and any soft targets

LAST_CHECKPOINT = "last.safetensors"
_SOFT_TARGET_DIRECTORY = "soft-targets"
_WEAK_CACHED_EPOCH_FRACTION = 0.25  # weakly augmented epochs differ little, so the teachers label fewer of them
# On a tiny set or a GPU, validation after every epoch would take longer than training.
_VALIDATION_INTERVAL_STEPS = 50
_CUDA_GRAPH_VALIDATION_INTERVAL_STEPS = 400
# Bounds the cost of validation, which runs on full images even when training uses crops.
_MIN_TRAIN_PIXELS_PER_VAL_PIXEL = 4
_EARLY_LOG_STEPS = (1, 10)  # their loss is logged at once, since the first validation can be minutes away
_DISPLAYED_LOSS_STEPS = 20  # the progress line has the mean loss of up to this many steps


class Hook:
    """Callbacks of the training loop, which may modify the weights. The base class does nothing."""

    def after_step(self, progress: float, step_fraction: float) -> None:
        """Run after each optimiser step, which advanced the phase by `step_fraction` to `progress` (0 to 1)."""

    def get_metrics(self) -> dict[str, float]:
        """Return fractions to add to the training log, by name."""
        return {}

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return the tensors to store in the last checkpoint, for resuming."""
        return {}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the `state` that `get_state` returned."""
        pass


@dataclass
class TrainProgress:
    """The counters and history of a phase. Field names are stored keys of the last checkpoint."""

    epoch: int = 0
    steps: int = 0
    seconds: float = 0.0
    done: float = 0.0  # completed fraction of the phase
    history: list[dict[str, Any]] = field(default_factory=list)  # one row of metrics per validation

    def get_best_epoch(self) -> dict[str, Any]:
        """Return the row of `history` with the highest fitness (the key "merit"), the latest if tied."""
        return max(reversed(self.history), key=lambda row: row["merit"])


class Trainer:
    """Runs or resumes one phase, and writes its best and last checkpoints to the phase's directory."""

    def __init__(
        self,
        network: DetectionModel,
        dataset: Dataset,
        settings: TrainSettings,
        phase: Phase,
        device_context: DeviceContext,
    ) -> None:
        """Prepare `phase` for `network` on `dataset`, with `settings`, on the device of `device_context`."""
        self._settings = settings
        self._phase = phase
        self._device_context = device_context
        self._val_samples = dataset.get_split("val")
        train_samples = dataset.get_split("train")
        config = network.config
        train_images = AugmentedDataset(train_samples, config, settings.augmentation, settings.seed)
        val_pixels = sum(
            math.prod(compute_scaled_size(config.input, sample.height, sample.width)) for sample in self._val_samples
        )
        self._val_pixel_ratio = val_pixels / (len(train_images) * math.prod(config.training_size))
        self._loader = BatchLoader(
            train_images, settings.batch or choose_batch_size(config), settings.seed, device_context
        )
        probabilities_by_axis = {1: settings.augmentation.flip_vertical, 2: settings.augmentation.flip_horizontal}
        self._flip_probabilities = {axis: value for axis, value in probabilities_by_axis.items() if value}
        self._soft_targets = None
        if phase.teachers:
            frame_size = get_typical_frame_size(train_samples)
            models = (load_checkpoint(path).network for path in phase.teachers)
            teachers = [Teacher(model, config, frame_size, device_context) for model in models]
            self._soft_targets = SoftTargetCache(
                teachers,
                device_context,
                phase.directory / _SOFT_TARGET_DIRECTORY,
                list(self._flip_probabilities),
                choose_soft_target_count(train_samples),
            )
            self._cached_epochs = settings.distillation.cached_epochs or choose_cached_epoch_count(len(train_samples))
        self.train_state = TrainState(network, settings, device_context)
        self._progress = TrainProgress()
        self._progress_line = ProgressLine(log_interval_seconds=60)
        self._tensorboard_log: TensorBoardLog | None = None  # only on rank zero

    def fit(self, hook: Hook | None = None) -> TrainProgress:
        """Train to the end of the phase, calling `hook` after each step, and return the final progress."""
        hook = hook or Hook()
        last_checkpoint = self._phase.directory / LAST_CHECKPOINT
        if last_checkpoint.exists():
            metadata, state = self.train_state.restore(last_checkpoint)
            self._progress = TrainProgress(**metadata)
            hook.load_state(state)
            if self._device_context.is_rank_zero:
                logger.info(f"{self._phase.name}: resuming after epoch {self._progress.epoch}.")
                self._write_best_and_log()
        with ExitStack() as stack:
            if self._device_context.is_rank_zero:
                log = TensorBoardLog(self._phase.directory, self._progress.steps)
                self._tensorboard_log = stack.enter_context(closing(log))
            self._run_epochs(hook)
        if self._device_context.is_rank_zero:
            self._progress_line.clear()
            shutil.rmtree(self._phase.directory / _SOFT_TARGET_DIRECTORY, ignore_errors=True)
        return self._progress

    def _run_epochs(self, hook: Hook) -> None:
        """Train and validate until the phase ends, calling `hook` after each step."""
        self._start_time = time.monotonic() - self._progress.seconds
        validation_interval_steps = _VALIDATION_INTERVAL_STEPS
        if self.train_state.uses_cuda_graph:
            validation_interval_steps = _CUDA_GRAPH_VALIDATION_INTERVAL_STEPS
        validation_interval_epochs = math.ceil(
            max(
                validation_interval_steps / self._loader.steps_per_epoch,
                _MIN_TRAIN_PIXELS_PER_VAL_PIXEL * self._val_pixel_ratio,
            )
        )
        while self._progress.done < 1:
            loss = self._run_epoch(hook)
            self._device_context.run_on_rank_zero(partial(self._check_finite, loss))
            if self._progress.done >= 1 or self._progress.epoch % validation_interval_epochs == 0:
                self._progress = self._device_context.run_on_rank_zero(partial(self._validate_and_save, loss, hook))

    def _run_epoch(self, hook: Hook) -> torch.Tensor:
        """Train for one epoch or until the phase ends, calling `hook` after each step, and return the mean loss."""
        progress = self._progress
        phase = self._phase
        torch.manual_seed(self._settings.seed + phase.first_epoch + progress.epoch)
        losses = []
        for pixels, targets, soft_targets in self._iterate_epoch():
            self.train_state.freeze_stages(count_frozen_stages(self._settings, phase, progress.done))
            learning_rate = compute_learning_rate(self._settings, phase, progress.done)
            losses.append(self.train_state.step(pixels, targets, learning_rate, soft_targets))
            progress.steps += 1
            progress.seconds = time.monotonic() - self._start_time
            previous_fraction = progress.done
            if phase.minutes:  # clocks differ between processes, and all must take the same steps
                progress.done = self._device_context.run_on_rank_zero(self._compute_completed_fraction)
            else:
                progress.done = self._compute_completed_fraction()
            hook.after_step(progress.done, progress.done - previous_fraction)
            self.train_state.update_ema(progress.steps)
            if self._tensorboard_log:
                self._tensorboard_log.add_step(progress.steps, losses[-1], learning_rate)
                self._show_progress(losses)
            if progress.done >= 1:
                break
        progress.epoch += 1
        return torch.stack(losses).mean()

    def _show_progress(self, losses: list[torch.Tensor]) -> None:
        """Report the progress and the latest of this epoch's `losses`, if a report is due."""
        progress = self._progress
        is_early_step = progress.steps in _EARLY_LOG_STEPS
        if not (is_early_step or self._progress_line.is_due()):
            return
        loss = torch.stack(losses[-_DISPLAYED_LOSS_STEPS:]).mean()
        if is_early_step:  # too early to estimate the remaining time
            logger.info(f"{self._phase.name} step {progress.steps}: loss {loss:.3f}")
        else:
            self._progress_line.update(f"{self._format_progress(progress.epoch + 1)}: loss {loss:.3f}", progress.done)

    def _iterate_epoch(self) -> Iterator[_StepInputs]:
        """Yield the next epoch's batches. Weak augmentation starts within an epoch if that may be the last one."""
        if uses_weak_augmentation(self._settings, self._phase, self._progress.done):
            yield from self._iterate_batches(is_weak_augmentation=True)
            return
        may_be_last_epoch = self._phase.minutes or self._progress.epoch + 1 == self._phase.epochs
        for step_count, batch in enumerate(self._iterate_batches(is_weak_augmentation=False), 1):
            yield batch
            if may_be_last_epoch and uses_weak_augmentation(self._settings, self._phase, self._progress.done):
                remaining_step_count = self._loader.steps_per_epoch - step_count
                yield from islice(self._iterate_batches(is_weak_augmentation=True), remaining_step_count)
                return

    def _iterate_batches(self, is_weak_augmentation: bool) -> Iterator[_StepInputs]:
        """Yield a full epoch of batches, with the teachers' soft targets if there are teachers."""
        epoch = self._progress.epoch
        if self._soft_targets is None:
            for pixels, targets in self._loader.iterate_epoch(self._phase.first_epoch + epoch, is_weak_augmentation):
                yield pixels, targets, None
            return
        # The teachers run on a fixed set of augmented batches. Mirroring them costs nothing, and quadruples the set.
        cached_epochs = self._cached_epochs
        epoch %= math.ceil(_WEAK_CACHED_EPOCH_FRACTION * cached_epochs) if is_weak_augmentation else cached_epochs
        self._soft_targets.open_epoch(f"{'weak' if is_weak_augmentation else 'strong'}-{epoch}")
        batches = self._loader.iterate_epoch(self._phase.first_epoch + epoch, is_weak_augmentation)
        for batch_index, (pixels, targets) in enumerate(batches):
            soft_targets = self._soft_targets.get_targets(batch_index, pixels)
            axes = [axis for axis, probability in self._flip_probabilities.items() if torch.rand(()) < probability]
            size = pixels.shape[1:3]
            yield pixels.flip(axes), flip_boxes(targets, axes, size), flip_boxes(soft_targets, axes, size)
        self._soft_targets.save_epoch()

    def _check_finite(self, loss: torch.Tensor) -> None:
        """Raise QualityError unless `loss` and the EMA's outputs are finite: huge weights overflow only there."""
        with torch.no_grad():
            outputs = self.train_state.ema_model.predict_candidates(make_dummy_input(self.train_state.ema_model))
        if not (loss.isfinite() and outputs.isfinite().all()):
            raise QualityError(
                f"The loss diverged in epoch {self._progress.epoch}. Lower `learning_rate` in the training recipe, "
                "or `rate` in the pruning recipe."
            )

    def _compute_completed_fraction(self) -> float:
        """Return the completed fraction of the phase, by steps or by time, whichever is larger."""
        progress = self._progress
        phase = self._phase
        step_fraction = progress.steps / (phase.epochs * self._loader.steps_per_epoch) if phase.epochs else 0.0
        time_fraction = progress.seconds / (60 * phase.minutes) if phase.minutes else 0.0
        return min(max(step_fraction, time_fraction), 1.0)

    def _format_progress(self, epoch: int) -> str:
        """Return the progress text for `epoch`, counted from 1."""
        progress = self._progress
        phase = self._phase
        total = f"/{phase.epochs}" if phase.epochs else ""
        return f"{phase.name} epoch {epoch}{total}, {progress.done:.0%}, {format_eta(progress.seconds, progress.done)}"

    def _validate_and_save(self, loss: torch.Tensor, hook: Hook) -> TrainProgress:
        """Validate the EMA, log it with `loss` and the metrics of `hook`, save checkpoints, and return the progress."""
        progress = self._progress
        detections = predict_samples(self.train_state.ema_model, self._val_samples)
        metrics = compute_coco_metrics(self._val_samples, detections)
        hook_metrics = hook.get_metrics()
        progress.seconds = time.monotonic() - self._start_time
        row = {
            "epoch": progress.epoch,
            "steps": progress.steps,
            "seconds": round(progress.seconds, 1),
            "loss": loss.item(),
        }
        if self._phase.selects_last_epoch:
            row["merit"] = progress.done
        else:
            row["merit"] = compute_fitness(self._val_samples, detections, metrics, progress.done)
        progress.history.append(row | {"map50": metrics.map50, "map": metrics.map} | hook_metrics)
        assert self._tensorboard_log
        self._tensorboard_log.add_validation(progress.history[-1])
        self.train_state.save(self._phase.directory / LAST_CHECKPOINT, asdict(progress), hook.get_state())
        is_best = self._write_best_and_log()
        message = f"{self._format_progress(progress.epoch)}: loss {loss:.3f}, val {metrics}"
        for name, value in hook_metrics.items():
            message += f", {name.replace('_', ' ')} {value:.1%}"
        if is_best:
            message += " *"
        self._progress_line.reset_interval()
        logger.info(message)
        return progress

    def _write_best_and_log(self) -> bool:
        """Write the training log and, if the last epoch is the best, the best checkpoint. Return whether it is.

        Both derive from the last checkpoint, so a resumed run can write them again.
        """
        progress = self._progress
        directory = self._phase.directory
        is_best = progress.get_best_epoch() is progress.history[-1]
        if is_best:
            save_checkpoint(directory / BEST_CHECKPOINT, self.train_state.ema_model, {"epoch": progress.epoch})
        write_training_log(directory, progress.history)
        return is_best
