"""CSV boxes: one table for many images, with a header and one row for each box."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from flawline.data.annotations import AnnotationSet, Corners, bound_points, parse_image_size, parse_number
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder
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
from flawline.data.formats.text_rows import is_number
from flawline.data.naming_conventions import SPLIT_BY_NAME, is_good_directory_name, parse_split_from_file_name
from flawline.utils.errors import FlawlineError

_LEFT = ("xmin", "x1", "minx", "left", "xtl", "bboxxmin", "bboxx1", "bboxx", "boxx", "x")
_TOP = ("ymin", "y1", "miny", "top", "ytl", "bboxymin", "bboxy1", "bboxy", "boxy", "y")
_RIGHT = ("xmax", "x2", "maxx", "right", "xbr", "bboxxmax", "bboxx2")
_BOTTOM = ("ymax", "y2", "maxy", "bottom", "ybr", "bboxymax", "bboxy2")
_CENTRE_X = ("xcenter", "xcentre", "centerx", "centrex", "cx", "xc")
_CENTRE_Y = ("ycenter", "ycentre", "centery", "centrey", "cy", "yc")
_WIDTH = ("bboxwidth", "boxwidth", "bboxw", "boxw", "w", "width")
_HEIGHT = ("bboxheight", "boxheight", "bboxh", "boxh", "h", "height")
_IMAGE_WIDTH = ("imagewidth", "imgwidth", "imgw", "width")
_IMAGE_HEIGHT = ("imageheight", "imgheight", "imgh", "height")
_BOX_LAYOUTS = {
    "vertices": tuple((f"{axis}{number}",) for number in "1234" for axis in "xy"),
    "corners from zero": (("x0",), ("y0",), ("x1",), ("y1",)),
    "corners": (_LEFT, _TOP, _RIGHT, _BOTTOM),
    "centre and size": (_CENTRE_X, _CENTRE_Y, _WIDTH, _HEIGHT),
    "corner and size": (_LEFT, _TOP, _WIDTH, _HEIGHT),
}
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none", "-")


class _Columns(NamedTuple):
    """The index of each column that is understood."""

    layout: str
    box: list[int]
    image: int
    label: int | None
    size: list[int]  # the image's width and height, or neither
    split: int | None


def read_csv_boxes(files: list[Path], is_only_format: bool) -> AnnotationSet:
    """Return the labels in those of `files` that are CSV boxes.

    The header decides, so `is_only_format` has no effect.
    """
    labels = AnnotationSet()
    for file in list_csv_files(files):
        table = find_table(file, lambda names: _identify_columns(names) is not None)
        if table and (columns := _identify_columns(table.columns)):
            _read_table(table, columns, labels)
    return labels


def _identify_columns(names: list[str]) -> _Columns | None:
    """Return the index of each known column in the normalised `names`, or None without an image and a box."""
    image = find_column(names, IMAGE_COLUMNS)
    if image is None:
        return None
    for layout, aliases in _BOX_LAYOUTS.items():
        box = [index for alias in aliases if (index := find_column(names, alias)) is not None]
        if len(box) == len(aliases):
            sides = (find_column(names, _IMAGE_WIDTH, box[2]), find_column(names, _IMAGE_HEIGHT, box[3]))
            size = [index for index in sides if index is not None] if None not in sides else []
            label = find_column(names, CLASS_COLUMNS, image)
            return _Columns(layout, box, image, label, size, find_column(names, ("split", "subset", "set")))
    return None


def _read_table(table: Table, columns: _Columns, labels: AnnotationSet) -> None:
    """Append the images of `table` to `labels`, reading the cells that `columns` identifies."""
    file = table.file
    rows = list(table.read_rows())
    _check_digit_grouping(rows, columns.box, file)
    box_size_columns = _find_box_size_columns(table, rows, columns)
    if set(box_size_columns) & set(columns.size):
        columns = columns._replace(size=[])
    known = {index for index in (columns.image, columns.label, columns.split) if index is not None}
    known.update(columns.box, columns.size, box_size_columns)
    builders: dict[str, ImageAnnotationBuilder] = defaultdict(lambda: ImageAnnotationBuilder(file))
    first_rows: dict[str, tuple[str, list[str]]] = {}
    for location, cells in rows:
        name = cells[columns.image]
        if not name:
            raise FlawlineError(f"{file}, {location} has no {table.header[columns.image]}. Name the image in each row.")
        first_rows.setdefault(name, (location, cells))
        table.check_other_cells(cells, known, builders[name], location)
        _read_row(cells, columns, builders[name], location)

    if columns.label is None:
        message = f"No column is named class or label, so every box has the class {DEFAULT_CLASS!r}."
        has_other_columns = len(known) < sum(map(bool, table.header))
        labels.issues.append(DatasetIssue("no class column", str(file), message, harmless=not has_other_columns))
    extents = [max(box.corners) for builder in builders.values() for box in builder.boxes]
    normalised = 0 < max(extents, default=0) < 1.01
    if normalised and columns.layout == "corner and size" and table.columns[columns.box[0]] == "x":
        raise FlawlineError(
            f"{file}: x and y are fractions of the image size, and could be each box's centre, as in YOLO, or its top "
            "left corner. Rename them x_center and y_center, or xmin and ymin."
        )
    for name, (location, cells) in first_rows.items():
        width, height = [cells[index].replace(",", ".") for index in columns.size] or ("", "")
        split = SPLIT_BY_NAME.get(cells[columns.split].lower()) if columns.split is not None else None
        size = parse_image_size(width, height, file, location)
        builders[name].append_to(
            labels, [name], size, is_normalized=normalised, split=split or parse_split_from_file_name(file.stem)
        )


def _find_box_size_columns(table: Table, rows: list[tuple[str, list[str]]], columns: _Columns) -> list[int]:
    """Return the width and height columns of `table` if, in all `rows`, they only repeat the size of the box."""
    sides = [index for names in (_WIDTH, _HEIGHT) if (index := find_column(table.columns, names)) is not None]
    if len(sides) < 2 or not columns.layout.startswith("corners"):
        return []
    for _, cells in rows:
        texts = [cells[index].replace(",", ".") for index in (*columns.box, *sides)]
        if all(text.lower() in _MISSING_VALUES for text in texts):
            continue
        if not all(map(is_number, texts)):
            return []
        x1, y1, x2, y2, width, height = map(float, texts)
        if max(abs(x2 - x1 - width), abs(y2 - y1 - height)) > 1:  # an inclusive size is 1 pixel larger
            return []
    return sides


def _read_row(cells: list[str], columns: _Columns, builder: ImageAnnotationBuilder, location: str) -> None:
    """Add the row `cells`, laid out as in `columns`, to `builder`.

    A row without a box is a good part, unless it names a defect. `location` identifies the label within its file, in
    messages.
    """
    label = normalise_class_name(cells[columns.label]) if columns.label is not None else None
    texts = [cells[index] for index in columns.box]
    if all(text.lower() in _MISSING_VALUES for text in texts):
        if label and label.lower() not in _MISSING_VALUES:
            builder.tags.append(label)
        return
    values = [parse_number(text.replace(",", "."), builder.file, location) for text in texts]
    if not any(values) and label is not None and (not label or is_good_directory_name(label)):
        return
    builder.add_box(DEFAULT_CLASS if label is None else label, _convert_box(values, columns.layout), location)


def _convert_box(values: list[float], layout: str) -> Corners:
    """Return `values`, whose meaning `layout` names, as corners."""
    if layout == "vertices":
        return bound_points(zip(values[::2], values[1::2], strict=True))
    if layout.startswith("corners"):
        return tuple(values)
    x, y, width, height = values
    if layout == "centre and size":
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return x, y, x + width, y + height


def _check_digit_grouping(rows: list[tuple[str, list[str]]], indices: list[int], file: Path) -> None:
    """Refuse a value such as 1,234 if no other value shows that its mark is a decimal separator.

    It checks the columns at `indices` in the `rows` of `file`.
    """
    values = [(location, cells[index]) for location, cells in rows for index in indices if not cells[index].isdecimal()]
    for mark in ".,":
        marked = [(location, text) for location, text in values if mark in text]
        if 0 < len(marked) < len(rows) * len(indices) and all(_GROUPED_DIGITS.fullmatch(text) for _, text in marked):
            location, text = marked[0]
            raise FlawlineError(
                f"{file}, {location}: {text} could have a thousands separator or three decimals. Save the numbers "
                "without thousands separators, or with two decimals."
            )
