"""Trains Flawline and YOLO11n for the same time on one split, scores both exported files alike, and times them.

    python benchmarks/yardstick.py DATA [--minutes 10] [--peer-weights yolo11n.pt]

Repeat it to resume. Without --peer-weights the baseline starts from random weights.
"""

import argparse
import csv
import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from baselines import BACKENDS, BaselineProcess
from interleaved_timing import InterleavedTiming, run_timings, subsample_image_paths

from flawline import Detector
from flawline.artifacts.run_directory import RunDirectory
from flawline.artifacts.training_log import read_training_log
from flawline.data.dataset import Dataset
from flawline.data.run_dataset import load_run_dataset
from flawline.evaluate.coco_metrics import compute_coco_metrics
from flawline.export import export
from flawline.imaging.detections import Detections
from flawline.imaging.postprocess import SCORING_THRESHOLD
from flawline.imaging.preprocess import round_up_to_stride
from flawline.inference.file_inference import detect_samples
from flawline.models.checkpoint import load_checkpoint
from flawline.train import train
from flawline.train.auto_config import choose_batch_size
from flawline.utils.files import write_atomically

# For a budget of a few hundred steps: by default it would warm up for three epochs, and step once in 64 images.
BASELINE_TRAINING = {"warmup_epochs": 0.5, "val": False, "plots": False, "cache": True}


def write_yolo_dataset(dataset: Dataset, directory: Path) -> None:
    """Write the train and val images of `dataset` to `directory`, in Ultralytics' layout."""
    for index, sample in enumerate(s for s in dataset.samples if s.split in ("train", "val")):
        write_atomically(directory / f"images/{sample.split}/{index}{sample.path.suffix}", sample.path.read_bytes())
        corners = sample.boxes / ((sample.width, sample.height) * 2)
        lines = (
            f"{dataset.classes.index(label)} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
            for label, (x1, y1, x2, y2) in zip(sample.labels, corners.tolist(), strict=True)
        )
        write_atomically(directory / f"labels/{sample.split}/{index}.txt", "".join(lines))
    config = {"path": str(directory), "train": "images/train", "val": "images/val", "names": dataset.classes}
    write_atomically(directory / "data.yaml", json.dumps(config))


def compute_flawline_throughput(run: RunDirectory, batch: int) -> float:
    """Return images per second over the last epochs of `run`, at `batch` images a step, validation included."""
    rows = read_training_log(run.train.directory)
    first = next(row for row in rows if row["seconds"] >= 0.6 * rows[-1]["seconds"])
    seconds = rows[-1]["seconds"] - first["seconds"]
    return batch * (rows[-1]["steps"] - first["steps"]) / seconds if seconds else float("nan")


def compute_baseline_throughput(results: Path, image_count: int) -> float:
    """Return images per second in the fastest complete epoch in the CSV file `results`, of `image_count` images."""
    ends = [0, *(float(row["time"]) for row in csv.DictReader(results.read_text().splitlines()))]
    return image_count / min(np.diff(ends)[:-1], default=float("nan"))


def main() -> None:
    """Train, score and time both models on the data set on the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--peer-size", type=int, help="the long side; by default Flawline's")
    parser.add_argument("--peer-weights", type=Path)
    parser.add_argument("--peer-amp", action="store_true", help="mixed precision for the baseline, on a GPU")
    parser.add_argument("--rounds", type=int, default=5, help="of timing, on the CPU; 0 leaves it out")
    parser.add_argument("--work", type=Path, default=Path("runs/peer"))
    options = parser.parse_args()
    work_directory = options.work.absolute()
    name = f"{options.data.resolve().name}-{options.minutes:g}"
    run = RunDirectory(work_directory / name)
    train(options.data, run.directory, minutes=options.minutes)
    export(run.directory, targets=["fp32"])
    dataset = load_run_dataset(run)
    config = load_checkpoint(run.get_latest_checkpoint()).network.config
    val = dataset.get_split("val")
    shape = config.input.shape[:2]
    batch = choose_batch_size(config)

    if config.input.tiling and not options.peer_size:
        parser.error("Flawline tiles this data, and Ultralytics cannot. Give --peer-size")
    baseline_size = options.peer_size or max(shape)
    weights = options.peer_weights and str(options.peer_weights.absolute())
    directory = f"{name}-ultralytics-{baseline_size}-{'pretrained' if weights else 'random'}"
    write_yolo_dataset(dataset, work_directory / directory)
    size = [round_up_to_stride(length * baseline_size / max(shape)) for length in shape]
    job = {
        "directory": directory,
        "model": "yolo11n",
        "weights": weights,
        "size": size,
        "classes": len(dataset.classes),
    }
    training = BASELINE_TRAINING | {"imgsz": baseline_size, "time": options.minutes / 60, "batch": batch, "nbs": batch}
    training["amp"] = options.peer_amp
    with ExitStack() as stack:
        scoring = {"backend": BACKENDS[0], "training": training, "images": [str(s.path.absolute()) for s in val]}
        response = BaselineProcess(work_directory, job | scoring, stack).first_response
        paths = subsample_image_paths([sample.path for sample in val])
        if options.rounds:
            baselines = {
                f"yolo11n {backend}": BaselineProcess(
                    work_directory, job | {"backend": backend, "images": paths}, stack
                )
                for backend in BACKENDS
            }
            timing = InterleavedTiming(name, Detector(run.directory), paths, baselines)
            run_timings([timing], options.rounds)

    rows = [np.array(image, np.float32).reshape(-1, 6) for image in response]
    baseline_detections = [Detections(row[:, :4], row[:, 4], row[:, 5].astype(int), dataset.classes) for row in rows]
    flawline_detections = detect_samples(Detector(run.directory, threshold=SCORING_THRESHOLD), val)
    train_image_count = len(dataset.get_split("train"))
    results = {
        "Flawline": (flawline_detections, compute_flawline_throughput(run, batch), config.training_size),
        "YOLO11n": (
            baseline_detections,
            compute_baseline_throughput(work_directory / directory / "yolo11n/results.csv", train_image_count),
            (baseline_size, baseline_size),
        ),
    }
    points = {}
    for title, (detections, throughput, (height, width)) in results.items():
        scores = compute_coco_metrics(val, detections)
        by_class = ", ".join(f"{label} {100 * row.map50:.1f}" for label, row in scores.per_class.items())
        print(f"{title}: {scores} on {len(val)} val images ({by_class})")
        print(f"  trained on {throughput:.1f} images of {width}×{height} a second")
        points[title] = {"map50": scores.map50, "map": scores.map}
    if options.rounds:
        points["Flawline"]["ms"] = timing.get_median_ms(timing.flawline_name)
        points["YOLO11n"]["ms"] = timing.get_median_ms(timing.get_fastest_baseline())
        write_atomically(
            work_directory / f"{name}.json", json.dumps({"title": f"{options.minutes:g} minutes", "points": points})
        )


if __name__ == "__main__":
    main()
