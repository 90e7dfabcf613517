"""Factories and assertions that many tests use."""

from pathlib import Path

import cv2
import numpy as np
import torch

from flawline.data.dataset import Sample
from flawline.imaging.detections import Detections
from flawline.imaging.preprocess import InputSpec
from flawline.models.config import MODELS, ModelConfig
from flawline.models.detection_model import DetectionModel

V1_FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats/v1"


def make_model(size=(64, 64), channels=1, classes=("a", "b"), weights=False, model="nano", **architecture):
    """Return a model with random weights and calibrated BatchNorm statistics, whose output depends on its input."""
    torch.manual_seed(0)
    spec = InputSpec(height=size[0], width=size[1], channels=channels)
    model_architecture = MODELS[model].model_copy(update=architecture)
    network = DetectionModel(
        ModelConfig(family=model, architecture=model_architecture, classes=classes, input=spec), weights
    )
    if not weights:
        with torch.no_grad():
            for layer in network.get_prediction_layers():
                layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)
            for layer in network.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    gamma_range = (0.5, 1.1) if layer.weight.any() else (0.1, 0.3)
                    layer.weight.uniform_(*gamma_range)
                    layer.bias.normal_(std=0.1)
            torch.optim.swa_utils.update_bn([make_random_pixels(network, 16)], network)
    return network.eval()


def make_random_pixels(network, count=2):
    """Return a uint8 batch of `count` random images, in the input shape of `network`."""
    return torch.randint(0, 256, (count, *network.config.input.shape), dtype=torch.uint8)


def make_sample(boxes=(), labels=(), path=Path("image.png"), size=(100, 100)):
    """Return a Sample at `path` of `size` (width, height), with `boxes` (x1, y1, x2, y2) and their `labels`."""
    return Sample(path, path.name, *size, np.array(boxes, np.float32).reshape(-1, 4), tuple(labels))


def make_detections(boxes=(), scores=(), class_ids=(), classes=("a", "b")):
    """Return Detections from plain sequences of `boxes` (x1, y1, x2, y2), `scores` and `class_ids`."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.array(scores, np.float32), np.array(class_ids, int), classes)


def write_video(path, frames, fps=25):
    """Write `frames` to `path` as Motion JPEG at `fps`, and return `path`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


def read_video(path):
    """Return all frames of the video at `path`."""
    video = cv2.VideoCapture(str(path))
    frames = []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    return frames


def assert_same_detections(first, second, box_tolerance=1e-3):
    """Assert equal labels, boxes within `box_tolerance` pixels, and scores within 0.001."""
    assert first.labels == second.labels
    np.testing.assert_allclose(first.boxes, second.boxes, atol=box_tolerance)
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-3)


def snapshot_directory(directory):
    """Return the content of each file below `directory`, by path, except for lock files."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


@torch.no_grad()
def zero_channels(groups, prune_masks):
    """Set to zero the channels of `groups` that `prune_masks` select."""
    for group, prune_mask in zip(groups, prune_masks, strict=True):
        group.decay_channels(prune_mask.float())
