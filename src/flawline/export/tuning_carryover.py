"""Carries the thresholds that `flawline tune` set from one export of a run to the next."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from flawline.artifacts.model_file import EXPORT_TARGETS, ModelFile, ModelInfo
from flawline.utils.errors import FlawlineError


def read_tuned_files(export_directory: Path | None) -> dict[str, ModelFile]:
    """Return the tuned model files in `export_directory` by target. A missing or damaged file has no tuning to read."""
    if export_directory is None:
        return {}
    files: dict[str, ModelFile] = {}
    for target in EXPORT_TARGETS:
        with suppress(FlawlineError):
            file = ModelFile.read(export_directory / f"{target}.onnx")
            if file.info.tuning:
                files[target] = file
    return files


def get_carried_tuning(previous: ModelInfo, identity: str) -> dict[str, Any]:
    """Return the tuning record of the file `previous` for a new graph of the same checkpoint, with hash `identity`.

    A changed graph, as after a new INT8 calibration, gives slightly different scores, so the rate is no longer proven.
    """
    assert previous.tuning
    return previous.tuning if previous.identity == identity else previous.tuning | {"proven": False}


def format_tune_command(info: ModelInfo, run_directory: Path) -> str:
    """Return the command that repeats the tuning of `info` on the run in `run_directory`."""
    assert info.tuning
    targets = {"--max-escape": info.tuning["max_escape"], "--max-false-reject": info.tuning.get("max_false_reject")}
    options = " ".join(f"{option} {100 * rate:g}%" for option, rate in targets.items() if rate is not None)
    return f"flawline tune {run_directory} DATA {options}"
