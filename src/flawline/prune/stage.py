"""The pruning stage: sparsity training, channel removal and fine-tuning."""

import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from flawline.artifacts.device_profile import DeviceProfile
from flawline.artifacts.run_directory import BEST_CHECKPOINT, STAGE_FILE, RunDirectory
from flawline.artifacts.stage_results import MapScores, PruneResult, TrainResult, load_train_result
from flawline.artifacts.stored_settings import dump_settings
from flawline.data.dataset import Dataset
from flawline.data.image_use import resolve_image_record
from flawline.data.loader import Sources
from flawline.data.run_dataset import load_run_dataset
from flawline.models.checkpoint import load_checkpoint
from flawline.models.detection_model import DetectionModel
from flawline.models.flops import compute_gamma_histogram
from flawline.prune.evaluation import check_accuracy_drop, check_fitness_kept, compare_models, load_timing_frames
from flawline.prune.fps_search import FpsSearch
from flawline.prune.importance import CRITERIA
from flawline.prune.pruner import Pruner, PruningPlan
from flawline.prune.settings import DEFAULT_SPEEDUP, PruneSettings
from flawline.prune.sparsity import SparsityHook
from flawline.report.run_report import ensure_run_report
from flawline.train.auto_config import can_freeze_first_stage
from flawline.train.device import DeviceContext, open_device_context
from flawline.train.image_lineage import add_image_records
from flawline.train.schedule import Phase
from flawline.train.settings import TrainSettings
from flawline.train.teachers import check_teachers, locate_teachers
from flawline.train.trainer import Hook, Trainer, TrainProgress
from flawline.train.validation import write_error_analysis
from flawline.utils.errors import FlawlineError
from flawline.utils.files import compute_hash, read_bytes, write_atomically

logger = logging.getLogger(__name__)

_SPARSITY_EPOCH_FRACTION = 0.2
_FINETUNE_EPOCH_FRACTION = 0.3  # fraction of the training's epochs
_PLAN_FILE = "cut.json"
_TRAINING_OVERRIDES = {"distillation", "rest_first_stage", "seed"}  # also keys of the training recipe
# A teacher is identified by the hash of its weights, so its path may change.
_IGNORED_ON_RESUME = ("max_drop", "max_recall_drop", "control", "teacher")


def prune(
    run: str | Path, *, data: Sources | None = None, recipe: str | Path | None = None, **options: Any
) -> dict[str, Any]:
    """Prune a run's trained model, or resume. Returns `before` and `after`, each with its cost and val metrics.

    An anomaly model has nothing to prune, and gives only its `task` and a `speedup` of 1.

    Args:
        run: The directory of a trained run.
        data: Where the run's data is now, if it has moved.
        recipe: A TOML file of `PruneSettings`.
        options: Settings that take precedence over the recipe's.

    Raises:
        QualityError: If `fps` cannot be reached, the accuracy drop exceeds a limit, or pruning makes the model unfit.
            The run then stays unpruned.
    """
    settings = PruneSettings.resolve(recipe, options)
    if settings.fps and settings.speedup:
        raise FlawlineError("`fps` chooses the speed-up itself. Omit `speedup`.")
    if settings.profile and not settings.fps:
        raise FlawlineError("`profile` names the device that `fps` is for. Add `fps`.")
    run_directory = RunDirectory(run)
    if load_train_result(run_directory.require_training_record()).task == "anomaly":
        logger.info(
            "There is nothing to prune: an anomaly model has no memory bank, and its backbone is not trained.\n"
            f"Next: flawline export {run}"
        )
        return {"task": "anomaly", "speedup": 1.0}
    with open_device_context(settings.device) as device_context, device_context.lock_run(run_directory):
        dataset = device_context.run_on_rank_zero(lambda: load_run_dataset(run_directory, data))
        settings, inputs = device_context.run_on_rank_zero(lambda: resolve_inputs(run_directory, dataset, settings))
        pruning = Pruning(run_directory, dataset, settings, device_context)
        cached_result = run_directory.prune.load_cached_result(inputs)
        result = PruneResult.from_dict(cached_result) if cached_result else pruning.execute(inputs)
        if device_context.is_rank_zero:
            ensure_run_report(run_directory)
            logger.info(f"{format_summary(result)}\nNext: flawline export {run}")
        return result.to_dict()


