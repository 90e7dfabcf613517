"""Splits the text label files of YOLO, DOTA and pixel rows into fields, and tells the three formats apart."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from flawline.data.annotations import ImageAnnotation
from flawline.imaging.images import is_image
from flawline.utils.files import read_bytes, read_text
from flawline.utils.limits import MAX_TEXT_BYTES, check_box_count

MAX_NORMALIZED_VALUE = 1.5  # a YOLO box may overhang the image; a larger value is in pixels
_CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "predefined_classes.txt")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SEPARATOR = re.compile(r"[;|\"]|,\s|,$")
_SAMPLED_FILE_COUNT = 20  # for each directory
_SAMPLED_LINE_COUNT = 20  # for each file
_MIN_ORDERED_FRACTION = 0.9
_MAX_CLASS_ID = 100

Row = list[str]


def split_fields(line: str) -> Row:
    """Return the fields of `line` without any comment. A comma is a decimal comma if something else separates them."""
    line = line.partition("#")[0]
    fields = _SEPARATOR.sub(" ", line).split()
    if "," not in line or not fields:
        return fields
    if len(fields) == 1 or fields[0].count(",") > 1 or "," in fields:
        return " ".join(fields).replace(",", " ").split()
    return [field.replace(",", ".") for field in fields]


def is_number(field: str) -> bool:
    """Return whether `field` is a decimal number."""
    return bool(_NUMBER.fullmatch(field))


def read_rows(file: Path) -> Iterator[tuple[str, Row]]:
    """Yield the location and the fields of each row of `file`, without empty rows and titles above the first row."""
    rows = [(number, split_fields(line)) for number, line in enumerate(read_text(file).splitlines(), 1)]
    rows = [row for row in rows if row[1]]
    # A file that has only text keeps it, so that it is reported instead of becoming a good part.
    start = next((index for index, (_, fields) in enumerate(rows) if not _is_title(fields)), 0)
    check_box_count(len(rows) - start, file)
    for number, fields in rows[start:]:
        yield f"line {number}", fields


def is_class_list(file: Path) -> bool:
    """Return whether the name of `file` is one that tools give to a list of class names."""
    name = file.name.lower()
    return name in _CLASS_LIST_NAMES or name.endswith((".names", ".labels"))


def select_label_files(files: list[Path], format_name: str, is_default: bool = False) -> list[Path]:
    """Return the text files among `files` that hold labels in `format_name`: "yolo", "dota" or "pixel-rows".

    Each directory has one format. A directory without any label row, such as one of good parts, takes the format of
    the first that has one. If none has, the files are selected only with `is_default`, since cameras also write notes
    under their images' names.
    """
    directories: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if (path := str(file))[-4:].lower() == ".txt" and not is_class_list(file):
            directories[path.removesuffix(file.name)].append(file)
    formats = {directory: _detect_format(members) for directory, members in directories.items()}
    default_format = next(filter(None, formats.values()), format_name if is_default else None)
    candidates = [
        file
        for directory, members in directories.items()
        if (formats[directory] or default_format) == format_name
        for file in members
    ]
    image_stems = {file.stem.casefold() for file in files if is_image(file)} if candidates else set()
    return [file for file in candidates if file.stem.casefold() in image_stems or _sample_rows(file)]


def list_numeric_classes(images: list[ImageAnnotation]) -> dict[str, int | None]:
    """Return the id of each class of `images` whose name is an integer, in ascending order."""
    names = {box.label for image in images for box in image.boxes if box.label.isdecimal()}
    return {name: int(name) for name in sorted(names, key=int)}


def _is_title(fields: Row) -> bool:
    """Return whether the row `fields` is a title or a column header: it starts with a word, and has too few numbers to
    be a box.
    """
    return not is_number(fields[0]) and sum(map(is_number, fields)) < 3


def _sample_rows(file: Path) -> list[Row]:
    """Return the first rows of `file` if it starts like a label file, unlike a README or a list of names."""
    content = read_bytes(file, MAX_TEXT_BYTES).removeprefix(codecs.BOM_UTF8)
    lines = content.lstrip().splitlines()[:_SAMPLED_LINE_COUNT]
    all_rows = filter(None, (split_fields(line.decode("utf-8", "replace")) for line in lines))
    rows = [row for row in all_rows if not _is_title(row)]
    if not rows or len(rows[0]) < 5 or not all(map(is_number, rows[0][:4])):
        return []
    return rows


def _detect_format(files: list[Path]) -> str | None:
    """Return the format of the text `files` in one directory, or None if none of them has a label row."""
    samples = islice(filter(None, map(_sample_rows, files)), _SAMPLED_FILE_COUNT)
    rows = [row for sample in samples for row in sample]
    if not rows:
        return None
    is_dota_directory = files[0].parent.name.lower() == "labeltxt"
    if 2 * sum(_is_dota_row(row, is_dota_directory) for row in rows) >= len(rows):
        return "dota"
    if _are_pixel_rows(rows):
        return "pixel-rows"
    return "yolo" if any(all(map(is_number, row)) for row in rows) else None


def _is_dota_row(row: Row, allow_numeric_class: bool) -> bool:
    """Return whether `row` is eight coordinates and a class, which is a number only with `allow_numeric_class`."""
    if len(row) < 9 or not all(map(is_number, row[:8])):
        return False
    return not is_number(row[8]) or (allow_numeric_class and max(map(float, row[1:8])) > MAX_NORMALIZED_VALUE)


def _are_pixel_rows(rows: list[Row]) -> bool:
    """Return whether `rows` are `x1 y1 x2 y2 class` in pixels, and cannot be a class followed by a box."""
    candidates = [row for row in rows if len(row) >= 5 and all(map(is_number, row[:4]))]
    corners = [[float(field) for field in row[:4]] for row in candidates]
    ordered_count = sum(x1 < x2 and y1 < y2 and max(x2, y2) > MAX_NORMALIZED_VALUE for x1, y1, x2, y2 in corners)
    if ordered_count < _MIN_ORDERED_FRACTION * len(rows):
        return False
    if not any(is_number(row[4]) for row in candidates):
        return True
    if not all(row[4].isdecimal() and len(row[4]) < 4 for row in candidates):
        return False
    return max(int(row[4]) for row in candidates) < min(_MAX_CLASS_ID, max(box[0] for box in corners))
