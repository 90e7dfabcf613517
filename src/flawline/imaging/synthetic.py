"""Synthetic images of brushed metal with three classes of defect. They exercise the pipeline, and show no accuracy."""

from collections.abc import Callable

import cv2
import numpy as np

_CLEAN_FRACTION = 0.25


def _draw_scratch(mask: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> float:
    """Draw a nearly horizontal or vertical line through `centre` on `mask`, and return its contrast."""
    angle = rng.choice([0, np.pi / 2]) + rng.normal(0, 0.3)
    offset = rng.uniform(20, 55) * np.array([np.cos(angle), np.sin(angle)])
    start = (centre - offset).astype(int).tolist()
    end = (centre + offset).astype(int).tolist()
    cv2.line(mask, start, end, 255, 2, cv2.LINE_AA)
    return rng.uniform(45, 80)


def _draw_pits(mask: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> float:
    """Draw a cluster of dots around `centre` on `mask`, and return its contrast."""
    for offset in rng.uniform(-1, 1, (24, 2)) * rng.uniform(12, 24, 2):
        cv2.circle(mask, (centre + offset).astype(int).tolist(), int(rng.integers(1, 3)), 255, cv2.FILLED)
    return -rng.uniform(50, 80)


def _draw_stain(mask: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> float:
    """Draw a blurred ellipse at `centre` on `mask`, and return its contrast."""
    axes = rng.integers(12, 30, 2).tolist()
    cv2.ellipse(mask, centre.astype(int).tolist(), axes, rng.uniform(0, 180), 0, 360, 255, cv2.FILLED)
    cv2.GaussianBlur(mask, (5, 5), 0, dst=mask)
    return -rng.uniform(25, 50)


# The contrast is in grey levels, and positive for a defect that is brighter than the metal.
_DRAW_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], float]] = {
    "scratch": _draw_scratch,
    "pits": _draw_pits,
    "stain": _draw_stain,
}
SYNTHETIC_CLASSES = tuple(_DRAW_FUNCTIONS)


def generate_synthetic_image(seed: int, width: int, height: int) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """Return the uint8 image for `seed`, of shape (`height`, `width`), and its defects.

    Each defect is an index into `SYNTHETIC_CLASSES` and a box as x, y, width and height in pixels.
    """
    rng = np.random.default_rng(seed)
    texture = cv2.blur(rng.normal(0, 28, (height, width)), (21, 1))
    lighting = cv2.resize(rng.normal(0, 10, (3, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    image = rng.uniform(100, 160) + texture + lighting + rng.normal(0, 3, (height, width))
    is_occupied = np.zeros((height, width), bool)
    defects = []
    defect_count = 0 if rng.random() < _CLEAN_FRACTION else rng.integers(1, 4)
    for class_id in rng.integers(len(SYNTHETIC_CLASSES), size=defect_count):
        mask = np.zeros((height, width), np.uint8)
        centre = rng.uniform(0.15, 0.85, 2) * (width, height)
        contrast = _DRAW_FUNCTIONS[SYNTHETIC_CLASSES[class_id]](mask, centre, rng)
        x, y, box_width, box_height = cv2.boundingRect(mask)
        region = is_occupied[y : y + box_height, x : x + box_width]
        if not region.any():
            region[:] = True
            image += mask * (contrast / 255)
            defects.append((int(class_id), [x, y, box_width, box_height]))
    return image.clip(0, 255).astype(np.uint8), defects


def generate_synthetic_frames(count: int, width: int, height: int) -> list[np.ndarray]:
    """Return `count` uint8 BGR frames of shape (`height`, `width`, 3), the same on every call."""
    return [cv2.cvtColor(generate_synthetic_image(seed, width, height)[0], cv2.COLOR_GRAY2BGR) for seed in range(count)]
