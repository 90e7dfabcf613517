"""Input size limits. Each is well above ordinary inputs, and is checked before the work begins."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flawline.utils.errors import FlawlineError

MAX_FILE_BYTES = 1 << 30  # an image or a model
MAX_DOCUMENT_BYTES = 512 << 20  # JSON or XML, which can hold all labels of a data set
MAX_TEXT_BYTES = 64 << 20  # YOLO labels, and lists of names
MAX_SETTINGS_BYTES = 1 << 20  # TOML or YAML
MAX_NESTING_DEPTH = 64  # directories of a stale path that are searched
MAX_PIXELS = 160_000_000
MAX_BOXES = 5000  # on one image
MAX_CLASSES = 1000


@contextmanager
def translate_recursion_error(path: Path) -> Iterator[None]:
    """Turn a parser's RecursionError into a message that names `path`."""
    try:
        yield
    except RecursionError:
        raise FlawlineError(f"{path} is nested deeper than its parser can follow. Repair it.") from None


def check_box_count(count: int, file: Path) -> None:
    """Raise if `count` boxes, read from `file`, are more than one image may have."""
    if count > MAX_BOXES:
        raise FlawlineError(
            f"{file} has more than the limit of {MAX_BOXES:,} boxes on one image. Split it into smaller images."
        )
