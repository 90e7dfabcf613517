"""Runs inside the baseline's environment: exports or trains Ultralytics' nano models, and answers requests."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import cv2
import torch
import ultralytics
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

FORMATS = {
    "onnxruntime": ({"format": "onnx"}, "{}.onnx"),
    "openvino": ({"format": "openvino"}, "{}_openvino_model"),
    "openvino-int8": ({"format": "openvino", "int8": True, "data": "data.yaml"}, "{}_int8_openvino_model"),
}


def export_model(name: str, backend: str, size: list[int], class_count: int, frames: list) -> str:
    """Export the model `name` for `backend` at `size` (height, width), and return the file's name.

    Without trained weights in the working directory it uses random ones, with `class_count` outputs and BatchNorm
    statistics from `frames`. Those detect nothing, which spares the baseline its NMS.
    """
    options, pattern = FORMATS[backend]
    architecture, _, without_nms = name.partition("-")  # yolo26n-no-nms is yolo26n with its end-to-end head
    options = options | ({"nms": False} if without_nms else {})
    if not Path(f"{name}.pt").exists():
        Path("images").mkdir(exist_ok=True)
        for index, frame in enumerate(frames[:16]):
            cv2.imwrite(f"images/{index}.jpg", frame)
        config = {
            "path": str(Path.cwd()),
            "train": "images",
            "val": "images",
            "names": list(map(str, range(class_count))),
        }
        Path("data.yaml").write_text(json.dumps(config))
        model = YOLO(f"{architecture}.yaml")
        model.model = DetectionModel(f"{architecture}.yaml", nc=class_count, verbose=False).train()
        pixels = torch.from_numpy(cv2.dnn.blobFromImages(frames[:8], 1 / 255, size[::-1]))
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model.model(pixels)
        model.save(f"{name}.pt")
    if not Path(pattern.format(name)).exists():
        YOLO(f"{name}.pt").export(imgsz=size, **options)
    return pattern.format(name)


def train_model(job: dict) -> None:
    """Train as `job` specifies, and print the exported file's detections on each of its images."""
    weights = Path(f"{job['model']}.pt")
    if not weights.exists():
        model = YOLO(job["weights"] or f"{job['model']}.yaml")
        core_count = len(os.sched_getaffinity(0))
        model.add_callback("on_train_start", lambda _: torch.set_num_threads(core_count))  # it would leave one idle
        model.train(data="data.yaml", project=str(Path.cwd()), name=job["model"], exist_ok=True, **job["training"])
        Path(job["model"], "weights/last.pt").rename(weights)
    model = YOLO(export_model(job["model"], job["backend"], job["size"], 0, []), task="detect")
    predictions = (model.predict(path, imgsz=job["size"], conf=0.001, verbose=False) for path in job["images"])
    print("answer", json.dumps([results[0].boxes.data.tolist() for results in predictions]), flush=True)


def create_sliced_predictor(path: str, size: list[int], class_count: int) -> Callable:
    """Return SAHI's predictor for the model at `path`: slices of `size`, default overlap, no full-frame pass."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    names = {str(index): str(index) for index in range(class_count)}
    options = {"image_size": size[0], "device": "cpu", "category_mapping": names}
    model = AutoDetectionModel.from_pretrained("ultralytics", path, **options)
    slices = {"slice_height": size[0], "slice_width": size[1], "perform_standard_pred": False, "verbose": 0}
    return partial(get_sliced_prediction, detection_model=model, **slices)


def main() -> None:
    """Read a job from standard input, and train it, or else time it once for each further input line."""
    job = json.loads(sys.stdin.readline())
    if "training" in job:
        return train_model(job)
    frames = [cv2.imread(path) for path in job["images"]]
    size = job["size"]
    version = f"Ultralytics {ultralytics.__version__}"
    if job.get("sliced"):
        tiles = [frame[: size[0], -offset * size[1] :][:, : size[1]] for frame in frames for offset in (2, 4)]
        file = export_model(job["model"], job["backend"], size, job["classes"], tiles)
        predict = create_sliced_predictor(file, size, job["classes"])
        version += f", SAHI {metadata.version('sahi')}"
    else:
        file = export_model(job["model"], job["backend"], size, job["classes"], frames)
        predict = partial(YOLO(file, task="detect").predict, imgsz=size, verbose=False)
    for frame in frames[:10]:
        predict(frame)
    print("answer", json.dumps({"version": version, "file": file}), flush=True)
    for _ in sys.stdin:
        times = []
        for frame in frames:
            start = time.perf_counter()
            results = predict(frame)
            total_ms = 1000 * (time.perf_counter() - start)
            times.append(
                (total_ms, total_ms - results[0].speed["inference"] if isinstance(results, list) else math.nan)
            )
        print("answer", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
