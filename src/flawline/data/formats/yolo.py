"""YOLO: one text file for each image, with a row for each box, polygon or pose in fractions of the image size."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from flawline.data.annotations import AnnotationSet, BoxAnnotation, ImageAnnotation, parse_number
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import UnsupportedRegionError
from flawline.data.formats.text_rows import (
    MAX_NORMALIZED_VALUE,
    is_class_list,
    list_numeric_classes,
    read_rows,
    select_label_files,
)
from flawline.data.formats.yolo_config import (
    Configs,
    list_nearest_files,
    parse_class_names,
    read_class_list,
    read_configs,
    read_split_paths,
)
from flawline.data.formats.yolo_rows import RowInterpreter
from flawline.utils.errors import FlawlineError
from flawline.utils.progress import show_progress

_Row = tuple[str, float, list[float]]  # the location, the class id and the values after it


def read_yolo(files: list[Path], is_only_format: bool) -> AnnotationSet:
    """Return the labels in those of `files` that are YOLO's.

    With `is_only_format`, files without a valid row are included too.
    """
    labels = AnnotationSet()
    label_files = select_label_files(files, "yolo", is_default=is_only_format)
    if not label_files:
        return labels
    configs = read_configs(files)
    labels.split_paths.update(read_split_paths(configs, labels.issues))
    class_lists = {file: read_class_list(file) for file in files if is_class_list(file)}
    if not configs and not class_lists:  # DATA may be one split of an export
        outer_files = (directory / "data.yaml" for directory in label_files[0].parents[:3])
        configs = read_configs([file for file in outer_files if file.is_file()])
    config_names = {file: parse_class_names(file, config) for file, config in configs.items() if "names" in config}
    class_lists = config_names | class_lists

    directories: dict[tuple[str, ...], dict[Path, list[_Row]]] = defaultdict(dict)
    for file in show_progress(label_files, "Reading labels"):
        directories[file.parts[:-1]][file] = _parse_rows(file)
    for parts, rows_by_file in directories.items():
        class_names = _select_class_names(class_lists, Path(*parts))
        all_values = [values for rows in rows_by_file.values() for _, _, values in rows]
        interpreter = _create_interpreter(all_values, configs, Path(*parts))
        labels.images.extend(_convert_rows(file, rows, interpreter, class_names) for file, rows in rows_by_file.items())
        labels.extend(AnnotationSet(class_ids={name: class_id for class_id, name in class_names.items()}))
        if example := next((file for file, rows in rows_by_file.items() if any(map(_has_odd_length, rows))), None):
            message = "Values after a box or a polygon are read as scores, track ids or key points, and are not used."
            labels.issues.append(DatasetIssue("unused attribute", str(example), message, harmless=True))
    if not class_lists:
        labels.class_ids.update(list_numeric_classes(labels.images))
    return labels


def _has_odd_length(row: _Row) -> bool:
    """Return whether `row` has an odd number of values after its class."""
    return len(row[2]) % 2 == 1


def _parse_rows(file: Path) -> list[_Row]:
    """Return the location, class id and normalized values of each row of `file`."""
    rows = []
    for location, fields in read_rows(file):
        class_id, *values = (parse_number(field, file, location) for field in fields)
        if len(values) < 4:
            raise FlawlineError(f"{file}, {location}: expected `class x y width height`, or a class and a polygon.")
        if max(values[:4]) > MAX_NORMALIZED_VALUE:
            raise FlawlineError(
                f"{file}, {location}: these look like pixels, but YOLO has `class x y width height` in fractions of "
                "the image size. Divide by that size, or save the boxes in one CSV file with the header "
                "filename,class,xmin,ymin,xmax,ymax."
            )
        rows.append((location, class_id, values))
    return rows


def _select_class_names(class_lists: dict[Path, dict[int, str]], directory: Path) -> dict[int, str]:
    """Return the one of `class_lists` nearest to `directory`, or no names if there is none."""
    nearest = list_nearest_files(class_lists, directory)
    for other in nearest[1:]:
        if class_lists[other] != class_lists[nearest[0]]:
            raise FlawlineError(
                f"{nearest[0]} and {other} name the classes of {directory} differently. Remove one of them."
            )
    return class_lists[nearest[0]] if nearest else {}


def _create_interpreter(rows: list[Any], configs: Configs, directory: Path) -> RowInterpreter:
    """Return the interpreter for the `rows` of `directory`. A nearer class list does not hide its `data.yaml`."""
    keypoint_value_count = 0
    has_polygons = False
    for file in list_nearest_files(configs, directory)[:1]:
        shape = configs[file].get("kpt_shape")
        has_polygons = configs[file].get("task") in ("segment", "obb")
        if shape and not (isinstance(shape, list) and [type(value) for value in shape] == [str, str]):
            raise FlawlineError(f"{file}: `kpt_shape` must be [key points, values for each], such as [4, 3].")
        if shape:
            keypoint_value_count = math.prod(abs(int(parse_number(value, file, "kpt_shape"))) for value in shape)
    return RowInterpreter(rows, keypoint_value_count, has_polygons)


def _convert_rows(file: Path, rows: list[_Row], interpreter: RowInterpreter, names: dict[int, str]) -> ImageAnnotation:
    """Return the `rows` of `file` as boxes from `interpreter`, with the class `names` by id."""
    boxes = []
    unsupported = []
    for location, class_id, values in rows:
        if not class_id.is_integer() or class_id < 0 or (names and class_id not in names):
            raise FlawlineError(f"{file}, {location}: class {class_id:g} is not among the class names. Correct either.")
        try:
            corners = interpreter.bound_row(values)
        except UnsupportedRegionError as error:
            unsupported.append(f"{location} {error}")
            continue
        boxes.append(BoxAnnotation(names.get(int(class_id), str(int(class_id))), corners, location))
    return ImageAnnotation(file, [file.name], boxes, is_normalized=True, unsupported=tuple(unsupported))
