"""Collects one image's labels, and decides for every reader what an unknown field means.

An unknown field that could change or be a box excludes the image. Any other unknown field is reported, and an image
that has one and no box is not a good part. Empty fields and bookkeeping such as ids and dates are skipped.
"""

import re
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from pathlib import Path
from typing import Any

from flawline.data.annotations import (
    AnnotationSet,
    BoxAnnotation,
    Corners,
    ImageAnnotation,
    parse_class_name,
    parse_number,
)
from flawline.data.dataset import DatasetIssue

_TRANSFORM_NAME = re.compile(
    r"rotat|(?<!rect)(?<!tri)angle|theta|degree|radian|skew|shear|tilt|orientation|flip|mirror|offset|transform"
    r"|affine|matrix|\b(rot|deg|yaw|dx|dy|[xy] shift|shift [xy])\b"
)
_GEOMETRY_NAME = re.compile(
    r"box|poly|(?<!check)(?<!end)point|\bvert[ei][xc]|mask|region|shape|coord|normali[sz]ed"
    r"|\b(units?|scale|origin|crop|roi)\b"
)
_METADATA_NAME = re.compile(
    r"\b(ids?|uuid|index|unnamed|date|time|timestamp|created|updated|modified|url|path|folder|license|licence|version"
    r"|source|user|username|author|annotator|creator|owner|inspector|operator|camera|lot|batch|serial|frame|split"
    r"|subset|fold|colou?r|score|conf|confidence|area|depth|channels|occluded|truncated|difficult|verified|checked"
    r"|reviewed|visible|locked|keyframe|md5|sha\d*|hash|checksum)\b|^$"
)
_AMBIGUOUS_NAME = re.compile(r"\b(path|area|frame|index)\b")  # metadata, unless the value is a list or a table
_CLASS_NAME = re.compile(r"defect|anomal|label|class|categor|mask")
_CONVENTION_VALUE = re.compile(
    r"xyxy|yxyx|x1y1|cxcy|xywha|ltrb|pascal.?voc|normali[sz]ed|relative|percent", re.IGNORECASE
)
_DESCRIPTIVE_NAME = re.compile(r"\b(severity|grade|level|priority|rating|count|mm)\b")
_EMPTY_TEXTS = frozenset(("", "false", "none", "null", "no", "unspecified", "unknown"))
_NUMBERS = re.compile(r"[\s\[(]*[-+]?\.?\d[-+\d.,;e\s\[\]()]*(°|deg|rad|px|%)?")
_IGNORED_CLASSES = ("__ignore__", "_background_")


class UnsupportedRegionError(Exception):
    """A region cannot be converted to a box. The message continues a sentence that starts with its location."""