def resolve_inputs(
    run: RunDirectory, dataset: Dataset, settings: PruneSettings
) -> tuple[PruneSettings, dict[str, Any]]:
    """Return the settings to prune with and all that the result depends on, as stored if the run has them already."""
    inputs = {
        "checkpoint": compute_hash(read_bytes(run.train.directory / BEST_CHECKPOINT)),
        "data": dataset.compute_fingerprint(),
        "profile": DeviceProfile.load(settings.profile).model_dump(mode="json") if settings.profile else None,
    } | dump_settings(settings, exclude={"device", "profile"})
    if settings.teacher:
        inputs["teacher_weights"] = [compute_hash(read_bytes(teacher)) for teacher in locate_teachers(settings.teacher)]
    return run.prune.match_stored_inputs(settings, inputs, ignore_on_resume=_IGNORED_ON_RESUME)


class Pruning:
    """Prunes the trained checkpoint of `run` under `settings`, and trains it on `dataset` in `device_context`."""

    def __init__(
        self, run: RunDirectory, dataset: Dataset, settings: PruneSettings, device_context: DeviceContext
    ) -> None:
        self._run = run
        self._dataset = dataset
        self._settings = settings
        self._device_context = device_context
        self._trained_checkpoint = run.train.directory / BEST_CHECKPOINT
        self._trained_network = load_checkpoint(self._trained_checkpoint).network.to(device_context.device)
        self._profile = DeviceProfile.load(settings.profile) if settings.profile else None
        training_record = run.require_training_record()
        # Pruning also changes the stages that the training froze, so they must be trainable.
        overrides = {"freeze": 0} | settings.model_dump(include=_TRAINING_OVERRIDES, exclude_none=True)
        stored_settings = training_record.inputs["settings"]
        overrides["distillation"] = stored_settings.get("distillation", {}) | overrides["distillation"]
        self._train_settings = TrainSettings.parse(
            json.dumps(stored_settings | overrides), run.train.directory / STAGE_FILE
        )
        epochs = TrainResult.from_record(training_record).epochs
        partial_directory = run.prune.partial_directory
        self._penalty = CRITERIA[settings.method].penalty
        sparsity_epochs = settings.sparsity_epochs or math.ceil(_SPARSITY_EPOCH_FRACTION * epochs)
        finetune_epochs = settings.finetune_epochs or math.ceil(_FINETUNE_EPOCH_FRACTION * epochs)
        sparsity_fraction = sparsity_epochs / (sparsity_epochs + finetune_epochs)
        if not self._penalty:  # so that every method gets the same number of epochs
            finetune_epochs += sparsity_epochs
            sparsity_epochs = 0
            sparsity_fraction = 0
        # As in training, a time limit replaces the default number of epochs, and caps one that is set.
        has_epoch_limit = not settings.minutes or settings.sparsity_epochs or settings.finetune_epochs
        self._completed_epochs: dict[str, int] = {}  # by the name of the phase
        teachers = locate_teachers(settings.teacher)
        check_teachers(teachers, self._trained_network.config, dataset)
        image_record = resolve_image_record(self._trained_checkpoint, self._trained_network.config.image_record)
        add_image_records(self._trained_network, image_record, teachers)
        if not teachers and settings.distil and self._trained_network.head.SUPPORTS_DISTILLATION:
            teachers = (self._trained_checkpoint,)
        freezes_first_stage = self._train_settings.rest_first_stage and can_freeze_first_stage(
            dataset.get_split("train"), self._trained_network.config
        )
        self._sparsity_phase = Phase(
            "Sparsity",
            partial_directory / "sparsity",
            sparsity_epochs if has_epoch_limit else None,
            settings.minutes and settings.minutes * sparsity_fraction,
            settings.rate,
            epochs,
            decays_learning_rate=False,
        )
        self._finetune_phase = Phase(
            "Fine-tuning",
            partial_directory / "finetune",
            finetune_epochs if has_epoch_limit else None,
            settings.minutes and settings.minutes * (1 - sparsity_fraction),
            settings.rate,
            epochs + sparsity_epochs,
            teachers=teachers,
            freezes_first_stage=freezes_first_stage,
            selects_last_epoch=settings.select_last_epoch,
        )

    def execute(self, inputs: dict[str, Any]) -> PruneResult:
        """Prune, fine-tune and evaluate, and commit the result for `inputs` to the run."""
        checkpoint, details = self.fit_pruned_model(inputs)
        if self._settings.control and details["speedup"] != 1:
            best_epoch = self.fit_control()[1].get_best_epoch()
            details["control"] = MapScores(map50=best_epoch["map50"], map=best_epoch["map"])
        return self._device_context.run_on_rank_zero(lambda: self._evaluate_and_commit(checkpoint, inputs, details))

    def fit_pruned_model(self, inputs: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
        """Prune and fine-tune, or resume, for `inputs`. Return the best checkpoint and known `PruneResult` fields."""
        train_samples = self._dataset.get_split("train")
        pruner = Pruner(self._trained_network, train_samples, self._settings, self._train_settings.augmentation)
        plan = self._device_context.run_on_rank_zero(lambda: self._load_or_create_plan(inputs, pruner))
        details = plan.model_dump(mode="json", include={"speedup", "dropped", "rates", "rated_on"})
        details |= {"method": self._settings.method, "fps": self._settings.fps, "epochs": 0, "control": None}
        details |= {
            "scales": {"trained": compute_gamma_histogram(self._trained_network)},
            "widths": {},
            "left_whole": [],
        }
        if plan.speedup == 1:
            return self._trained_checkpoint, details

        network, graph, selector = pruner.prepare_model(plan)
        if self._penalty:
            sparsity_hook = SparsityHook(graph.groups, selector, self._penalty)
            self._train_phase(network, self._sparsity_phase, sparsity_hook)
            details |= sparsity_hook.get_metrics()
            details["scales"]["after sparsity training"] = compute_gamma_histogram(network)
        prune_masks = sparsity_hook.prune_masks if self._penalty else selector.select_channels()
        kept_counts = graph.count_kept_channels(prune_masks)
        widths = {group.name: (group.width, kept_counts[group.name]) for group in graph.groups}
        details |= {"widths": widths, "left_whole": graph.unprunable_layers}
        graph.remove_channels(prune_masks)
        self._train_phase(network, self._finetune_phase)
        details["epochs"] = sum(self._completed_epochs.values())
        return self._finetune_phase.directory / BEST_CHECKPOINT, details

    def _load_or_create_plan(self, inputs: dict[str, Any], pruner: Pruner) -> PruningPlan:
        """Return the stored plan of interrupted work on `inputs`, or begin the stage with a new one from `pruner`."""
        resume_inputs = _get_resume_inputs(inputs)
        stage = self._run.prune
        plan_path = stage.partial_directory / _PLAN_FILE
        partial_record = stage.load_partial()
        if partial_record and _get_resume_inputs(partial_record.inputs) == resume_inputs and plan_path.is_file():
            return PruningPlan.load(plan_path)
        plan = self._create_plan(pruner)  # before any write, since it can raise
        stage.begin(resume_inputs)
        plan.save(plan_path)
        return plan

    def _create_plan(self, pruner: Pruner) -> PruningPlan:
        """Return the plan of `pruner` for the `fps` or `speedup` setting, or raise if that cannot be reached."""
        if self._settings.fps:
            frames = load_timing_frames(self._dataset.get_split("val"))
            return FpsSearch(pruner, frames, self._profile).find_min_speedup(self._settings.fps)
        speedup = self._settings.speedup or DEFAULT_SPEEDUP
        max_speedup = pruner.compute_max_speedup()
        if speedup > max_speedup:
            raise FlawlineError(
                f"`speedup` {speedup:g} would prune layers below their floor. The maximum is "
                f"{math.floor(10 * max_speedup) / 10:g}; reduce it, or lower `floor` in the recipe."
            )
        return pruner.create_plan(speedup)

    def _train_phase(self, network: DetectionModel, phase: Phase, hook: Hook | None = None) -> TrainProgress:
        """Train `network` in place for `phase`, or resume it. `hook` runs after each step."""
        progress = Trainer(network, self._dataset, self._train_settings, phase, self._device_context).fit(hook)
        self._completed_epochs[phase.name] = progress.epoch
        return progress

    def fit_control(self) -> tuple[Path, TrainProgress]:
        """Train an unpruned copy with the same epochs, images, teacher and learning rates, and no penalty.

        Returns its best checkpoint and the progress of its last phase.
        """
        network = load_checkpoint(self._trained_checkpoint).network
        phases = [self._sparsity_phase, self._finetune_phase] if self._penalty else [self._finetune_phase]
        for phase in phases:
            if phase.name in self._completed_epochs:  # in the same time, the larger model would get fewer epochs
                phase = replace(phase, epochs=self._completed_epochs[phase.name], minutes=None)
            directory = phase.directory.with_name(f"control-{phase.directory.name}")
            progress = self._train_phase(network, replace(phase, name="Control", directory=directory))
        return directory / BEST_CHECKPOINT, progress

    def _evaluate_and_commit(self, checkpoint: Path, inputs: dict[str, Any], details: dict[str, Any]) -> PruneResult:
        """Measure the pruned `checkpoint`, and commit it with `inputs` and `details` if it is accurate enough."""
        network = load_checkpoint(checkpoint).network.to(self._device_context.device)
        comparison = compare_models(self._trained_network, network, self._dataset.get_split("val"))
        check_accuracy_drop(comparison.before, comparison.after, self._settings)
        result = PruneResult(**comparison._asdict(), **details)
        analysis = write_error_analysis(network, self._dataset, self._run.prune.partial_directory)
        check_fitness_kept(self._trained_network, analysis.verdicts, self._dataset.get_split("val"), self._settings)
        write_atomically(self._run.prune.partial_directory / BEST_CHECKPOINT, read_bytes(checkpoint))
        self._run.prune.commit(inputs, result.to_dict())
        return result


def _get_resume_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return `inputs` without the settings that may change on resume.

    Work that exceeded an accuracy limit is thus kept for another attempt with a wider limit, or with a control.
    """
    return inputs | {"settings": inputs["settings"] | dict.fromkeys(_IGNORED_ON_RESUME)}


def format_summary(result: PruneResult) -> str:
    """Return the size, accuracy and latency in `result` as lines of text for the log."""
    if result.speedup == 1:
        return f"The trained model already reaches {result.fps:g} FPS with {result.rated_on}, so nothing is pruned."
    lines = [
        f"{label:7} {scores.params / 1e6:.2f} M parameters, {scores.gflops:.3f} GFLOPs, val mAP50 "
        f"{100 * scores.map50:.1f}, p50 {scores.latency_ms.p50:.2f} ms, p99 {scores.latency_ms.p99:.2f} ms"
        for label, scores in (("Before", result.before), ("After", result.after))
    ]
    if result.control:
        lines.append(f"Control val mAP50 {100 * result.control.map50:.1f}, unpruned, with the same extra epochs")
    if result.fps:
        measured_fps = 1000 / result.after.latency_ms.p50
        lines.append(
            f"It was pruned for {result.fps:g} FPS with {result.rated_on}, and here now gives {measured_fps:.0f}"
        )
    if result.left_whole:
        lines.append(f"Left whole: {', '.join(result.left_whole)}")
    speedup_text = f"{result.measured_speedup}× as fast" if result.measured_speedup else "no speed-up"
    lines.append(f"Measured with {result.timed_with}: {speedup_text}.")
    return "\n".join(lines)
