"""Whether a model can learn at all from random weights: it is trained and scored on the same few images.

    python benchmarks/fit_few_images.py flf-rcnn NEU-DET

The score says nothing about unseen images.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from flawline.data.run_dataset import prepare_dataset
from flawline.train.device import open_device_context
from flawline.train.model_init import build_initial_model
from flawline.train.schedule import Phase
from flawline.train.settings import AugmentationSettings, TrainSettings
from flawline.train.trainer import Trainer

IMAGE_COUNT = 32
NO_AUGMENTATION = AugmentationSettings(
    mosaic=0, zoom=1, stretch=1, shift=0, flip_horizontal=0, flip_vertical=0, brightness=0, contrast=0
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--epochs", type=int, default=160)
parser.add_argument("--size", type=int, default=96)
parser.add_argument("--width", type=int, default=64)
options = parser.parse_args()

dataset = prepare_dataset(options.data)
samples = dataset.get_split("train")[:: max(len(dataset.get_split("train")) // IMAGE_COUNT, 1)][:IMAGE_COUNT]
dataset = replace(dataset, samples=[*samples, *(replace(sample, split="val") for sample in samples)])
settings = TrainSettings(
    model=options.model,
    size=options.size,
    width=options.width,
    pretrained=False,
    optimizer="adamw",
    batch=8,
    augmentation=NO_AUGMENTATION,
)
with open_device_context("auto") as device_context, TemporaryDirectory() as directory:
    model = build_initial_model(dataset, settings, None)[0]
    phase = Phase("Fitting", Path(directory), options.epochs)
    last_epoch = Trainer(model, dataset, settings, phase, device_context).fit().history[-1]
print(f"{options.model} fits {len(samples)} images to mAP50 {100 * last_epoch['map50']:.1f}.")
