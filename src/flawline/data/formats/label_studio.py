"""Label Studio's JSON and JSON-MIN: a list of tasks, each with the annotations of one or more annotators."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote

from flawline.data.annotations import AnnotationSet
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder, UnsupportedRegionError, list_values
from flawline.data.formats.label_studio_regions import GEOMETRY_FIELDS, bound_region, get_image_size
from flawline.data.naming_conventions import is_good_directory_name, parse_split_from_file_name
from flawline.imaging.images import is_image
from flawline.utils.errors import FlawlineError

_SHAPE_TYPES = ("rectangle", "polygon", "ellipse", "keypoint", "brush", "bitmask", "vector", "magicwand")
_LABEL_FIELDS = ("labels", *(f"{shape_type}labels" for shape_type in _SHAPE_TYPES))
_TAG_FIELDS = ("choices", "taxonomy", "text", "rating", "number", "datetime")
_RESULT_TYPES = frozenset((*_SHAPE_TYPES, *_LABEL_FIELDS, *_TAG_FIELDS, "textarea"))
_RESULT_FIELDS = frozenset(
    {*GEOMETRY_FIELDS, *_LABEL_FIELDS, *_TAG_FIELDS, "closed", "format", "id", "type", "value", "from_name", "to_name"}
    | {"origin", "original_width", "original_height", "image_rotation", "meta", "readonly", "hidden"}
)
_MINIMAL_RECORD_FIELDS = frozenset(("id", "annotator", "annotation_id", "created_at", "updated_at", "agreement"))


class _Annotation(NamedTuple):
    """One annotator's work on a task."""

    builder: ImageAnnotationBuilder
    size: tuple[float, float] | None
    is_ground_truth: bool = False


def read_label_studio(file: Path, content: Any) -> AnnotationSet | None:
    """Return the labels in the JSON value `content` of `file`, or None if it is not a Label Studio export."""
    tasks = content if isinstance(content, list) else [content]
    if not any(map(_is_task, tasks)):
        return None
    # JSON-MIN has one record for each annotation, newest first. JSON has one for each task, oldest annotation first.
    # Synchronizing a storage again makes a second task for an image.
    annotations: dict[str, list[_Annotation]] = defaultdict(list)
    for index, task in enumerate(tasks, 1):
        location = f"task {index}"
        if isinstance(task.get("data"), dict):
            for annotation in task.get("annotations", []):
                if not (annotation.get("was_cancelled") or annotation.get("skipped")):
                    name = _find_image(task["data"], file, location)[1]
                    annotations[name].append(_read_annotation(annotation, file, location))
        elif task.get("annotation_id"):  # a task that nobody has labelled is not a good part
            image_field, name = _find_image(task, file, location)
            annotations[name].insert(0, _read_minimal_record(task, image_field, file, location))

    labels = AnnotationSet()
    split = parse_split_from_file_name(file.stem)
    for name, candidates in annotations.items():
        selected = max(reversed(candidates), key=_rank_annotation)
        if not _marks_defect(selected) and any(map(_marks_defect, candidates)):
            reason = "marks no defect, but another annotation does. Correct or delete one of them."
            selected.builder.add_unsupported("the ground truth", reason)
        selected.builder.append_to(labels, [name], selected.size, is_normalized=True, split=split)
        if len(candidates) > 1:
            rule = "ground truth" if selected.is_ground_truth else "newest that marks a defect, if any does,"
            message = f"{name} has {len(candidates)} annotations. Only the {rule} counts."
            labels.issues.append(DatasetIssue("several annotations", str(file), message, harmless=True))
    return labels


def _is_task(item: Any) -> bool:
    """Return whether `item` is a task of a full or a minimal export."""
    return isinstance(item, dict) and ({"data", "annotations"} <= item.keys() or "annotation_id" in item)


def _rank_annotation(annotation: _Annotation) -> tuple[bool, bool, bool]:
    """Return a sort key for `annotation` that prefers ground truth, then regions, then defect tags."""
    builder = annotation.builder
    has_defect_tag = not all(map(is_good_directory_name, builder.tags))
    return annotation.is_ground_truth, bool(builder.boxes or builder.unsupported), has_defect_tag


def _marks_defect(annotation: _Annotation) -> bool:
    """Return whether `annotation` has a region or a defect tag."""
    return any(_rank_annotation(annotation)[1:])


