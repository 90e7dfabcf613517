"""The labels that a format's reader returns, and the value parsing and geometry that all readers share."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flawline.data.dataset import DatasetIssue
from flawline.utils.errors import FlawlineError
from flawline.utils.limits import check_box_count

_MAX_MAGNITUDE = 1e9
Point = tuple[float, float]
Corners = tuple[float, ...]  # x1, y1, x2, y2


class BoxAnnotation(NamedTuple):
    """An axis-aligned box with its class name."""

    label: str
    corners: Corners
    location: str  # the line or entry in the label file, for messages
    is_stroke: bool = False  # drawn as a line or a point, so its area may be zero


@dataclass(frozen=True)
class ImageAnnotation:
    """The labels of one image, before they are paired with an image file."""

    file: Path
    image_names: list[str]  # candidate names: the most reliable first, and last the name that the file states
    boxes: list[BoxAnnotation]
    size: tuple[float, float] | None = None  # width and height in pixels, if the file states them
    is_normalized: bool = False  # corners are fractions of the image size
    split: str | None = None
    # There is evidence of a defect other than `boxes`, so the image is never a good part.
    has_conflicting_annotation: bool = False
    unsupported: tuple[str, ...] = ()  # one sentence for each region, attribute or column that was not understood

    def __post_init__(self) -> None:
        check_box_count(len(self.boxes), self.file)


@dataclass(frozen=True)
class AnnotationSet:
    """Everything that a reader found in one or more files."""

    images: list[ImageAnnotation] = field(default_factory=list)
    class_ids: dict[str, int | None] = field(default_factory=dict)  # in the format's own order
    split_paths: dict[Path, str] = field(default_factory=dict)  # the split of each listed image or directory
    issues: list[DatasetIssue] = field(default_factory=list)

    def extend(self, other: "AnnotationSet") -> None:
        """Append the images, issues and new classes of `other`."""
        self.images.extend(other.images)
        self.issues.extend(other.issues)
        for name, class_id in other.class_ids.items():
            self.class_ids.setdefault(name, class_id)


def parse_class_name(value: object, file: Path, location: str) -> str:
    """Return `value` as a class name. 3, 3.0 and "3" are the same class. `file` and `location` go into the error."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float) or not (name := str(value).strip()):
        raise FlawlineError(f"{file}, {location} has no class name. Give it one.")
    return name


def parse_number(value: object, file: Path, location: str) -> float:
    """Return `value` as a finite float. `file` and `location` go into the error."""
    try:
        parsed = float(value if type(value) in (str, float, int) else str(value))  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        parsed = math.nan
    if not abs(parsed) < _MAX_MAGNITUDE:
        raise FlawlineError(f"{file}, {location}: {str(value)[:40]!r} is not a number like 12 or 0.5. Correct it.")
    return parsed


def parse_image_size(
    width: object, height: object, file: Path, location: str = "image size"
) -> tuple[float, float] | None:
    """Return the `width` and `height` that `file` states, or None if either is missing or zero.

    `location` identifies the label within its file, in messages.
    """
    parsed_width = parse_number(str(width or "").strip() or 0, file, location)
    parsed_height = parse_number(str(height or "").strip() or 0, file, location)
    return (parsed_width, parsed_height) if parsed_width and parsed_height else None


def parse_points(pairs: Iterable[Any], file: Path, location: str) -> list[Point]:
    """Return the (x, y) `pairs` as floats. There must be at least one.

    `file` and `location` identify the label in messages.
    """
    points = [(parse_number(x, file, location), parse_number(y, file, location)) for x, y in pairs]
    if not points:
        raise FlawlineError(f"{file}, {location} has no points. Draw it again, or delete it.")
    return points


def bound_points(points: Iterable[Point]) -> Corners:
    """Return the bounding box of `points`."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def bound_rotated_shape(centre: Point, radii: Point, degrees: float, ellipse: bool = False) -> Corners:
    """Return the bounding box of a rectangle or `ellipse` with half-sides `radii`, rotated by `degrees` about its
    `centre`.
    """
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    projections = (radii[0] * cos, radii[1] * sin), (radii[0] * sin, radii[1] * cos)
    half_width, half_height = (math.hypot(*pair) if ellipse else sum(pair) for pair in projections)
    return centre[0] - half_width, centre[1] - half_height, centre[0] + half_width, centre[1] + half_height


def bound_rotated_box(corners: Corners, degrees: float) -> Corners:
    """Return the bounding box of the box `corners` after a rotation by `degrees` about its centre."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    return bound_rotated_shape(((x1 + x2) / 2, (y1 + y2) / 2), ((x2 - x1) / 2, (y2 - y1) / 2), degrees)


@contextmanager
def translate_schema_errors(file: Path, format_name: str) -> Iterator[None]:
    """Convert the exception from a missing or malformed field of `file` into a `FlawlineError`.

    `format_name` names the label format in its message.
    """
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        reason = f"a field has the wrong type or length ({str(error)[:100]})"
        if isinstance(error, KeyError):
            reason = f"an entry lacks the field {str(error)[:40]}"
        raise FlawlineError(f"{file} is not complete {format_name}: {reason}. Export it again.") from error
