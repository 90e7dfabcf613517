"""CVAT for images: one XML file for many images."""

from pathlib import Path
from typing import Any

from flawline.data.annotations import (
    AnnotationSet,
    Corners,
    bound_points,
    bound_rotated_box,
    bound_rotated_shape,
    parse_image_size,
    parse_number,
    parse_points,
)
from flawline.data.formats.builder import ImageAnnotationBuilder, list_values
from flawline.data.formats.documents import convert_element
from flawline.data.naming_conventions import parse_split_from_file_name
from flawline.utils.errors import FlawlineError

_IMAGE_FIELDS = frozenset(("id", "name", "width", "height", "subset", "task_id"))
_COMMON_FIELDS = frozenset(("label", "source", "occluded", "z_order", "group_id", "attribute"))
_SHAPE_FIELDS = {
    "box": _COMMON_FIELDS | {"xtl", "ytl", "xbr", "ybr", "rotation"},
    "ellipse": _COMMON_FIELDS | {"cx", "cy", "rx", "ry", "rotation"},
    "mask": _COMMON_FIELDS | {"left", "top", "width", "height", "rle"},
    "polygon": _COMMON_FIELDS | {"points"},
    "polyline": _COMMON_FIELDS | {"points"},
    "points": _COMMON_FIELDS | {"points"},
}


def read_cvat(file: Path, root: Any) -> AnnotationSet | None:
    """Return the labels in the XML element `root` of `file`, or None if it is not CVAT's format."""
    if root.tag != "annotations":
        return None
    if root.find("track") is not None:
        raise FlawlineError(f"{file} holds video tracks. Export it from CVAT again, as CVAT for images.")
    images = root.findall("image")
    unknown_tags = [child.tag for child in root if child.tag not in ("version", "meta", "image")]
    if images and unknown_tags:
        raise FlawlineError(f"{file} has a <{unknown_tags[0]}> outside any <image>. Export it as CVAT for images.")
    labels = AnnotationSet(class_ids=dict.fromkeys((name.text or "").strip() for name in root.findall(".//label/name")))
    file_split = parse_split_from_file_name(file.stem)
    for image in images:
        name = image.attrib["name"]
        builder = ImageAnnotationBuilder(file)
        builder.check_image_fields(dict(image.items()), _IMAGE_FIELDS)
        for index, shape in enumerate(image, 1):
            _read_shape(shape, builder, f"{name}, {shape.tag} {index}")
        size = parse_image_size(image.get("width"), image.get("height"), file)
        builder.append_to(labels, [name], size, split=parse_split_from_file_name(image.get("subset", "")) or file_split)
    return labels


def _read_shape(shape: Any, builder: ImageAnnotationBuilder, location: str) -> None:
    """Add the child `shape` of an <image> to `builder`, as a box or as a tag.

    `location` identifies the label within its file, in messages.
    """
    attributes = {child.get("name", ""): child.text for child in shape.iterchildren("attribute")}
    if shape.tag == "tag":
        builder.tags += [shape.get("label", ""), *list_values(attributes)]
        return
    if shape.tag not in _SHAPE_FIELDS:
        builder.add_unsupported(location, "is a kind of shape that is not read. Draw it as a box or a polygon.")
        return
    fields = convert_element(shape)
    builder.check_region_fields(fields, _SHAPE_FIELDS[shape.tag], location)
    builder.read_attributes(attributes, location)
    corners = _bound_shape(shape.tag, fields, builder.file, location)
    builder.add_box(fields.get("label"), corners, location, is_stroke=shape.tag in ("polyline", "points"))


def _bound_shape(tag: str, fields: dict[str, Any], file: Path, location: str) -> Corners:
    """Return the bounding box of the shape `tag` with `fields`. `file` and `location` go into errors."""

    def parse_fields(*names: str) -> Corners:
        """Return the fields `names` as numbers."""
        return tuple(parse_number(fields.get(name, ""), file, f"{location}, {name}") for name in names)

    degrees = parse_number(fields.get("rotation", 0), file, location)
    if tag == "box":
        return bound_rotated_box(parse_fields("xtl", "ytl", "xbr", "ybr"), degrees)
    if tag == "ellipse":
        x, y, x_radius, y_radius = parse_fields("cx", "cy", "rx", "ry")
        return bound_rotated_shape((x, y), (x_radius, y_radius), degrees, ellipse=True)
    if tag == "mask":
        x, y, width, height = parse_fields("left", "top", "width", "height")
        return x, y, x + width, y + height
    return bound_points(parse_points((pair.split(",") for pair in fields["points"].split(";")), file, location))
