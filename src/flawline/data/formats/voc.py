"""Pascal VOC: one XML file for each image, with the rotated boxes of CVAT and roLabelImg."""

import math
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
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder, list_values
from flawline.data.formats.documents import (
    EMPTY_FILE_TAG,
    convert_element,
    get_child,
    get_tag,
    get_text,
    is_flag_set,
    list_children,
)
from flawline.data.formats.labelme_xml import is_labelme_xml

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_IMAGE_TAGS = frozenset(("folder", "filename", "path", "source", "size", "segmented", "object", "objects", "metadata"))
_OBJECT_TAGS = frozenset(
    {"name", "type", "pose", "truncated", "difficult", "occluded", "deleted", "attributes", "object"}
    | {"bndbox", "robndbox", "polygon", "part", "point", "actions"}
)


def read_voc(file: Path, root: Any) -> AnnotationSet | None:
    """Return the labels in the XML element `root` of `file`, or None if it is not Pascal VOC."""
    builder = ImageAnnotationBuilder(file)
    labels = AnnotationSet()
    if root.tag == EMPTY_FILE_TAG:
        builder.add_unsupported("the label file", "is empty (0 bytes). Save it again from the labelling tool.")
        return builder.append_to(labels, [file.name])
    if get_tag(root) != "annotation" or is_labelme_xml(root):
        return None
    fields = convert_element(root)
    builder.check_image_fields(fields, _IMAGE_TAGS)
    if "metadata" in fields:  # Roboflow's tags
        builder.tags += list_values(fields["metadata"])
    for wrapper in list_children(fields, "objects"):
        builder.check_image_fields(wrapper, {"object"})
    for index, item in enumerate(_list_objects(fields), 1):
        location = f"object {index}"
        if is_flag_set(item, "deleted"):
            continue
        _read_object(item, builder, location)
        if is_flag_set(item, "difficult"):
            message = f"{location} is marked difficult, and counts like any other."
            labels.issues.append(DatasetIssue("difficult box", str(file), message, harmless=True))
        if "part" in item:
            message = f"{location} has <part> boxes. Only the whole object is used."
            labels.issues.append(DatasetIssue("unused attribute", str(file), message, harmless=True))
    if not builder.boxes and is_flag_set(fields, "segmented"):
        # CVAT writes polygons and masks only to SegmentationClass, and leaves the XML file without objects.
        builder.add_unsupported("<segmented>", "says that its defects are in a mask. Read them with `format` masks.")
    size = get_child(fields, "size")
    # <filename> goes stale when files are renamed, so the label file's own name comes first.
    image_names = [file.name, get_text(fields, "filename")]
    return builder.append_to(labels, image_names, parse_image_size(size.get("width"), size.get("height"), file))


def _list_objects(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Return every <object> below `fields`, including those nested in <objects> or in another object."""
    objects = []
    for item in list_children(fields, "object"):
        objects.append(item)
        if "object" in item:
            objects.extend(_list_objects(item))
    for wrapper in list_children(fields, "objects"):
        objects.extend(_list_objects(wrapper))
    return objects


def _read_object(item: dict[str, Any], builder: ImageAnnotationBuilder, location: str) -> None:
    """Add the boxes of the <object> `item` to `builder`.

    `location` identifies the label within its file, in messages.
    """
    shape_tag = next((tag for tag in ("robndbox", "bndbox", "polygon") if tag in item), None)
    if shape_tag is None:
        builder.add_unsupported(location, "has no <bndbox>, <robndbox> or <polygon>. Draw it as a box.")
        return
    builder.check_region_fields(item, _OBJECT_TAGS, location)
    if isinstance(item.get("name"), list):
        builder.add_unsupported(location, "has several <name> elements. Give each class its own <object>.")
    degrees = 0.0
    if "attributes" in item:
        degrees = builder.read_attributes(_collect_attributes(item), location, rotatable=shape_tag == "bndbox")
    for shape in list_children(item, shape_tag):
        if shape_tag == "bndbox":
            corners = bound_rotated_box(_read_numbers(shape, CORNER_TAGS, builder, location), degrees)
        elif shape_tag == "robndbox":
            corners = _read_rotated_box(shape, builder, location)
        else:
            corners = _read_polygon(shape, builder, location)
        builder.add_box(get_text(item, "name"), corners, location)


def _collect_attributes(item: dict[str, Any]) -> dict[str, Any]:
    """Return the values in the <attributes> of `item` by name."""
    attributes: dict[str, Any] = {}
    for container in list_children(item, "attributes"):
        attributes |= {tag: value for tag, value in container.items() if tag != "attribute"}
        for attribute in list_children(container, "attribute"):
            attributes[get_text(attribute, "name")] = attribute.get("value", attribute.get("#text"))
    return attributes


def _read_numbers(
    shape: dict[str, Any], tags: tuple[str, ...], builder: ImageAnnotationBuilder, location: str
) -> Corners:
    """Return the children `tags` of `shape` as numbers, and let `builder` check any others at `location`."""
    if len(shape) > len(tags):
        builder.check_region_fields(shape, set(tags), location)
    return tuple([parse_number(shape.get(tag, ""), builder.file, f"{location}, <{tag}>") for tag in tags])


def _read_rotated_box(shape: dict[str, Any], builder: ImageAnnotationBuilder, location: str) -> Corners:
    """Return the bounding box of the rotated `shape`, and report an invalid angle to `builder` at `location`."""
    x, y, width, height, radians = _read_numbers(shape, _ROTATED_BOX_TAGS, builder, location)
    if abs(radians) > math.tau + 1e-3:
        builder.add_unsupported(location, f"has the <angle> {radians:g}, which is more than 2π. Give it in radians.")
    return bound_rotated_shape((x, y), (width / 2, height / 2), math.degrees(radians))


def _read_polygon(shape: dict[str, Any], builder: ImageAnnotationBuilder, location: str) -> Corners:
    """Return the bounding box of a <polygon> that has either <x1>, <y1>, <x2>... or <pt> children.

    `location` identifies the label within its file, in messages.
    """
    x_tags = [tag for tag in shape if tag.rstrip("0123456789") == "x"]
    y_tags = [f"y{tag[1:]}" for tag in x_tags]
    builder.check_region_fields(shape, {*x_tags, *y_tags, "pt", "point"}, location)
    pairs = [
        (x["#text"], y["#text"])
        for x_tag, y_tag in zip(x_tags, y_tags, strict=True)
        for x, y in zip(list_children(shape, x_tag), list_children(shape, y_tag), strict=True)
    ]
    pairs += [(point["x"], point["y"]) for tag in ("pt", "point") for point in list_children(shape, tag)]
    return bound_points(parse_points(pairs, builder.file, location))
