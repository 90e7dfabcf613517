"""Appends results to a JSON lines file, which one station at a time may write."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from flawline.station.inspection.result import Result
from flawline.station.outputs.base import DataLoss, StorageOutput, write_json_lines
from flawline.utils.errors import FlawlineError
from flawline.utils.files import get_file_identity

logger = logging.getLogger(__name__)

LOG_SUFFIXES = (".jsonl", ".json")
# How the first line of a log begins, with every number as 0: a result, or the totals of a run without results.
_SIGNATURES = (
    b'{"id": 0, "kind": "frame", "frame": ',
    b'{"id": 0, "kind": "gap", "frame": ',
    b'{"id": 0, "kind": "part", "frame": ',
    b'{"captured": 0, "inspected": ',
)
_HEAD_BYTES = 128


class ResultLog(StorageOutput):
    """Appends one line for each result to `path`, and the totals when the run ends."""

    name = "json"
    max_batch_size = 64

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._file: FileIO | None = _open_for_append(path)
        self._stored_count = 0

    def needs_image(self, result: Result) -> bool:
        """Return False for every `result`."""
        return False

    def write_batch(self, results: Sequence[Result]) -> None:
        """Append one line for each of `results`."""
        self._append([result.to_record() for result in results])
        self._stored_count += len(results)

    def on_idle(self) -> None:
        """Reopen the log if it was deleted or moved."""
        self._get_current_file()

    def close(self, totals: dict[str, Any] | None) -> None:
        """Append `totals`, if there are any, and close the file."""
        try:
            if totals:
                self._append([totals])
        finally:
            if self._file is not None:
                self._file.close()

    def _append(self, records: Sequence[dict[str, Any]]) -> None:
        """Append all of `records` or, after an error, none."""
        file = self._get_current_file()
        size_before = os.fstat(file.fileno()).st_size
        try:
            write_json_lines(file.fileno(), records)
        except OSError as error:
            with suppress(OSError):  # a pipe cannot be truncated
                file.truncate(size_before)  # a full disk leaves part of a line, which the next line would join
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _get_current_file(self) -> FileIO:
        """Return the file that the path names now, opening a new one if the last was deleted, replaced or moved."""
        if self._file is not None:
            file_status = os.fstat(self._file.fileno())
            if get_file_identity(self._path) == (file_status.st_dev, file_status.st_ino):
                return self._file
            if file_status.st_nlink == 0:
                message = f"The log {self._path} was deleted, with {self._stored_count} results of this run."
                self.unreported_losses.append(DataLoss(message, self._stored_count))
            else:
                logger.info("The log %s was moved. A new file of that name continues it.", self._path)
            self._file.close()
            self._file = None
            self._stored_count = 0
        self._file = _open_for_append(self._path)
        return self._file


def _open_for_append(path: Path) -> FileIO:
    """Open and lock `path`, and refuse it if it holds anything but a Flawline log."""
    from filelock import lock_descriptor  # it imports asyncio, which a run without a log should not wait for

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as exit_stack:
        file = exit_stack.enter_context(FileIO(path, "a"))
        if not lock_descriptor(file.fileno(), blocking=False):
            raise FlawlineError(f"`save` {path} is already being written. Give each station a file of its own.")
        if os.fstat(file.fileno()).st_size > 0:
            with path.open("rb") as reader:
                first_line = reader.readline(_HEAD_BYTES)
                reader.seek(-1, os.SEEK_END)
                ends_with_newline = reader.read(1) == b"\n"
            if not _is_log_line(first_line):
                raise FlawlineError(f"`save` {path} exists and is not a Flawline result log. Choose another name.")
            logger.info("Appending to %s.", path)
            if not ends_with_newline:
                logger.warning("The last line of %s is incomplete. The new results start below it.", path)
                file.write(b"\n")
        exit_stack.pop_all()
    return file


def _is_log_line(line: bytes) -> bool:
    """Return whether `line` begins like a result or the totals, or is such a line that was cut short."""
    head = re.sub(rb"\d+", b"0", line.rstrip(b"\n"))
    if len(head) < len(b'{"id": 0, "'):  # too short to tell from the first line of another JSON document
        return False
    return any(head.startswith(signature) or signature.startswith(head) for signature in _SIGNATURES)
