"""Writes labels in every format, for a 100×50 image `a.png`, with optional extra fields on each region."""

import json
from xml.sax.saxutils import quoteattr

import numpy as np

from flawline.data.loader import load_dataset
from tests.support.annotations import write_files

WIDTH = 100
HEIGHT = 50
CLASS_NAME = "划痕"


def load_files(root, files):
    """Write `files` and the image `a.png` to `root`, and load that directory."""
    return load_dataset(write_files(root, {"a.png": None} | files))


def list_boxes(dataset):
    """Return the sorted [x1, y1, x2, y2, label] rows of each sample by name."""
    return {
        sample.name: sorted(
            [*(round(value, 2) for value in box), label]
            for box, label in zip(sample.boxes.tolist(), sample.labels, strict=True)
        )
        for sample in dataset.samples
    }


def list_issue_kinds(dataset, harmless=False):
    return [issue.kind for issue in dataset.issues if issue.harmless == harmless]


def format_elements(fields):
    return "".join(
        f"<{tag}>{format_elements(value) if isinstance(value, dict) else value}</{tag}>"
        for tag, value in fields.items()
    )


def convert_to_fractions(box):
    """Return the x, y, width and height of `box` in fractions of the image size."""
    x1, y1, x2, y2 = np.divide(box, (WIDTH, HEIGHT) * 2).tolist()
    return x1, y1, x2 - x1, y2 - y1


def write_voc(boxes, extra=None, image_extra=None):
    objects = [
        {"name": CLASS_NAME, "bndbox": dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))} | (extra or {})
        for box in boxes
    ]
    head = {"filename": "a.png", "size": {"width": WIDTH, "height": HEIGHT}} | (image_extra or {})
    body = "".join(format_elements({"object": item}) for item in objects)
    return {"a.xml": f"<annotation>\n{format_elements(head)}\n{body}</annotation>"}


def write_labelme_xml(boxes, extra=None, image_extra=None):
    objects = []
    for x1, y1, x2, y2 in boxes:
        points = "".join(format_elements({"pt": {"x": x, "y": y}}) for x in (x1, x2) for y in (y1, y2))
        item = {"name": CLASS_NAME, "deleted": 0, "verified": 0, "occluded": "no", "date": "", "id": len(objects)}
        item |= {"parts": {"hasparts": "", "ispartof": ""}, "type": "bounding_box", "polygon": f"{points}<username/>"}
        objects.append(format_elements({"object": item | (extra or {})}))
    head = {"filename": "a.png", "imagesize": {"nrows": HEIGHT, "ncols": WIDTH}} | (image_extra or {})
    return {"a.xml": f"<annotation>\n{format_elements(head)}\n{''.join(objects)}</annotation>"}


def write_cvat(boxes, extra=None, image_extra=None):
    def format_attributes(fields):
        return " ".join(f"{name}={quoteattr(str(value))}" for name, value in fields.items())

    corners = [dict(zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)) for box in boxes]
    shapes = "".join(f"<box {format_attributes({'label': CLASS_NAME} | item | (extra or {}))}/>" for item in corners)
    image = format_attributes({"name": "a.png", "width": WIDTH, "height": HEIGHT} | (image_extra or {}))
    return {"all.xml": f"<annotations>\n<image {image}>{shapes}</image>\n</annotations>"}


