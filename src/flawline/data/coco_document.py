"""Builds COCO detection documents, for label files and for the mAP evaluator."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class CocoBox(NamedTuple):
    """One annotation of a COCO document."""

    image_id: int
    category_id: int
    xywh: Sequence[float]  # left, top, width and height in pixels
    score: float | None = None  # the confidence of a detection


def build_coco_document(
    images: Mapping[int, Mapping[str, Any]], boxes: Iterable[CocoBox], category_ids: Mapping[str, int]
) -> dict[str, Any]:
    """Return a COCO document that `json.dumps` accepts.

    Args:
        images: The fields of each image, such as `file_name`, `width` and `height`, by image id.
        boxes: The annotations, which are numbered from 1 in this order.
        category_ids: The id of each class name.
    """
    annotations = []
    for annotation_id, (image_id, category_id, xywh, score) in enumerate(boxes, 1):
        annotation = {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": category_id,
            "bbox": xywh,
            "area": xywh[2] * xywh[3],
            "iscrowd": 0,
        }
        if score is not None:
            annotation["score"] = score
        annotations.append(annotation)
    return {
        "images": [{"id": image_id, **fields} for image_id, fields in images.items()],
        "annotations": annotations,
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
    }
