"""The `flawline` logger and its handlers. Messages go to standard error, so standard output can hold JSON alone."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from flawline.utils.stderr_writer import StderrWriter

_CLEAR_LINE = "\r\x1b[2K"
_LABELLED_MESSAGE_PREFIXES = ("FAULT", "ALARM")

logger = logging.getLogger("flawline")


class StderrHandler(logging.Handler):
    """Writes messages to standard error, and on a terminal also one progress line that the next message replaces."""

    def __init__(self) -> None:
        super().__init__()
        self.writer: StderrWriter | None = None  # None writes to `sys.stderr` in the caller's thread

    def is_terminal(self) -> bool:
        """Return whether standard error is a terminal."""
        return sys.stderr is not None and sys.stderr.isatty()

    def format(self, record: logging.LogRecord) -> str:
        """Return the message of `record`, after "Error: " or "Warning: " if its level calls for one."""
        message = super().format(record)
        if record.levelno < logging.WARNING or message.startswith(_LABELLED_MESSAGE_PREFIXES):
            return message
        label = "Error" if record.levelno >= logging.ERROR else "Warning"
        return f"{label}: {message}"

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record` as one line, unless a handler that the application installed writes it to standard error."""
        if self.writer is None and _has_application_stderr_handler():
            return
        prefix = _CLEAR_LINE if self.is_terminal() else ""
        self._write(f"{prefix}{self.format(record)}\n")

    def draw_progress(self, text: str) -> None:
        """Replace the terminal's current line with `text`."""
        self._write(_CLEAR_LINE + text)

    def _write(self, text: str) -> None:
        """Write `text` through `writer` if there is one, and else directly to standard error."""
        if self.writer is not None:
            self.writer.write(text)
        elif sys.stderr is not None:
            with suppress(OSError):  # a log on a full disk must not stop the work
                print(text, end="", file=sys.stderr, flush=True)


def _has_application_stderr_handler() -> bool:
    """Return whether a stream handler of the application already writes this logger's records to standard error."""
    handlers = list(logger.handlers)
    if logger.propagate:
        handlers += logging.getLogger().handlers
    return any(isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr for handler in handlers)


# Installed on import, because a call such as `train` takes minutes and its progress is expected by default.
stderr_handler = StderrHandler()
logger.addHandler(stderr_handler)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextmanager
def use_non_blocking_stderr() -> Iterator[None]:
    """Write messages from a background thread, so that a stalled reader blocks neither the work nor the exit."""
    if sys.stderr is None:
        # With descriptor 2 closed, the next file opened would take it and receive native libraries' messages.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123 (open for the life of the process)
    try:
        writer = StderrWriter(sys.stderr.fileno(), sys.stderr.encoding)
    except OSError:  # an in-memory stream has no descriptor, and cannot block
        writer = None
    propagate = logger.propagate
    logger.propagate = False  # a root handler that a library installs would block
    stderr_handler.writer = writer
    try:
        yield
    finally:
        stderr_handler.writer = None
        logger.propagate = propagate
        if writer is not None:
            writer.close()


def enter_real_time_logging() -> AbstractContextManager[None]:
    """Return a context in which no write to standard error waits, if `use_non_blocking_stderr` is active."""
    if stderr_handler.writer is None:
        return nullcontext()
    return stderr_handler.writer.disable_waiting()
