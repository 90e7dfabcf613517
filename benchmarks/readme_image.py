"""Draws the README's image: the packaged model's detections on the first val image of each NEU-DET class.

python benchmarks/readme_image.py NEU-DET
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from flawline import Detector, load_dataset
from flawline.imaging.annotate import annotate_frame
from flawline.imaging.images import read_image

COLUMN_COUNT = 3
MARGIN_PIXELS = 3
JPEG_QUALITY = 85
OUTPUT_SCALE = 0.55


def main() -> None:
    """Write the annotated images as one grid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/detections.jpg"))
    arguments = parser.parse_args()

    detector = Detector("neu-det")
    samples = load_dataset(arguments.data).get_split("val")
    panels = []
    for class_name in detector.classes:
        sample = next(sample for sample in samples if Path(sample.name).name.startswith(class_name))
        image = read_image(sample.path)
        detections = detector(image).select_best_per_spot()
        panel = annotate_frame(image, detections, "REJECT" if len(detections) else "PASS", Path(sample.name).stem)
        margins = ((MARGIN_PIXELS, MARGIN_PIXELS), (MARGIN_PIXELS, MARGIN_PIXELS), (0, 0))
        panels.append(np.pad(panel, margins, constant_values=255))
    rows = [np.hstack(panels[start : start + COLUMN_COUNT]) for start in range(0, len(panels), COLUMN_COUNT)]
    grid = cv2.resize(np.vstack(rows), None, fx=OUTPUT_SCALE, fy=OUTPUT_SCALE, interpolation=cv2.INTER_AREA)
    cv2.imwrite(str(arguments.out), grid, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])


if __name__ == "__main__":
    main()
