"""COCO: one JSON file for many images, with boxes, polygons or run-length masks."""

from pathlib import Path
from typing import Any

from flawline.data.annotations import (
    AnnotationSet,
    Corners,
    bound_points,
    bound_rotated_box,
    parse_class_name,
    parse_image_size,
    parse_number,
    parse_points,
)
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.builder import ImageAnnotationBuilder, UnsupportedRegionError, list_values
from flawline.data.formats.encoded_masks import bound_coco_rle
from flawline.data.naming_conventions import parse_split_from_file_name
from flawline.utils.errors import FlawlineError

_IMAGE_FIELDS = frozenset(
    {"id", "file_name", "width", "height", "license", "date_captured", "coco_url", "flickr_url"}
    | {"extra", "neg_category_ids"}  # Roboflow, LVIS
    | {"annotated", "annotating", "num_annotations", "milliseconds", "events", "regenerate_thumbnail"}  # COCO Annotator
)
_ANNOTATION_FIELDS = frozenset(
    {"id", "image_id", "category_id", "bbox", "bbox_mode", "segmentation", "area", "iscrowd", "ignore", "attributes"}
    | {"keypoints", "num_keypoints", "score", "category_name"}
    | {"isbbox", "metadata", "width", "height", "milliseconds", "events"}  # COCO Annotator
)
_XYWH_MODES = (1, "xywh", "XYWH_ABS", "BoxMode.XYWH_ABS")  # detectron2's `bbox_mode` for COCO's own layout
_FILES_WITHOUT_REGIONS = ("captions", "image_info")


def read_coco(file: Path, content: Any) -> AnnotationSet | None:
    """Return the labels in the JSON value `content` of `file`, or None if it is not a COCO file of regions."""
    if not isinstance(content, dict) or not {"images", "annotations", "categories"} <= content.keys():
        return None
    annotations = content["annotations"]
    is_named_without_regions = file.stem.lower().startswith(_FILES_WITHOUT_REGIONS)
    if (annotations or is_named_without_regions) and all(map(_is_caption, annotations)):
        return None
    class_names = _read_categories(content["categories"], file)
    records = {_normalise_id(image["id"]): image for image in content["images"]}
    if len(records) < len(content["images"]):
        raise FlawlineError(f"{file} gives two images the same id. Export it again.")
    split = parse_split_from_file_name(file.stem)
    if split == "test" and not annotations:
        message = "It has no annotations at all, so its images count as unlabelled and not as clean."
        return AnnotationSet(issues=[DatasetIssue("labels withheld", str(file), message)])

    builders = {image_id: ImageAnnotationBuilder(file) for image_id in records}
    for index, annotation in enumerate(annotations, 1):
        location = f"annotation {index}"
        builder = _look_up_id(builders, annotation, "image_id", file, location)
        for region in annotation.get("segments_info", [annotation]):  # the panoptic layout nests its regions
            _read_region(region, _look_up_id(class_names, region, "category_id", file, location), builder, location)

    labels = AnnotationSet(class_ids={name: int(key) if key.isdecimal() else None for key, name in class_names.items()})
    file_fields = {name: value for name, value in content.items() if not isinstance(value, dict | list)}
    for image_id, record in records.items():
        builder = builders[image_id]
        if file_fields:
            builder.check_file_fields(file_fields)
        builder.check_image_fields(record, _IMAGE_FIELDS)
        if isinstance(record.get("extra"), dict):
            builder.tags += list_values(record["extra"].get("user_tags"))
        size = parse_image_size(record.get("width"), record.get("height"), file)
        builder.append_to(labels, [str(record["file_name"])], size, split=split)
    if crowd_count := sum(bool(annotation.get("iscrowd")) for annotation in annotations):
        message = f"{crowd_count} annotations have iscrowd = 1, as CVAT's masks do. Each counts as one box."
        labels.issues.append(DatasetIssue("crowd annotation", str(file), message, harmless=True))
    if large_id := next((key for key in (*records, *class_names) if key.isdecimal() and int(key) >= 2**31), None):
        message = f"Ids such as {large_id} do not fit 32 bits. They are read as names."
        labels.issues.append(DatasetIssue("large ids", str(file), message, harmless=True))
    return labels


