"""Runs Anomalib's PatchCore, the baseline. Only its fit and export need Anomalib, in an environment of its own."""

import json
import subprocess
import sys
import venv
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from flawline.inference.backends.base import import_onnxruntime, import_openvino

PACKAGES = ["anomalib", "onnx", "onnxscript", "openvino"]
INPUT_SIDE = 256


def install_anomalib_python(work_directory: Path) -> Path:
    """Install Anomalib below `work_directory` unless it is there, and return that environment's Python."""
    python = work_directory / "venv/bin/python"
    marker = work_directory / "installed"
    if not marker.exists():
        print(f"Installing Anomalib into {work_directory / 'venv'}", file=sys.stderr)
        venv.create(work_directory / "venv", with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True)
        marker.touch()
    return python


def fit_baseline(train_paths: Sequence[Path], work_directory: Path) -> dict[str, str]:
    """Fit PatchCore to `train_paths` unless `work_directory` has that fit, and return its model file by back end."""
    job = {"train_images": [str(path) for path in train_paths], "cache_directory": str(work_directory / "cache")}
    worker = subprocess.run(
        [install_anomalib_python(work_directory), Path(__file__).with_name("anomalib_worker.py")],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(worker.stdout)


def load_scorer(backend: str, model_path: str) -> Callable[[np.ndarray], float]:
    """Return a function from a decoded BGR frame to the image score of `model_path` on `backend`."""
    if backend == "openvino":
        core = import_openvino().Core()
        model = core.read_model(model_path)
        model.reshape([1, 3, INPUT_SIDE, INPUT_SIDE])
        compiled_model = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        return lambda frame: compiled_model(_preprocess_frame(frame))["pred_score"].item()
    session = import_onnxruntime().InferenceSession(model_path, providers=["CPUExecutionProvider"])
    return lambda frame: session.run(["pred_score"], {"input": _preprocess_frame(frame)})[0].item()


def _preprocess_frame(frame: np.ndarray) -> np.ndarray:
    """Return the BGR `frame` as an RGB batch (1, 3, INPUT_SIDE, INPUT_SIDE), from 0 to 1."""
    # Area interpolation approximates the antialiased resize that the fit used.
    resized_frame = cv2.resize(frame, (INPUT_SIDE, INPUT_SIDE), interpolation=cv2.INTER_AREA)
    return cv2.dnn.blobFromImage(resized_frame, 1 / 255, swapRB=True)