def _find_image(fields: dict[str, Any], file: Path, location: str) -> tuple[str, str]:
    """Return the name of the first of a task's `fields` that holds an image's URL, and that image's path.

    `file` and `location` identify the label in messages.
    """
    for field, url in fields.items():
        if isinstance(url, str):
            # Cloud storage keys are not escaped, so "#" is part of the name. Local storage gives ?d=PATH.
            path, _, query = url.partition("?")
            for name in (*parse_qs(query).get("d", ()), unquote(path), unquote(path.partition("#")[0]), url):
                if is_image(Path(name)):
                    return field, name
    raise FlawlineError(f"{file}, {location} names no image file. Export a project whose tasks are images.")


def _read_annotation(annotation: dict[str, Any], file: Path, location: str) -> _Annotation:
    """Read `annotation`, one entry of a task's `annotations` in the full JSON export.

    `file` and `location` identify the label in messages.
    """
    builder = ImageAnnotationBuilder(file)
    regions: dict[object, dict[str, Any]] = defaultdict(dict)
    for index, result in enumerate(annotation["result"]):
        result_type = result.get("type", "labels")
        if result_type in _RESULT_TYPES:
            # A shape, its label and its choices are separate results with one id.
            # Converters may give different shapes one id, or none.
            fields = result | result.get("value", {})
            key = result.get("id") or index
            if any(regions[key].get(name, fields[name]) != fields[name] for name in fields.keys() & GEOMETRY_FIELDS):
                key = (key, _describe_geometry(fields))
            regions[key] |= fields
        elif result_type != "relation":
            builder.add_unsupported(location, f"has a region of the unknown type {result_type!r:.40}. Draw a polygon.")
    size = _read_regions(list(regions.values()), builder, location)
    return _Annotation(builder, size, bool(annotation.get("ground_truth")))


def _read_minimal_record(record: dict[str, Any], image_field: str, file: Path, location: str) -> _Annotation:
    """Read one `record` of JSON-MIN, which stores each control's results under the control's own name.

    `file` and `location` identify the label in messages.
    """
    builder = ImageAnnotationBuilder(file)
    regions = []
    other_fields = {}
    for name, value in record.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            regions += value
        elif name != image_field:
            other_fields[name] = value
    builder.check_image_fields(other_fields, _MINIMAL_RECORD_FIELDS)
    # A shape control and a separate label control each list the same shape, and JSON-MIN has no id to join them by.
    labelled_shapes = {_describe_geometry(region) for region in regions if _list_class_names(region)}
    regions = [item for item in regions if _list_class_names(item) or _describe_geometry(item) not in labelled_shapes]
    return _Annotation(builder, _read_regions(regions, builder, location))


def _describe_geometry(region: dict[str, Any]) -> str:
    """Return a key that is equal for each `region` with the same geometry."""
    return repr([region.get(name) for name in GEOMETRY_FIELDS])


def _list_class_names(region: dict[str, Any]) -> list[Any]:
    """Return the values of all label fields of `region`."""
    values = (region[field] for field in _LABEL_FIELDS if region.get(field))
    return [name for value in values for name in (value if isinstance(value, list) else [value])]


def _read_regions(
    regions: list[dict[str, Any]], builder: ImageAnnotationBuilder, task_location: str
) -> tuple[float, float] | None:
    """Add `regions` to `builder`, and return the image size that they state."""
    size = None
    for index, region in enumerate(regions, 1):
        location = f"{task_location}, region {index}"
        tags = [tag for field in _TAG_FIELDS if field in region for tag in list_values(region[field])]
        if region.keys().isdisjoint(GEOMETRY_FIELDS) and not region.keys().isdisjoint(_TAG_FIELDS):
            builder.tags += tags + [str(name) for name in _list_class_names(region)]
            builder.check_image_fields(region, _RESULT_FIELDS)
            continue
        try:
            corners, is_stroke = bound_region(region, builder.file, location)
        except UnsupportedRegionError as error:
            builder.add_unsupported(location, error)
            continue
        builder.check_region_fields(region, _RESULT_FIELDS, location)
        class_names = _list_class_names(region) or list_values(region.get("choices"))
        if not class_names:
            builder.add_unsupported(location, "has no label of a known type. Give it one.")
        for name in class_names:
            builder.add_box(name, corners, location, is_stroke)
        size = size or get_image_size(region, builder.file)
    return size
