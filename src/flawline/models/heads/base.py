"""The interface of a detection head, and the grid functions that heads share.

Shapes:
    B: images in a batch
    C: classes
    H, W: height and width of a feature map
    M: target boxes per image, including padding
    N: cells or anchors, summed over all pyramid levels

A box is x1, y1, x2, y2 in input pixels. A target is a box and a class index; a padding row has class -1.
"""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import nn

from flawline.artifacts.model_file import Task
from flawline.imaging.anomaly import AnomalySpec
from flawline.imaging.postprocess import DEFAULT_THRESHOLD
from flawline.models.config import ModelConfig
from flawline.utils.errors import FlawlineError


class Head(nn.Module):
    """Predicts boxes and class scores from a feature pyramid.

    A subclass implements `forward`, `decode_outputs`, `compute_loss` and `get_class_layers`. Training, pruning and
    export read the capability flags below, and never a head's name or class.
    """

    # With "anomaly", it is fitted to good parts, and implements `get_anomaly_spec` in place of a loss.
    TASK: ClassVar[Task] = "detect"
    # How many of the network's first and last convolutions INT8 leaves in floating point. A faint defect is a few grey
    # levels, so the stem's input is never quantized.
    INT8_FLOAT_CONVOLUTIONS: ClassVar[tuple[int, int]] = (1, 0)
    # True if a candidate's row index always means the same cell or anchor; False if rows are selected by rank.
    HAS_FIXED_ROWS: ClassVar[bool] = True
    # Implements `build_grid`, which training on crops and full-width export layouts need.
    SUPPORTS_ANY_SIZE: ClassVar[bool] = False
    # Accepts any pyramid levels and width, so training chooses them from the dataset's box sizes.
    SUPPORTS_ANY_STRIDES: ClassVar[bool] = False
    # Its loss has static shapes and never synchronises with the GPU, so a step can be captured as a CUDA graph.
    SUPPORTS_CUDA_GRAPHS: ClassVar[bool] = False
    # Implements `compute_distillation_loss`.
    SUPPORTS_DISTILLATION: ClassVar[bool] = False
    # Keeps its accuracy when the backbone's first stage is frozen early (`rest_first_stage`).
    SUPPORTS_EARLY_FREEZING: ClassVar[bool] = False
    # Reads `Architecture.anchor_ratios`, which AAB-AM fits.
    USES_ANCHORS: ClassVar[bool] = False
    # Reads `Architecture.anchor_shapes`, which training refits where YOLOv7's default anchors miss the boxes.
    USES_ANCHOR_SHAPES: ClassVar[bool] = False
    # Reads `Architecture.proposals`.
    USES_PROPOSALS: ClassVar[bool] = False
    # Its class layers have one output per class, so pruning protects the inputs with the largest class weights.
    PROTECTS_CLASS_CHANNELS: ClassVar[bool] = False

    def __init__(self, channels: dict[int, int], config: ModelConfig) -> None:
        """Build the head of `config`. `channels` maps each level's stride to its channel count, finest first."""
        super().__init__()
        self.class_count = len(config.classes)

    def decode_outputs(self, *outputs: torch.Tensor) -> torch.Tensor:
        """Convert the `outputs` of `forward` to candidates (B, rows, 4 + C): a box and each class's score."""
        raise NotImplementedError

    def get_anomaly_spec(self) -> AnomalySpec | None:
        """Return the layout of the anomaly map among the candidates, or None if there is none."""
        return None

    def get_thresholds(self) -> tuple[float, ...]:
        """Return the checkpoint's threshold for each class."""
        return (DEFAULT_THRESHOLD,) * self.class_count

    def compute_loss(self, features: list[torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        """Return the scalar FP32 loss on the neck's `features`, for `targets` (B, M, 5)."""
        raise NotImplementedError

    def get_class_layers(self) -> dict[nn.Module, int]:
        """Map each layer whose outputs start with one block of channels per class to the length of a block."""
        raise NotImplementedError

    def compute_distillation_loss(
        self, features: list[torch.Tensor], targets: torch.Tensor, soft_targets: torch.Tensor, teacher_weight: float
    ) -> torch.Tensor:
        """Return `compute_loss` of `features` and `targets`, with `soft_targets` (B, M, 6) contributing the fraction
        `teacher_weight`.
        """
        raise NotImplementedError

    def build_grid(self, height: int, width: int) -> None:
        """Rebuild the size-dependent buffers for inputs of `height` × `width` pixels. The weights do not change."""
        raise NotImplementedError

    def init_class_prior(self, boxes_per_image: float, height: int, width: int) -> None:
        """Optionally initialise the class biases for `boxes_per_image` boxes in `height` × `width` pixels."""


def make_grid_points(height: int, width: int, stride: int) -> torch.Tensor:
    """Return (cells, 3) rows of centre x, centre y and `stride`, for an input of `height` × `width` pixels."""
    row_centres = (torch.arange(math.ceil(height / stride)) + 0.5) * stride
    column_centres = (torch.arange(math.ceil(width / stride)) + 0.5) * stride
    y, x = torch.meshgrid(row_centres, column_centres, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1)


def make_anchor_grid(height: int, width: int, stride: int, shapes: Sequence[Sequence[float]]) -> torch.Tensor:
    """Return (cells × shapes, 5) rows: each row of `make_grid_points` with each (width, height) of `shapes`.

    `stride` is the side of a cell, in pixels.
    """
    points = make_grid_points(height, width, stride)
    return torch.cat([points.repeat_interleave(len(shapes), 0), torch.tensor(shapes).repeat(len(points), 1)], 1)


def flatten_levels(maps: Iterable[torch.Tensor], value_count: int) -> torch.Tensor:
    """Concatenate `maps`, each (B, `value_count` × anchors per cell, H, W), to (B, N, `value_count`)."""
    return torch.cat([x.flatten(2).unflatten(1, (value_count, -1)).permute(0, 3, 2, 1).flatten(1, 2) for x in maps], 1)


def to_corner_boxes(centres: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Convert `centres` (..., 2) and `sizes` (..., 2) to boxes (..., 4)."""
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def get_common_width(channels: dict[int, int], config: ModelConfig) -> int:
    """Return the channel count of all levels in `channels`, for a head of `config` that shares weights among them."""
    widths = set(channels.values())
    if len(widths) > 1:
        architecture = config.architecture
        raise FlawlineError(
            f"The head {architecture.head} needs the same width on every level, and the neck {architecture.neck} "
            f"gives {', '.join(map(str, channels.values()))}. Choose another `neck`."
        )
    return widths.pop()
