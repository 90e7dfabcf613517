"""LabelMe and X-AnyLabeling: one JSON file for each image. Shapes of one class in one group are one object."""

import math
from pathlib import Path
from typing import Any

from flawline.data.annotations import (
    AnnotationSet,
    BoxAnnotation,
    Corners,
    Point,
    bound_points,
    bound_rotated_shape,
    parse_class_name,
    parse_image_size,
    parse_points,
)
from flawline.data.formats.builder import ImageAnnotationBuilder, list_values

_STROKE_TYPES = ("line", "linestrip", "point", "points")
_AREA_TYPES = ("polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral", "circle", "ellipse", "mask")
_IMAGE_FIELDS = frozenset(
    ("version", "flags", "tags", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth", "chat_history")
)
_SHAPE_FIELDS = frozenset(
    {"label", "points", "group_id", "shape_type", "flags", "description", "mask"}
    | {"attributes", "kie_linking", "point_labels", "text"}
)


def read_labelme(file: Path, content: Any) -> AnnotationSet | None:
    """Return the labels in the JSON value `content` of `file`, or None if it is not LabelMe's format."""
    if not isinstance(content, dict) or "shapes" not in content or not {"imagePath", "version"} & content.keys():
        return None
    builder = ImageAnnotationBuilder(file)
    builder.check_image_fields(content, _IMAGE_FIELDS)
    builder.tags += [flag for flag, is_set in (content.get("flags") or {}).items() if is_set]
    builder.tags += list_values(content.get("tags"))
    objects: dict[object, BoxAnnotation] = {}
    for index, shape in enumerate(content["shapes"], 1):
        box = _read_shape(shape, builder, f"shape {index}")
        if box is None:
            continue
        key = index if shape.get("group_id") in (None, "") else (box.label, shape["group_id"])
        objects[key] = _merge_boxes(objects[key], box) if key in objects else box
    for box in objects.values():
        builder.add_box(*box)
    size = parse_image_size(content.get("imageWidth"), content.get("imageHeight"), file)
    return builder.append_to(AnnotationSet(), [file.name, str(content.get("imagePath") or "")], size)


def _read_shape(shape: dict[str, Any], builder: ImageAnnotationBuilder, location: str) -> BoxAnnotation | None:
    """Return the bounding box of `shape`, or None after recording in `builder` that its type is unknown.

    `location` identifies the label within its file, in messages.
    """
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type not in _STROKE_TYPES + _AREA_TYPES:
        builder.add_unsupported(location, f"has the unknown shape_type {shape_type!r:.40}. Draw it as a polygon.")
        return None
    points = parse_points(shape["points"], builder.file, location)
    if shape_type == "ellipse" and len(points) != 4:
        builder.add_unsupported(location, f"is an ellipse of {len(points)} points instead of 4. Draw it as a polygon.")
        return None
    # X-AnyLabeling writes the four corners after rotation, so `direction` adds nothing to them.
    known_fields = _SHAPE_FIELDS | {"direction"} if len(points) == 4 else _SHAPE_FIELDS
    builder.check_region_fields(shape, known_fields, location)
    for name in ("flags", "attributes"):
        if attributes := shape.get(name):
            builder.read_attributes(attributes if isinstance(attributes, dict) else {name: attributes}, location)
    label = parse_class_name(shape.get("label"), builder.file, location)
    return BoxAnnotation(label, _bound_shape(shape_type, points), location, shape_type in _STROKE_TYPES)


def _bound_shape(shape_type: str, points: list[Point]) -> Corners:
    """Return the bounding box of a shape of `shape_type` that `points` define."""
    if shape_type == "circle":
        centre, perimeter_point = points
        radius = math.dist(centre, perimeter_point)
        return bound_rotated_shape(centre, (radius, radius), 0)
    if shape_type == "ellipse":  # X-AnyLabeling writes the corners of the rotated rectangle around it
        first, second, third, _ = points
        centre = (first[0] + third[0]) / 2, (first[1] + third[1]) / 2
        degrees = math.degrees(math.atan2(second[1] - first[1], second[0] - first[0]))
        radii = math.dist(first, second) / 2, math.dist(second, third) / 2
        return bound_rotated_shape(centre, radii, degrees, ellipse=True)
    x1, y1, x2, y2 = bound_points(points)
    if shape_type == "mask":  # its points are the indices of its first and last pixel
        return x1, y1, x2 + 1, y2 + 1
    return x1, y1, x2, y2


def _merge_boxes(first: BoxAnnotation, second: BoxAnnotation) -> BoxAnnotation:
    """Return the box that encloses `first` and `second`, with the class of `first`."""
    xs = first.corners[::2] + second.corners[::2]
    ys = first.corners[1::2] + second.corners[1::2]
    return first._replace(
        corners=bound_points(zip(xs, ys, strict=True)), is_stroke=first.is_stroke and second.is_stroke
    )
