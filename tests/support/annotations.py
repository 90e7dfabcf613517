"""Small data sets, written out in each label format."""

import json
import zlib

import numpy as np

from flawline.imaging.images import write_image

BOX = [20, 10, 60, 30]


def write_files(root, files):
    """Write `files` (name to content) below `root`. None stands for a 100×50 noise image, seeded by its name."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(
                root / name, np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (50, 100), np.uint8)
            )
        elif isinstance(content, np.ndarray):
            write_image(root / name, content)
        else:
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_voc(*boxes, filename="stale.jpg", size=(100, 50)):
    """Return a VOC file with `boxes` (x1, y1, x2, y2), for the image `filename` of `size` (width, height)."""
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(f"<object><name>划痕</name><bndbox>{corners.format(*box)}</bndbox></object>" for box in boxes)
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>\n<filename>{filename}</filename>{size}\n{objects}</annotation>"


def make_coco(images, annotations, categories):
    """Return a COCO file for the file names `images`, with one box for each (image, category) in `annotations`."""
    return json.dumps(
        {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(images)],
            "annotations": [{"image_id": i, "category_id": c, "bbox": [20, 10, 40, 20]} for i, c in annotations],
            "categories": [{"id": key, "name": name} for key, name in categories.items()],
        }
    )


def make_labelme(*shapes, path="..\\images\\a.png"):
    """Return a LabelMe file with `shapes` (type, points), for the 100×50 image at `path`."""
    shapes = [{"label": "划痕", "shape_type": kind, "points": points} for kind, points in shapes]
    return json.dumps({"shapes": shapes, "imagePath": path, "imageWidth": 100, "imageHeight": 50}, indent=1)


def make_cvat(**shapes):
    """Return a CVAT file. `shapes` maps each 100×50 image's stem to its XML elements."""
    images = (
        f'<image name="{name}.png" width="100" height="50">{elements}</image>\n' for name, elements in shapes.items()
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{"".join(images)}</annotations>'


def make_label_studio_task(name, *values, **annotation):
    """Return a Label Studio task for the image `name`, with one result for each of `values`."""
    results = [{"original_width": 100, "original_height": 50, "value": value} for value in values]
    return {"data": {"image": name}, "annotations": [{"result": results} | annotation]}


def make_mask(*boxes, value=255):
    """Return a (50, 100) uint8 mask that is `value` inside `boxes` (x1, y1, x2, y2), and 0 elsewhere."""
    pixels = np.zeros((50, 100), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = value
    return pixels
