"""Holds out every fifth image, trains and exports on the rest, and prints the error rates on the holdout.

python benchmarks/unseen_images.py AITEX [--minutes 20]
"""

import argparse
from pathlib import Path

from flawline import Detector
from flawline.data.loader import load_dataset
from flawline.evaluate.image_metrics import ImageErrorRates
from flawline.export import export
from flawline.inference.file_inference import detect_samples
from flawline.train import train
from flawline.utils.files import write_atomically

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path, help="a set with no splits of its own")
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--fold", type=int, choices=range(5), default=0)
parser.add_argument("--work", type=Path, default=Path("runs/unseen"))
options = parser.parse_args()

source = options.data.resolve()
directory = options.work / f"{source.name}-{options.fold}"
holdout_samples = load_dataset(source).samples[options.fold :: 5]
if not (directory / "data/all").exists():
    write_atomically(directory / "data/test.txt", "".join(f"{sample.name}\n" for sample in holdout_samples))
    (directory / "data/all").symlink_to(source)
train(directory / "data", directory / "run", minutes=options.minutes)
export(directory / "run")
detector = Detector(directory / "run")
thresholds = dict(zip(detector.classes, detector.info.thresholds, strict=True))
detections = detect_samples(detector, holdout_samples)
error_rates = ImageErrorRates.from_detections(holdout_samples, detections, thresholds)
print(f"{detector.backend}, thresholds {thresholds}. {error_rates}")
