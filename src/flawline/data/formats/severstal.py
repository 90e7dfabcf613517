"""Severstal's run lengths: one CSV row for each image and class, with pixels numbered from 1 down each column."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from flawline.data.annotations import AnnotationSet, parse_class_name
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder, UnsupportedRegionError
from flawline.data.formats.mask_pixels import compute_boxes
from flawline.data.formats.tables import (
    CLASS_COLUMNS,
    DEFAULT_CLASS,
    IMAGE_COLUMNS,
    Table,
    find_column,
    find_table,
    list_csv_files,
    normalise_class_name,
)
from flawline.data.image_matching import ImageIndex
from flawline.data.naming_conventions import parse_split_from_file_name
from flawline.imaging.images import is_image, read_image_size
from flawline.utils.errors import FlawlineError
from flawline.utils.progress import show_progress

_RUN_LENGTH_COLUMN = "encodedpixels"
_JOINT_COLUMNS = ("imageidclassid", "imagelabel")  # the image's name, an underscore and the class
_EMPTY_MASKS = ("", "-1", "nan")


def read_severstal(files: list[Path], is_only_format: bool) -> AnnotationSet:
    """Return the labels in those of `files` that hold run lengths.

    The header decides, so `is_only_format` has no effect.

    Run lengths depend on the image's height, so `files` must include the images.
    """
    labels = AnnotationSet()
    tables = [table for file in list_csv_files(files) if (table := find_table(file, _is_header))]
    if tables:
        images = [file for file in files if is_image(file)]
        index = ImageIndex(Path(os.path.commonpath({file.parent for file in files})), images)
        for table in tables:
            _read_table(table, index, labels)
    return labels


def _is_header(columns: list[str]) -> bool:
    """Return whether `columns` name an image and its run lengths."""
    return _RUN_LENGTH_COLUMN in columns and find_column(columns, _JOINT_COLUMNS + IMAGE_COLUMNS) is not None


def _read_table(table: Table, index: ImageIndex, labels: AnnotationSet) -> None:
    """Append the images of `table` to `labels`. An image is a good part only if it has rows and all are empty."""
    file = table.file
    run_column = table.columns.index(_RUN_LENGTH_COLUMN)
    image_column = find_column(table.columns, _JOINT_COLUMNS + IMAGE_COLUMNS) or 0
    class_column = find_column(table.columns, CLASS_COLUMNS, image_column)
    known = {run_column, image_column, image_column if class_column is None else class_column}
    split = parse_split_from_file_name(file.stem)
    builders: dict[str, ImageAnnotationBuilder] = defaultdict(lambda: ImageAnnotationBuilder(file))
    for location, cells in show_progress(list(table.read_rows()), "Reading run lengths"):
        name = cells[image_column]
        label = DEFAULT_CLASS if class_column is None else cells[class_column]
        if table.columns[image_column] in _JOINT_COLUMNS:
            name, _, label = name.rpartition("_")
        if not name:
            raise FlawlineError(f"{file}, {location} names no image. Name the image in each row.")
        builder = builders[name]
        table.check_other_cells(cells, known, builder, location)
        if cells[run_column].lower() in _EMPTY_MASKS:
            continue
        label = parse_class_name(normalise_class_name(label), file, location)
        try:
            mask = _decode_runs(cells[run_column], _read_first_image_size(index.find_closest(name, file, split)))
        except UnsupportedRegionError as error:
            builder.add_unsupported(location, error)
            continue
        builder.boxes += [box._replace(location=location) for box in compute_boxes(mask, label)]
    if not any(builder.boxes or builder.unsupported for builder in builders.values()):
        message = "It has no run lengths at all, so its images count as unlabelled and not as clean."
        labels.issues.append(DatasetIssue("labels withheld", str(file), message))
        return
    for name, builder in builders.items():
        builder.append_to(labels, [name], split=split)


def _read_first_image_size(images: list[Path]) -> tuple[int, int]:
    """Return the width and height of the first of `images`."""
    if not images:
        raise UnsupportedRegionError("has run lengths, which cannot be decoded without the image. Add the image.")
    try:
        return read_image_size(images[0])
    except FlawlineError as error:
        raise UnsupportedRegionError(f"has run lengths for an unreadable image: {error}") from error


def _decode_runs(text: str, size: tuple[int, int]) -> np.ndarray:
    """Return the (height, width) boolean mask of the `start length` pairs in `text`, for an image of `size`."""
    width, height = size
    fields = text.split()
    if len(fields) % 2 or not all(field.isdecimal() and len(field) < 12 for field in fields):
        raise UnsupportedRegionError("has EncodedPixels that are not pairs of a start and a length. Correct it.")
    pixels = np.zeros(width * height, bool)
    for start, length in zip(map(int, fields[::2]), map(int, fields[1::2]), strict=True):
        if start < 1 or length < 1 or start - 1 + length > pixels.size:
            raise UnsupportedRegionError(f"has the run {start} {length}, outside the {width}×{height} image.")
        pixels[start - 1 : start - 1 + length] = True
    return np.ascontiguousarray(pixels.reshape(width, height).T)
