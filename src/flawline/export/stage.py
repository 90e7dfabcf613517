"""The export stage: reuses or rewrites a run's model files, and reports on them."""

import logging
from pathlib import Path
from typing import Any

from flawline import __version__
from flawline.artifacts.model_file import ModelFile, ModelInfo
from flawline.artifacts.run_directory import REPORT_FILE, RunDirectory
from flawline.artifacts.stage_results import ExportResult, PruneResult
from flawline.artifacts.stored_settings import dump_settings
from flawline.data.dataset import Dataset
from flawline.data.loader import Sources
from flawline.data.run_dataset import load_run_dataset
from flawline.evaluate.anomaly_scores import UNKNOWN_ESCAPE_RATE
from flawline.export.exporter import Exporter
from flawline.export.fps_check import check_frame_rate
from flawline.export.settings import ExportSettings
from flawline.export.tuning_carryover import format_tune_command, read_tuned_files
from flawline.inference.backends.registry import (
    BACKENDS,
    choose_model_file,
    get_cpu_backend,
    get_unavailable_reason,
)
from flawline.report.run_report import ensure_run_report
from flawline.utils.errors import FlawlineError, QualityError
from flawline.utils.files import compute_hash, read_bytes

logger = logging.getLogger(__name__)

_GPU_BACKEND = next(name for name, backend in BACKENDS.items() if backend.is_gpu)
_ADVICE_BY_TASK = {
    "detect": "Train it for more minutes or epochs, or on more labelled defects, and export again.",
    "anomaly": "Train it at a larger size, on tiles or with boxed defects, or set its threshold with `flawline tune`.",
}


class UnfitModelError(QualityError):
    """The files were written, but the model misses most defects. `result` is what `export` would have returned."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


def export(
    run: str | Path, *, data: Sources | None = None, recipe: str | Path | None = None, **options: Any
) -> dict[str, Any]:
    """Write `run/export/`. Returns `files` (target to path), `rejected` (targets over budget) and their scores.

    Args:
        run: The directory of a trained run.
        data: Where the run's data is now, if it has moved.
        recipe: A TOML file of `ExportSettings`.
        options: Settings that take precedence over the recipe's.

    Raises:
        UnfitModelError: If the model misses most defective val images. Its files are written first, marked as unfit.
    """
    settings = ExportSettings.resolve(recipe, options)
    run_directory = RunDirectory(run)
    run_directory.require_training_record()
    directory = run_directory.export.directory
    with run_directory.acquire_lock():
        export_result = _export_if_outdated(run_directory, load_run_dataset(run_directory, data), settings)
        ensure_run_report(run_directory)
        # Read from the files, since `flawline tune` may have changed their fitness after the export.
        reference = ModelFile.read(directory / "fp32.onnx").info
        cpu_file = choose_model_file(directory, get_cpu_backend())
        gpu_file = choose_model_file(directory, _GPU_BACKEND)
        pruning = run_directory.prune.load_completed()
    frame_rate_warning = None
    if pruning:
        frame_rate_warning = check_frame_rate(
            PruneResult.from_record(pruning),
            cpu_file.info,
            gpu_file.info,
            export_result.targets,
            has_profile=pruning.inputs["profile"] is not None,
        )
    result = export_result.to_dict() | {
        "files": {target: str(directory / f"{target}.onnx") for target in export_result.targets},
        "engines": {path.stem: str(path) for path in sorted(directory.glob("*.engine"))},
        "rejected": [target for target, row in export_result.targets.items() if row.rejected],
        "unfit": reference.unfit,
        "undetected_classes": list(reference.undetected_classes),
        "frame_rate_warning": frame_rate_warning,
    }
    if reference.unfit:
        report_path = run_directory.directory / REPORT_FILE
        raise UnfitModelError(
            f"This model is not fit for a line: {reference.unfit}, so `flawline run` refuses its files. "
            f"{_ADVICE_BY_TASK[reference.task]} The files are in "
            f"{directory} for eval, predict and bench, and {report_path} shows what they miss.",
            result,
        )
    if reference.task == "anomaly" and export_result.checkpoint.auroc is None:
        logger.warning(UNKNOWN_ESCAPE_RATE)
    if reference.undetected_classes:
        logger.warning(
            f"At its thresholds this model finds no {', '.join(reference.undetected_classes)} in val, and the "
            "station will raise an alarm for that. Train it for longer, or label more such defects."
        )
    if frame_rate_warning:
        logger.warning(frame_rate_warning)
    for device, path, source in (("Jetson or NVIDIA GPU", gpu_file.path, "csi:0"), ("CPU", cpu_file.path, "0")):
        logger.info(f"For a {device}, copy {path} and run there: flawline run {path.name} --source {source}")
    return result


def _export_if_outdated(run: RunDirectory, dataset: Dataset, settings: ExportSettings) -> ExportResult:
    """Return the stored result if the run's files are current, and else write them. The caller holds the lock."""
    checkpoint = run.get_latest_checkpoint()
    checkpoint_hash = compute_hash(read_bytes(checkpoint))
    inputs = {
        "checkpoint": checkpoint_hash,
        "data": dataset.compute_fingerprint(),
        "tensorrt": not get_unavailable_reason(_GPU_BACKEND),
    }
    inputs |= dump_settings(settings)
    _, stored_inputs = run.export.match_stored_inputs(settings, inputs)
    cached_values = run.export.load_cached_result(stored_inputs)
    if cached_values:
        result = ExportResult.from_dict(cached_values)
        if all(_is_current(run.export.directory / f"{target}.onnx", checkpoint_hash) for target in result.targets):
            logger.info(f"{run.export.directory} is up to date.")
            return result

    tuned_files = read_tuned_files(run.export.find_latest_directory())
    carried_tunings: dict[str, ModelInfo] = {
        target: file.info
        for target, file in tuned_files.items()
        if file.info.origin.get("checkpoint") == checkpoint_hash and target in ("fp32", *settings.targets)
    }
    run.export.begin(inputs)
    origin = {"flawline": __version__, "stage": checkpoint.parent.name, "checkpoint": checkpoint_hash}
    exporter = Exporter(checkpoint, dataset, settings, run.export.partial_directory, origin, carried_tunings)
    dropped_targets = [target for target in tuned_files if target not in carried_tunings]
    result = exporter.write_files().model_copy(update={"dropped_tunings": dropped_targets})
    run.export.commit(inputs, result.to_dict())
    if dropped_targets:
        logger.warning(
            f"The thresholds that were tuned for {', '.join(dropped_targets)} belong to other weights or files, "
            f"so this export does not have them. The tuned files are kept under {run.directory / 'earlier'}. To tune "
            f"the new ones: {format_tune_command(tuned_files[dropped_targets[0]].info, run.directory)}"
        )
    return result


def _is_current(path: Path, checkpoint_hash: str) -> bool:
    """Return whether the model file `path` is intact, matches `checkpoint_hash`, and has the current metadata."""
    try:
        info = ModelFile.read(path).info
    except FlawlineError:
        return False
    return info.origin.get("checkpoint") == checkpoint_hash and info.frame_range is not None