def _is_caption(annotation: Any) -> bool:
    """Return whether `annotation` is an image caption without geometry."""
    return "caption" in annotation and "bbox" not in annotation and "segmentation" not in annotation


def _normalise_id(identifier: Any) -> str:
    """Return `identifier` in a canonical form.

    Ids are names, never indices, and tools write the same one as 7, 7.0 or "7".
    """
    return str(identifier).removesuffix(".0")


def _read_categories(categories: list[dict[str, Any]], file: Path) -> dict[str, str]:
    """Return the class name for each id in the `categories` of `file`."""
    class_names: dict[str, str] = {}
    for category in categories:
        name = parse_class_name(category.get("name"), file, f"category {category['id']}")
        if class_names.setdefault(_normalise_id(category["id"]), name) != name:
            raise FlawlineError(f"{file} gives two categories the same id. Export it again.")
    return class_names


def _look_up_id(table: dict[str, Any], item: dict[str, Any], field: str, file: Path, location: str) -> Any:
    """Return the entry of `table` for the id in `item[field]`.

    `file` and `location` identify the label in messages.
    """
    if field not in item:
        raise FlawlineError(f"{file}, {location} has no {field}. Export it again.")
    entry = table.get(_normalise_id(item[field]))
    if entry is None:
        raise FlawlineError(f"{file}, {location}: {field} {item[field]} is not defined in the file. Correct it.")
    return entry


def _read_region(region: dict[str, Any], label: str, builder: ImageAnnotationBuilder, location: str) -> None:
    """Add the annotation `region` of class `label` to `builder`.

    `location` identifies the label within its file, in messages.
    """
    if region.get("ignore") and list_values(region["ignore"]):
        builder.ignore_region(location)
        return
    builder.check_region_fields(region, _ANNOTATION_FIELDS, location)
    if builder.file.stem.lower().startswith("labels") and not region.keys() & {"bbox", "segmentation", "keypoints"}:
        builder.tags.append(label)  # Datumaro writes whole-image tags to labels_<subset>.json
        return
    if isinstance(region.get("metadata"), dict):
        builder.read_attributes(region["metadata"], location)
    degrees = 0.0
    if attributes := region.get("attributes"):
        attributes = attributes if isinstance(attributes, dict) else {"attributes": attributes}
        degrees = builder.read_attributes(attributes, location, rotatable=True)
    try:
        builder.add_box(label, _bound_region(region, degrees, builder.file, location), location)
    except UnsupportedRegionError as error:
        builder.add_unsupported(location, error)


def _bound_region(region: dict[str, Any], degrees: float, file: Path, location: str) -> Corners:
    """Return the bounding box of `region`, whose `rotation` attribute is `degrees`.

    `file` and `location` identify the label in messages.
    """
    box = region.get("bbox")
    segmentation = region.get("segmentation")
    if segmentation and (not box or box == [0, 0, 0, 0]):
        if isinstance(segmentation, dict):
            return bound_coco_rle(segmentation)
        corners = bound_points(_parse_polygons(segmentation, file, location))
    elif isinstance(box, list) and len(box) == 4:
        if region.get("bbox_mode", 1) not in _XYWH_MODES:
            raise UnsupportedRegionError(f"has bbox_mode {region['bbox_mode']!r:.40}. Write x, y, width and height.")
        x, y, width, height = [parse_number(value, file, location) for value in box]
        corners = (x, y, x + width, y + height)
    else:
        raise UnsupportedRegionError("has no bbox of x, y, width and height. Give it one.")
    if not degrees or (segmentation and isinstance(segmentation, dict)):  # a mask is drawn after the rotation
        return corners
    if segmentation:
        points = _parse_polygons(segmentation, file, location)
        if len({x for x, _ in points}) > 2 or len({y for _, y in points}) > 2:
            raise UnsupportedRegionError("has both a polygon and a rotation. Apply the rotation and remove it.")
    return bound_rotated_box(corners, degrees)


def _parse_polygons(polygons: list[list[Any]], file: Path, location: str) -> list[tuple[float, float]]:
    """Return the vertices of all `polygons`, each a flat x, y list. `file` and `location` go into errors."""
    values = [value for polygon in polygons for value in polygon]
    return parse_points(zip(values[::2], values[1::2], strict=True), file, location)
