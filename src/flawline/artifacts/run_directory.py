"""The layout of a run directory. A stage works in `STAGE.partial/`, which one rename turns into `STAGE/`."""

import itertools
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flawline.artifacts.stored_settings import SettingsT, list_changed_inputs, restore_settings
from flawline.utils.errors import FlawlineError
from flawline.utils.files import get_natural_sort_key, lock_directory, remove_partial_files
from flawline.utils.schema import VersionedModel

STAGES = ("train", "prune", "export")
BEST_CHECKPOINT = "best.safetensors"
STAGE_FILE = "stage.json"
REPORT_FILE = "report.html"
_SUPERSEDED_DIRECTORY = "earlier"


class StageRecord(VersionedModel):
    """The content of stage.json. `flawline.artifacts.stage_results` has the schema of each stage's `result`."""

    inputs: dict[str, Any]  # everything that the result depends on
    result: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class StageDirectory:
    """The completed, interrupted and superseded work of the stage `name` in `run_directory`."""

    def __init__(self, run_directory: Path, name: str) -> None:
        self.name = name
        self.directory = run_directory / name
        self.partial_directory = run_directory / f"{name}.partial"

    def load_completed(self) -> StageRecord | None:
        """Return the record of the completed stage, or None if there is none."""
        return _load_if_present(self.directory)

    def load_partial(self) -> StageRecord | None:
        """Return the record of work that is in progress or was interrupted, or None if there is none."""
        return _load_if_present(self.partial_directory)

    def load_superseded(self) -> list[StageRecord]:
        """Return the records of the results that later ones replaced."""
        paths = self.directory.parent.glob(f"{_SUPERSEDED_DIRECTORY}/*/{self.name}/{STAGE_FILE}")
        return [StageRecord.load(path) for path in sorted(paths)]

    def find_latest_directory(self) -> Path | None:
        """Return the directory of the current result, or else of the one that was replaced last."""
        if self.load_completed():
            return self.directory
        paths = self.directory.parent.glob(f"{_SUPERSEDED_DIRECTORY}/*/{self.name}/{STAGE_FILE}")
        return max((path.parent for path in paths), key=get_natural_sort_key, default=None)

    def match_stored_inputs(
        self,
        settings: SettingsT,
        inputs: dict[str, Any],
        *,
        ignore_on_resume: Collection[str] = (),
        keep_stored_defaults: bool = True,
    ) -> tuple[SettingsT, dict[str, Any]]:
        """Return the stored settings and inputs if they are equivalent to the requested ones, and else those.

        The returned inputs compare equal to the record's, so `load_cached_result` and `begin` recognise work that an
        earlier release stored, and the returned settings resume it as it was started.

        Args:
            settings: The requested settings.
            inputs: The requested inputs, which include `dump_settings(settings)`.
            ignore_on_resume: Names of settings that interrupted work does not depend on. They keep the requested value.
            keep_stored_defaults: See `list_changed_inputs`.
        """
        for record, ignore in ((self.load_completed(), ()), (self.load_partial(), ignore_on_resume)):
            if record and not list_changed_inputs(
                self.name, record.inputs, inputs, settings, ignore=ignore, keep_stored_defaults=keep_stored_defaults
            ):
                values = record.inputs["settings"] | {name: inputs["settings"][name] for name in ignore}
                return restore_settings(record.inputs, settings, ignore), record.inputs | {"settings": values}
        return settings, inputs

    def load_cached_result(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """Return the completed result if it was computed from `inputs`, and else None."""
        record = self.load_completed()
        return record.result if record and record.inputs == inputs else None

    def begin(self, inputs: dict[str, Any]) -> None:
        """Prepare the partial directory: keep interrupted work on the same `inputs`, and delete any other."""
        record = self.load_partial()
        if record is None or record.inputs != inputs:
            # The record goes first, so that a half-deleted directory is never resumed.
            (self.partial_directory / STAGE_FILE).unlink(missing_ok=True)
            shutil.rmtree(self.partial_directory, ignore_errors=True)
            StageRecord(inputs=inputs).save(self.partial_directory / STAGE_FILE)

    def commit(self, inputs: dict[str, Any], result: dict[str, Any]) -> None:
        """Publish the partial directory with `inputs` and `result`.

        The results that it outdates, those of later stages included, move to `earlier/`.
        """
        StageRecord(inputs=inputs, result=result).save(self.partial_directory / STAGE_FILE)
        remove_partial_files(self.partial_directory)
        run_directory = self.directory.parent
        (run_directory / REPORT_FILE).unlink(missing_ok=True)  # a kill may leave none, and must not leave a stale one
        dependent_directories = [run_directory / name for name in STAGES[STAGES.index(self.name) :]]
        outdated_directories = [directory for directory in dependent_directories if directory.exists()]
        if outdated_directories:
            candidates = (run_directory / _SUPERSEDED_DIRECTORY / str(number) for number in itertools.count(1))
            destination = next(path for path in candidates if not path.exists())
            destination.mkdir(parents=True)
            for directory in reversed(outdated_directories):
                directory.rename(destination / directory.name)
        self.partial_directory.rename(self.directory)


def _load_if_present(directory: Path) -> StageRecord | None:
    """Return the stage record in `directory`, or None if it has none."""
    return StageRecord.load(directory / STAGE_FILE) if (directory / STAGE_FILE).is_file() else None


class RunDirectory:
    """The train, prune and export stages in `directory`."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.train = StageDirectory(self.directory, "train")
        self.prune = StageDirectory(self.directory, "prune")
        self.export = StageDirectory(self.directory, "export")

    @classmethod
    def find_containing(cls, path: Path) -> "RunDirectory | None":
        """Return the trained run that is `path`, or that contains the model file or model directory `path`."""
        path = path.expanduser()
        # The name of a packaged model is no path, so the working directory must not be taken for its run.
        is_model = path.is_file() or (path / BEST_CHECKPOINT).is_file() or any(path.glob("*.onnx"))
        parents = path.resolve().parents[:2] if is_model else ()
        runs = map(cls, (path, *parents))
        return next((run for run in runs if (run.train.directory / STAGE_FILE).is_file()), None)

    def require_training_record(self) -> StageRecord:
        """Return the record of the completed training. Raise FlawlineError if there is none."""
        if record := self.train.load_completed():
            return record
        if self.train.load_partial():
            raise FlawlineError(
                f"Training in {self.directory} has not finished. Repeat the train command to resume it."
            )
        raise FlawlineError(
            f"{self.directory} is not a trained run. Make one: flawline train DATA --out {self.directory}"
        )

    def get_latest_checkpoint(self) -> Path:
        """Return the path of the pruned checkpoint if there is one, and else of the trained one."""
        self.require_training_record()
        return (self.prune if self.prune.load_completed() else self.train).directory / BEST_CHECKPOINT

    def acquire_lock(self) -> AbstractContextManager[object]:
        """Lock the run against other commands until the returned context exits."""
        return lock_directory(self.directory)
