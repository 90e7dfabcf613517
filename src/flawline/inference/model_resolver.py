"""Resolves a MODEL argument: a file, a run directory, an export directory or the name of a packaged model."""

from collections.abc import Sequence
from pathlib import Path

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.run_directory import BEST_CHECKPOINT, RunDirectory
from flawline.utils.errors import FlawlineError

PACKAGED_MODELS_DIRECTORY = Path(__file__).parent.parent / "packaged"
CHECKPOINT_SUFFIX = ".safetensors"


def resolve_model_path(model: str | Path) -> Path:
    """Return the file or export directory that `model` names. A run with no export gives its latest checkpoint."""
    path = _find_existing_path(model)
    if path.is_file() or _is_export_directory(path):
        return path
    run = RunDirectory(path)
    if run.export.load_completed():
        return run.export.directory
    return resolve_checkpoint_path(path)


def resolve_checkpoint_path(model: str | Path) -> Path:
    """Return the checkpoint that `model` names: the file itself, a directory's best one, or a run's latest one."""
    path = _find_existing_path(model)
    if path.is_file():
        return path
    if (path / BEST_CHECKPOINT).is_file():
        return path / BEST_CHECKPOINT
    return RunDirectory(path).get_latest_checkpoint()


def _list_target_paths(directory: Path, targets: Sequence[str]) -> list[Path]:
    """Return the paths of the model files for `targets` that exist in the export `directory`, in that order."""
    paths = [directory / f"{target}.onnx" for target in targets]
    existing_paths = [path for path in paths if path.is_file()]
    if not existing_paths:
        names = " or ".join(path.name for path in paths)
        raise FlawlineError(f"{directory} has no {names}. Name the model file itself, or export again.")
    return existing_paths


def read_accepted_model_files(directory: Path, targets: Sequence[str]) -> list[ModelFile]:
    """Return the model files for `targets` in the export `directory`, without those that the accuracy gate rejected.

    If it rejected all, all are returned: the station refuses them, and the other commands can examine them.
    """
    files = [ModelFile.read(path) for path in _list_target_paths(directory, targets)]
    return [file for file in files if not file.info.rejected] or files


def _is_export_directory(directory: Path) -> bool:
    """Return whether `directory` contains an ONNX file."""
    return any(directory.glob("*.onnx"))


def _find_existing_path(model: str | Path) -> Path:
    """Return the packaged model's directory or the existing path that `model` names."""
    path = Path(model).expanduser()
    packaged_directories = {directory.name: directory for directory in PACKAGED_MODELS_DIRECTORY.iterdir()}
    if str(model) in packaged_directories:
        # A local model of the same name shadows the packaged one, and a data set of that name does not.
        is_local_model = path.is_file() or _is_export_directory(path) or RunDirectory(path).train.load_completed()
        if not is_local_model:
            return packaged_directories[str(model)]
    if not path.exists():
        names = ", ".join(sorted(packaged_directories))
        raise FlawlineError(f"{model} does not exist. Give a model file, a run directory or one of: {names}.")
    return path
