"""Progress: one line that rich renders in place on a terminal, and a periodic log message elsewhere."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from flawline.utils.log import logger, stderr_handler

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")

_REDRAW_INTERVAL_SECONDS = 0.2
_BAR_WIDTH = 24

progress_logger = logger.getChild("progress")


class ProgressLine:
    """Reports progress every 0.2 s on a terminal, and every `log_interval_seconds` elsewhere."""

    def __init__(self, log_interval_seconds: float = 20.0) -> None:
        self._is_interactive = (
            stderr_handler in logger.handlers
            and stderr_handler.is_terminal()
            and progress_logger.isEnabledFor(logging.INFO)
        )
        self._interval_seconds = _REDRAW_INTERVAL_SECONDS if self._is_interactive else log_interval_seconds
        self._last_update_time = time.monotonic()
        self._console: Console | None = None
        self._console_loader: threading.Thread | None = None

    def is_due(self) -> bool:
        """Return whether the interval has passed since the last update."""
        return time.monotonic() - self._last_update_time >= self._interval_seconds

    def reset_interval(self) -> None:
        """Start the interval again, as after an update."""
        self._last_update_time = time.monotonic()

    def update(self, text: str, fraction: float | None = None) -> None:
        """Show `text`, and on a terminal a bar that is filled to `fraction` (0 to 1) if that is given."""
        self.reset_interval()
        if not self._is_interactive:
            progress_logger.info(text)
        elif self._console is not None:
            stderr_handler.draw_progress(_render_line(self._console, text, fraction))
        elif self._console_loader is None:
            # Importing rich takes as long as several frames, so the caller's thread does not do it.
            self._console_loader = threading.Thread(target=self._load_console, name="rich import")
            self._console_loader.start()

    def clear(self) -> None:
        """Erase the line from the terminal."""
        if self._console is not None:
            stderr_handler.draw_progress("")

    def _load_console(self) -> None:
        """Import rich and create the console. Updates are skipped until it exists."""
        import rich.progress_bar
        import rich.table  # noqa: F401 (loaded here for `_render_line`)
        from rich.console import Console

        self._console = Console(stderr=True)


def _render_line(console: "Console", text: str, fraction: float | None) -> str:
    """Return `text`, after a bar filled to `fraction` (0 to 1) if that is given, as one line of `console`."""
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    # `Text` keeps brackets in a file or class name from being read as markup.
    label = Text(text, no_wrap=True, overflow="ellipsis")
    row = Table.grid(padding=(0, 1))
    if fraction is None:
        row.add_row(label)
    else:
        row.add_row(ProgressBar(total=1, completed=fraction, width=_BAR_WIDTH), label)
    with console.capture() as capture:
        console.print(row, width=console.width - 1)  # a line that wraps cannot be redrawn in place
    return capture.get().rstrip()


def format_eta(elapsed_seconds: float, fraction: float) -> str:
    """Return the remaining time as text, for work of which `fraction` (0 to 1) took `elapsed_seconds`."""
    remaining_seconds = elapsed_seconds * (1 - fraction) / max(fraction, 1e-6)
    return f"{timedelta(seconds=round(remaining_seconds))} left"


def show_progress(items: Sequence[T], title: str) -> Iterator[T]:
    """Yield `items`, and report under `title` how many are done and how long the rest will take."""
    line = ProgressLine()
    start_time = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        if line.is_due():
            fraction = completed_count / len(items)
            eta = format_eta(time.monotonic() - start_time, fraction)
            line.update(f"{title} {completed_count}/{len(items)}, {eta}", fraction)
    line.clear()
