"""Writes the synthetic sample data set: `python -m flawline.data.synthetic DIRECTORY`."""

import json
import sys
from pathlib import Path

from flawline.data.coco_document import CocoBox, build_coco_document
from flawline.imaging.images import write_image
from flawline.imaging.synthetic import SYNTHETIC_CLASSES, generate_synthetic_image
from flawline.utils.files import write_atomically


def write_synthetic_dataset(output_directory: Path, image_count: int = 600, size: int = 176) -> None:
    """Write `image_count` square images of `size` pixels and their COCO labels to `output_directory`.

    The files are the same on every call.
    """
    images = {}
    boxes = []
    for image_id in range(image_count):
        image, defects = generate_synthetic_image(image_id, size, size)
        file_name = f"synthetic_{image_id:04d}.png"
        write_image(output_directory / file_name, image)
        images[image_id] = {"file_name": file_name, "width": size, "height": size}
        boxes += [CocoBox(image_id, class_id, xywh) for class_id, xywh in defects]
    category_ids = {name: class_id for class_id, name in enumerate(SYNTHETIC_CLASSES)}
    write_atomically(output_directory / "labels.json", json.dumps(build_coco_document(images, boxes, category_ids)))


if __name__ == "__main__":
    write_synthetic_dataset(Path(sys.argv[1]))
