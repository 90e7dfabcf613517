"""Tianchi: one JSON list of defects, each with its image's name."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from flawline.data.annotations import AnnotationSet, parse_number
from flawline.data.formats.builder import ImageAnnotationBuilder
from flawline.data.naming_conventions import parse_split_from_file_name
from flawline.utils.errors import FlawlineError

_FIELDS = frozenset(("name", "defect_name", "bbox"))


def read_tianchi(file: Path, content: Any) -> AnnotationSet | None:
    """Return the labels in the JSON value `content` of `file`, or None if it is not Tianchi's format."""
    if not isinstance(content, list) or not any(map(_is_defect_entry, content)):
        return None
    builders: dict[str, ImageAnnotationBuilder] = defaultdict(lambda: ImageAnnotationBuilder(file))
    for index, item in enumerate(content, 1):
        location = f"entry {index}"
        if not isinstance(item, dict) or not {"name", "defect_name"} <= item.keys():
            raise FlawlineError(f"{file}, {location} needs name, defect_name and a bbox of 4 numbers.")
        builder = builders[str(item["name"])]
        builder.check_region_fields(item, _FIELDS, location)
        box = item.get("bbox")
        if isinstance(box, list) and len(box) == 4:
            builder.add_box(item["defect_name"], tuple(parse_number(value, file, location) for value in box), location)
        else:
            builder.add_unsupported(location, "has no bbox of 4 numbers. Give x1, y1, x2 and y2.")
    labels = AnnotationSet()
    split = parse_split_from_file_name(file.stem)
    for name, builder in builders.items():
        builder.append_to(labels, [name], split=split)
    return labels


def _is_defect_entry(item: Any) -> bool:
    """Return whether `item` is a Tianchi defect entry.

    MVTec LOCO's defects_config.json also has `defect_name`, but names no image and no box.
    """
    return isinstance(item, dict) and "defect_name" in item and ("name" in item or "bbox" in item)
