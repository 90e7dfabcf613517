"""Checks a back end's outputs against those of ONNX Runtime for the same model file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flawline.artifacts.model_file import ModelFile
from flawline.inference.backends.base import Backend
from flawline.inference.backends.onnxruntime_backend import OnnxRuntimeBackend
from flawline.utils.errors import QualityError

_RANKED_ROW_COUNT = 50
_PROBE_FRAME_COUNT = 4
_TOP_SCORE_COUNT = 10
_MIN_INPUT_SIDE = 224


class _Tolerance(NamedTuple):
    """How far a back end's outputs may deviate from the reference."""

    box_fraction: float  # fraction of the input's side
    score: float
    row_fraction: float  # fraction of the top rows that must be within both tolerances
    score_ratio: float  # for the highest scores: they are the defects, and could be exactly the rows that are exempt


_FLOAT_TOLERANCE = _Tolerance(box_fraction=0.025, score=0.04, row_fraction=0.9, score_ratio=1.1)
_LOW_PRECISION_TOLERANCE = _Tolerance(box_fraction=0.1, score=0.15, row_fraction=0.7, score_ratio=1.4)


class OutputDeviation(NamedTuple):
    """The maximum difference between two outputs: of a box coordinate in input pixels, and of a score."""

    pixels: float
    score: float

    def is_within(self, limit: "OutputDeviation") -> bool:
        """Return whether neither component exceeds that of `limit`."""
        return self.pixels <= limit.pixels and self.score <= limit.score

    def __str__(self) -> str:
        """Return both components as text."""
        return f"{self.pixels:.2f} px and {self.score:.4f} in score"


def compute_max_deviation(expected: np.ndarray, actual: np.ndarray) -> OutputDeviation:
    """Return the maximum row-wise deviation between `expected` and `actual`, both (rows, 4 + classes)."""
    errors = np.abs(expected - actual)
    return OutputDeviation(float(errors[:, :4].max()), float(errors[:, 4:].max()))


def compute_ranked_deviation(
    expected: np.ndarray, actual: np.ndarray, limit: OutputDeviation, row_fraction: float = 0.9
) -> OutputDeviation:
    """Return the deviation of the top-scoring rows of `expected` from their nearest rows in `actual`.

    Both are (rows, 4 + classes), and distances are in units of `limit`. Only the closest `row_fraction` of the rows
    count: where a network selects its rows by rank, rounding reorders them and swaps a few near-ties in or out.
    """
    if not np.isfinite([expected, actual]).all():
        return OutputDeviation(np.inf, np.inf)
    top_rows = expected[np.argsort(-expected[:, 4:].max(axis=1))[:_RANKED_ROW_COUNT]]
    units = np.array([limit.pixels] * 4 + [limit.score] * (expected.shape[1] - 4), np.float32)
    distances = np.array([(np.abs(actual - row) / units).max(axis=1) for row in top_rows])
    min_distances = distances.min(axis=1)
    inlier_mask = min_distances <= np.quantile(min_distances, row_fraction)
    return compute_max_deviation(top_rows[inlier_mask], actual[distances.argmin(axis=1)[inlier_mask]])


def check_outputs(backend: Backend, file: ModelFile) -> OutputDeviation:
    """Return the deviation of `backend` from ONNX Runtime for `file` on synthetic frames, or raise QualityError.

    The tolerances allow for rounding: this detects an incorrect engine, and `eval` a less accurate one.
    """
    from flawline.imaging.synthetic import generate_synthetic_frames  # imported late, for start-up time

    spec = file.info.input
    reference = OnnxRuntimeBackend(file)
    tolerance = _LOW_PRECISION_TOLERANCE if backend.precision in ("int8", "bf16") else _FLOAT_TOLERANCE
    input_side = max(math.sqrt(spec.height * spec.width), _MIN_INPUT_SIDE)
    limit = OutputDeviation(tolerance.box_fraction * input_side, tolerance.score)
    outputs = []
    for frame in generate_synthetic_frames(_PROBE_FRAME_COUNT, spec.width, spec.height):
        backend.inputs[0][...] = frame[..., : spec.channels]
        reference.inputs[0][...] = frame[..., : spec.channels]
        outputs.append((reference.run_inference(0), backend.run_inference(0).copy()))
    expected_score, actual_score = map(_compute_mean_top_score, zip(*outputs, strict=True))
    # In both directions, since an engine can add defects as well as lose them.
    outputs += [(actual, expected) for expected, actual in outputs]
    deviations = [compute_ranked_deviation(first, second, limit, tolerance.row_fraction) for first, second in outputs]
    max_deviation = OutputDeviation(*np.max(deviations, axis=0).tolist())
    is_score_close = expected_score / tolerance.score_ratio <= actual_score <= expected_score * tolerance.score_ratio
    if not (max_deviation.is_within(limit) and is_score_close):
        raise QualityError(
            f"With {file.path}, {backend} differs from ONNX Runtime by {max_deviation} (limit: {limit}), and its "
            f"mean top score is {actual_score:.3f} against {expected_score:.3f}. It is not used. "
            f"Try fp32.onnx, or another version of {backend.name}."
        )
    return max_deviation


def _compute_mean_top_score(outputs: Sequence[np.ndarray]) -> float:
    """Return the mean of the highest scores in `outputs`, plus an epsilon so that two near-zero means agree."""
    return float(np.sort(np.concatenate(outputs)[:, 4:], axis=None)[-_TOP_SCORE_COUNT:].mean()) + 0.001
