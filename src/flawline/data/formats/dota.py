"""DOTA: one text file for each image. A row is four corners in pixels, a class name and an optional difficulty."""

from pathlib import Path

from flawline.data.annotations import AnnotationSet, bound_points, parse_points
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder
from flawline.data.formats.text_rows import is_number, read_rows, select_label_files
from flawline.data.formats.yolo_config import read_configs, read_split_paths
from flawline.utils.progress import show_progress

_COORDINATE_COUNT = 8
_HEADER_PREFIXES = ("imagesource:", "gsd:", "acquisition")
_DIFFICULTIES = (0, 1, 2)


def read_dota(files: list[Path], is_only_format: bool) -> AnnotationSet:
    """Return the labels in those of `files` that are DOTA's.

    Its rows are unmistakable, so `is_only_format` has no effect.
    """
    labels = AnnotationSet()
    label_files = select_label_files(files, "dota")
    if not label_files:
        return labels
    labels.split_paths.update(read_split_paths(read_configs(files), labels.issues))
    for file in show_progress(label_files, "Reading labels"):
        builder = ImageAnnotationBuilder(file)
        for location, fields in read_rows(file):
            if not fields[0].lower().startswith(_HEADER_PREFIXES):
                _read_row(fields, builder, location, labels.issues)
        builder.append_to(labels, [file.name])
    return labels


def _read_row(fields: list[str], builder: ImageAnnotationBuilder, location: str, issues: list[DatasetIssue]) -> None:
    """Add the row `fields` at `location` to `builder`, and report a difficult box in `issues`."""
    coordinates = fields[:_COORDINATE_COUNT]
    words = fields[_COORDINATE_COUNT:]
    difficulty = float(words.pop()) if len(words) > 1 and is_number(words[-1]) else 0
    has_extra_number = len(words) > 1 and any(map(is_number, words))
    if not words or has_extra_number or difficulty not in _DIFFICULTIES or not all(map(is_number, coordinates)):
        builder.add_unsupported(location, "is not `x1 y1 x2 y2 x3 y3 x4 y4 class difficulty`. Correct it.")
        return
    points = parse_points(zip(coordinates[::2], coordinates[1::2], strict=True), builder.file, location)
    builder.add_box(" ".join(words), bound_points(points), location)
    if difficulty:
        message = f"{location} is marked difficult, and counts like any other."
        issues.append(DatasetIssue("difficult box", str(builder.file), message, harmless=True))
