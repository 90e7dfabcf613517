"""Times a tiled model beside SAHI around YOLO11n, on the same wide frames at the same pixel scale, interleaved.

python benchmarks/versus_sahi.py RUN AITEX/Defect_images
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from baselines import BACKENDS, BaselineProcess
from interleaved_timing import InterleavedTiming, run_timings, subsample_image_paths

from flawline import Detector

IMAGE_COUNT = 6

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("images", type=Path)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--work", type=Path, default=Path("runs/peer"))
options = parser.parse_args()

detector = Detector(options.model)
tiling = detector.info.input.tiling
if not tiling or tiling.scale != 1:
    parser.error(f"{options.model} must tile at full scale, as SAHI does")
paths = subsample_image_paths(options.images, IMAGE_COUNT)
tile_size = min(tiling.tile)
class_count = len(detector.classes)
job = {
    "directory": f"sahi-{tile_size}-{class_count}",
    "model": "yolo11n",
    "size": [tile_size, tile_size],
    "classes": class_count,
    "images": paths,
}
with ExitStack() as stack:
    baselines = {
        f"SAHI, yolo11n {backend}": BaselineProcess(
            options.work.absolute(), job | {"backend": backend, "sliced": True}, stack
        )
        for backend in BACKENDS
    }
    run_timings([InterleavedTiming(options.model, detector, paths, baselines)], options.rounds)