def write_coco(boxes, extra=None, image_extra=None):
    annotations = [
        {"image_id": 1, "category_id": 7, "bbox": [x1, y1, x2 - x1, y2 - y1]} | (extra or {})
        for x1, y1, x2, y2 in boxes
    ]
    image = {"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT} | (image_extra or {})
    categories = [{"id": 7, "name": CLASS_NAME}]
    return {"all.json": json.dumps({"images": [image], "annotations": annotations, "categories": categories})}


def write_labelme(boxes, extra=None, image_extra=None):
    shapes = [
        {"label": CLASS_NAME, "shape_type": "rectangle", "points": [box[:2], box[2:]]} | (extra or {}) for box in boxes
    ]
    content = {"shapes": shapes, "imagePath": "a.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
    return {"a.json": json.dumps(content | (image_extra or {}))}


def create_studio_rectangle(box):
    percentages = (100 * value for value in convert_to_fractions(box))
    return dict(zip(("x", "y", "width", "height"), percentages, strict=True)) | {"rectanglelabels": [CLASS_NAME]}


def write_label_studio(boxes, extra=None, image_extra=None):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    results = [size | {"value": create_studio_rectangle(box) | (extra or {})} for box in boxes]
    results += [{"value": image_extra}] if image_extra else []
    return {"all.json": json.dumps([{"data": {"image": "a.png"}, "annotations": [{"result": results}]}])}


def write_label_studio_minimal(boxes, extra=None, image_extra=None):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    regions = [create_studio_rectangle(box) | size | (extra or {}) for box in boxes]
    record = {"image": "a.png", "id": 1, "label": regions} | (image_extra or {})
    return {"all.json": json.dumps([record | {"annotator": 1, "annotation_id": 1, "lead_time": 3.5}])}


def write_tianchi(boxes, extra=None):
    entries = [{"name": "a.png", "defect_name": CLASS_NAME, "bbox": box} | (extra or {}) for box in boxes]
    return {"all.json": json.dumps(entries)}


def format_csv(header, rows, extra):
    lines = [[*header, *extra], *([*row, *(f'"{value}"' for value in extra.values())] for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def write_csv(boxes, extra=None, image_extra=None):
    rows = [("a.png", CLASS_NAME, *box) for box in boxes] or [("a.png", "", "", "", "", "")]
    header = ("filename", "class", "xmin", "ymin", "xmax", "ymax")
    return {"boxes.csv": format_csv(header, rows, (extra or {}) | (image_extra or {}))}


def write_severstal(boxes, extra=None, image_extra=None):
    runs = [" ".join(f"{x * HEIGHT + y1 + 1} {y2 - y1}" for x in range(x1, x2)) for x1, y1, x2, y2 in boxes]
    rows = [("a.png", CLASS_NAME, text) for text in runs or [""]]
    rows += [] if runs else [("missing.png", CLASS_NAME, "1 1")]  # a table without any run has no good parts
    return {"runs.csv": format_csv(("ImageId", "ClassId", "EncodedPixels"), rows, (extra or {}) | (image_extra or {}))}


def format_rows(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def write_yolo(boxes, suffix=()):
    rows = [(0, x + w / 2, y + h / 2, w, h, *suffix) for x, y, w, h in map(convert_to_fractions, boxes)]
    return {"a.txt": format_rows(rows), "data.yaml": f"path: .\ntrain: [a.png]\nnames:\n  0: {CLASS_NAME}\n"}


def write_dota(boxes, suffix=()):
    return {"a.txt": format_rows((x1, y1, x2, y1, x2, y2, x1, y2, CLASS_NAME, 0, *suffix) for x1, y1, x2, y2 in boxes)}


def write_pixel_rows(boxes, suffix=()):
    return {"a.txt": format_rows((*box, CLASS_NAME, *suffix) for box in boxes)}


NAMED_FIELD_WRITERS = {
    "voc": write_voc,
    "labelme-xml": write_labelme_xml,
    "cvat": write_cvat,
    "coco": write_coco,
    "labelme": write_labelme,
    "label-studio": write_label_studio,
    "label-studio-min": write_label_studio_minimal,
    "tianchi": write_tianchi,
    "csv": write_csv,
    "severstal": write_severstal,
}
TEXT_ROW_WRITERS = {"yolo": write_yolo, "dota": write_dota, "pixel-rows": write_pixel_rows}
WRITERS = NAMED_FIELD_WRITERS | TEXT_ROW_WRITERS
