"""LabelMe XML, as MIT's web tool, CVAT and Datumaro write it: one file for each image, with polygons and masks."""

from pathlib import Path
from typing import Any

from flawline.data.annotations import AnnotationSet, bound_points, bound_rotated_box, parse_image_size, parse_points
from flawline.data.formats.builder import ImageAnnotationBuilder
from flawline.data.formats.documents import convert_element, get_child, get_text, is_flag_set, list_children

_IMAGE_TAGS = frozenset(("filename", "folder", "source", "imagesize", "object"))
_OBJECT_TAGS = frozenset(("name", "deleted", "parts", "type", "polygon", "segm", "attributes"))


def is_labelme_xml(root: Any) -> bool:
    """Return whether the element `root` is LabelMe XML. Pascal VOC has the same root tag."""
    if root.tag != "annotation" or next(root.iter("bndbox", "robndbox", "size"), None) is not None:
        return False
    return next(root.iter("imagesize", "pt", "segm"), None) is not None


def read_labelme_xml(file: Path, root: Any) -> AnnotationSet | None:
    """Return the labels in the XML element `root` of `file`, or None if it is not LabelMe XML."""
    if not is_labelme_xml(root):
        return None
    fields = convert_element(root)
    builder = ImageAnnotationBuilder(file)
    builder.check_image_fields(fields, _IMAGE_TAGS)
    for index, item in enumerate(list_children(fields, "object"), 1):
        if not is_flag_set(item, "deleted"):
            _read_object(item, builder, f"object {index}")
    size = get_child(fields, "imagesize")
    image_names = [file.name, get_text(fields, "filename")]
    return builder.append_to(AnnotationSet(), image_names, parse_image_size(size.get("ncols"), size.get("nrows"), file))


def _read_object(item: dict[str, Any], builder: ImageAnnotationBuilder, location: str) -> None:
    """Add the box of the <object> `item` to `builder`.

    `location` identifies the label within its file, in messages.
    """
    builder.check_region_fields(item, _OBJECT_TAGS, location)
    pairs = []
    for polygon in list_children(item, "polygon"):
        builder.check_region_fields(polygon, {"pt", "closed_date"}, location)
        pairs += [(point["x"], point["y"]) for point in list_children(polygon, "pt")]
    for segment in list_children(item, "segm"):
        builder.check_region_fields(segment, {"box", "mask", "scribbles"}, location)
        for box in list_children(segment, "box"):
            pairs += [(box["xmin"], box["ymin"]), (box["xmax"], box["ymax"])]
    shape_type = get_text(item, "type")
    if not pairs or shape_type not in ("", "bounding_box", "polygon"):
        builder.add_unsupported(location, "is not a box, a polygon or a mask with a <box>. Draw it as one of these.")
        return
    # The attributes are one text, such as "rotation=30.0, material=steel".
    assignments = (entry.partition("=") for entry in get_text(item, "attributes").split(","))
    attributes = {name.strip(): value.strip('" ') for name, _, value in assignments}
    degrees = builder.read_attributes(attributes, location, rotatable=shape_type == "bounding_box")
    corners = bound_points(parse_points(pairs, builder.file, location))
    builder.add_box(get_text(item, "name"), bound_rotated_box(corners, degrees), location)