class ImageAnnotationBuilder:
    """Accumulates the boxes, tags and unknown fields that the label file `file` has for one image."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.boxes: list[BoxAnnotation] = []
        self.tags: list[str] = []
        self.unsupported: list[str] = []
        self._unused_fields: dict[str, None] = {}
        self._ignored_regions: list[str] = []

    def add_box(self, label: object, corners: Corners, location: str, is_stroke: bool = False) -> None:
        """Add the box `corners` (x1, y1, x2, y2) of class `label`.

        `is_stroke` says that it was drawn as a line or a point. `location` identifies the label within its file, in
        messages.
        """
        name = parse_class_name(label, self.file, location)
        if name in _IGNORED_CLASSES:
            self.ignore_region(location)
        else:
            self.boxes.append(BoxAnnotation(name, corners, location, is_stroke))

    def ignore_region(self, location: str) -> None:
        """Record a region that its author marked as neither a defect nor a good surface.

        `location` identifies the label within its file, in messages.
        """
        self._ignored_regions.append(location)

    def add_unsupported(self, location: str, reason: object) -> None:
        """Exclude the image. `reason` continues a sentence that starts with `location`."""
        self.unsupported.append(f"{location} {reason}")

    def check_region_fields(self, fields: Mapping[str, Any], known: Set[str], location: str) -> None:
        """Classify each of a region's `fields` whose name is not in `known`. Any number could change the box.

        `location` identifies the label within its file, in messages.
        """
        if fields.keys() <= known:
            return
        for name, words, values in _select_unknown_fields(fields, known):
            has_number = any(map(_is_numeric, values)) and not _DESCRIPTIVE_NAME.search(words)
            if has_number or _GEOMETRY_NAME.search(words) or _changes_coordinates(words, values):
                self._reject_field(name, values, location)
            else:
                self._unused_fields[name] = None

    def check_image_fields(self, fields: Mapping[str, Any], known: Set[str]) -> None:
        """Classify each of the image's `fields` whose name is not in `known`. Nested numbers could be a region."""
        if fields.keys() <= known:
            return
        for name in fields.keys() - known:
            if _is_metadata(name) and _CLASS_NAME.search(_split_words(name)):  # such as defect_id or mask_path
                self.tags += list_values(fields[name])
        for name, words, values in _select_unknown_fields(fields, known):
            could_be_region = isinstance(fields[name], dict | list) or _GEOMETRY_NAME.search(words)
            if (could_be_region and any(map(_is_numeric, values))) or _changes_coordinates(words, values):
                self._reject_field(name, values, "the image")
            else:
                self._unused_fields[name] = None
                self.tags.extend(name if value == "True" else value for value in values)

    def check_file_fields(self, fields: Mapping[str, Any]) -> None:
        """Exclude the image if one of `fields`, which apply to the whole file, could change its coordinates."""
        for name, words, values in _select_unknown_fields(fields, set()):
            if _changes_coordinates(words, values):
                self._reject_field(name, values, "the file")

    def read_attributes(self, attributes: Mapping[str, Any], location: str, rotatable: bool = False) -> float:
        """Classify a region's user-defined `attributes`, and return its rotation in degrees.

        CVAT exports the angle of a rectangle as the attribute `rotation`, which only a `rotatable` region may have.
        `location` identifies the label within its file, in messages.
        """
        for name, words, values in _select_unknown_fields(attributes, {"rotation"} if rotatable else set()):
            if _TRANSFORM_NAME.search(words) and any(map(_is_numeric, values)):
                self._reject_field(name, values, location)
            else:
                self._unused_fields[name] = None
        if not rotatable:
            return 0.0
        return parse_number(attributes.get("rotation") or 0, self.file, f"{location}, rotation")

    def append_to(
        self,
        labels: AnnotationSet,
        image_names: list[str],
        size: tuple[float, float] | None = None,
        *,
        is_normalized: bool = False,
        split: str | None = None,
    ) -> AnnotationSet:
        """Append the image and its issues to `labels`, and return `labels`. See `ImageAnnotation` for the others."""
        name = image_names[0]
        doubted = False
        if self._ignored_regions:
            doubted = not self.boxes
            outcome = "It has no other region, and is left out." if doubted else "That gives no box."
            message = f"{name}: {self._ignored_regions[0]} is marked to be ignored. {outcome}"
            labels.issues.append(DatasetIssue("ignored region", str(self.file), message, harmless=not doubted))
        if self.tags and not self.boxes and (issue := DatasetIssue.from_image_tags(self.file, name, self.tags)):
            doubted = True
            labels.issues.append(issue)
        if self._unused_fields:
            message = f"{name}: the values of {', '.join(self._unused_fields)[:200]} are not used."
            labels.issues.append(DatasetIssue("unused attribute", str(self.file), message, harmless=True))
        unsupported = tuple(self.unsupported)
        labels.images.append(
            ImageAnnotation(self.file, image_names, self.boxes, size, is_normalized, split, doubted, unsupported)
        )
        return labels

    def _reject_field(self, name: str, values: list[str], location: str) -> None:
        """Record the unknown field `name` with `values` at `location` as unsupported."""
        field = f"{name[:40]!r} ({', '.join(values)[:40]})"
        self.add_unsupported(
            location, f"has the unknown field {field}, which could change a box. Apply it to the boxes or remove it."
        )


def list_values(value: Any) -> list[str]:
    """Return every scalar nested in `value` as text, except those that are empty, false or zero."""
    if isinstance(value, dict):
        return [text for key, item in value.items() for text in ([key] if item is True else list_values(item))]
    if isinstance(value, list):
        return [text for item in value for text in list_values(item)]
    text = str(value).strip()
    if text.lower() in _EMPTY_TEXTS or not text.strip("0.,-"):
        return []
    return [text]


def _select_unknown_fields(fields: Mapping[str, Any], known: Set[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the name, the name's words and the values of each of `fields` that is not known, empty or metadata."""
    for name, value in fields.items():
        if name in known:
            continue
        words = _split_words(name)
        if _is_metadata(name) and not (isinstance(value, dict | list) and _AMBIGUOUS_NAME.search(words)):
            continue
        if values := list_values(value):
            yield name, words, values


def _changes_coordinates(words: str, values: list[str]) -> bool:
    """Return whether a field, with `words` in its name and `values`, is a transformation or names a coordinate
    convention.
    """
    return bool(_TRANSFORM_NAME.search(words)) or any(map(_CONVENTION_VALUE.match, values))


@lru_cache(1024)
def _split_words(name: str) -> str:
    """Return the camelCase or snake_case `name` as lower-case words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()


@lru_cache(1024)
def _is_metadata(name: str) -> bool:
    """Return whether a field called `name` is known not to affect a box."""
    words = _split_words(name)
    if _TRANSFORM_NAME.search(words):
        return False
    if _GEOMETRY_NAME.search(words):  # bbox_area is metadata, and source_bbox is not
        words = words.rpartition(" ")[2]
    return bool(_METADATA_NAME.search(words))


def _is_numeric(text: str) -> bool:
    """Return whether `text` holds only numbers, or is `true`."""
    return text.lower() == "true" or bool(_NUMBERS.fullmatch(text))
