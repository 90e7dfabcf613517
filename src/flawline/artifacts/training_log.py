"""A training phase's log: one line of JSON for each validated epoch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flawline.utils.files import read_text, write_atomically
from flawline.utils.schema import VersionedModel

TRAINING_LOG_FILE = "metrics.jsonl"


class _EpochRecord(VersionedModel):
    """One line of the log. The field names are stored keys."""

    epoch: int
    steps: int
    seconds: float
    loss: float
    merit: float  # the score by which the best epoch is chosen
    map50: float
    map: float
    silent_channels: float | None = None  # fraction of channels at zero, in sparsity training


def write_training_log(directory: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Replace the log in `directory` with `rows`, one for each epoch."""
    lines = (_EpochRecord(**row).model_dump_json(exclude_none=True) + "\n" for row in rows)
    write_atomically(directory / TRAINING_LOG_FILE, "".join(lines))


def read_training_log(directory: Path) -> list[dict[str, Any]]:
    """Return the rows of the log in `directory`."""
    path = directory / TRAINING_LOG_FILE
    return [_EpochRecord.parse(line, path).model_dump(exclude_none=True) for line in read_text(path).splitlines()]
