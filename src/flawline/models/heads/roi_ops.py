"""Faster R-CNN's region operations, with static shapes.

The ONNX operators NonMaxSuppression and RoiAlign have data-dependent shapes, which rules out CUDA graphs, and TensorRT
needs a plugin for one of them. These functions compute the same values with operators that every back end has.

Shapes:
    B: images in a batch
    P: regions per image
"""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from flawline.models.heads.base import to_corner_boxes

ROI_OUTPUT_SIZE = 7
_SAMPLING_RATIO = 2  # along each side of a bin
_MIN_REGION_CELLS = 14  # a region is pooled from the coarsest level on which it is still this many cells across
_MAX_LOG_SCALE = math.log(1000 / 16)
_NMS_ITERATIONS = 8


def apply_deltas(boxes: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    """Return `boxes` (..., 4) moved by `deltas` (..., 4): a relative centre shift and a log scale, in x and y."""
    top_left, bottom_right = boxes.split(2, -1)
    shift, log_scale = deltas.split(2, -1)
    return to_corner_boxes(
        top_left + (shift + 0.5) * (bottom_right - top_left),
        log_scale.clamp(max=_MAX_LOG_SCALE).exp() * (bottom_right - top_left),
    )


def compute_nms_mask(boxes: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Return (B, P): 1 for the `boxes` (B, P, 4), sorted by score, that NMS at `iou_threshold` keeps, else 0.

    In each iteration only the boxes kept by the previous one suppress (Cluster-NMS; Zheng et al. 2021). That equals
    greedy NMS unless a chain of suppressions is longer than `_NMS_ITERATIONS`.
    """
    left, top, right, bottom = boxes.split(1, -1)
    width = (right.minimum(right.mT) - left.maximum(left.mT)).relu()
    height = (bottom.minimum(bottom.mT) - top.maximum(top.mT)).relu()
    area = (right - left) * (bottom - top)
    rank = torch.arange(boxes.shape[1], device=boxes.device)
    suppresses = ((width * height * (1 + 1 / iou_threshold) > area + area.mT) & (rank[:, None] < rank)).to(boxes.dtype)
    keep_mask = 1 - suppresses.amax(1, keepdim=True)
    for _ in range(_NMS_ITERATIONS - 1):
        keep_mask = 1 - (keep_mask @ suppresses).clamp(max=1)
    return keep_mask[:, 0]


def apply_roi_align(levels: Sequence[torch.Tensor], strides: Sequence[int], boxes: torch.Tensor) -> torch.Tensor:
    """Apply aligned RoIAlign to `boxes` (B, P, 4) on the pyramid `levels`, which have `strides`.

    Return (B, channels, 7, 7P), with the regions side by side. The levels are stacked into one feature map, so that a
    single `grid_sample` reads each region from its level.
    """
    atlas = torch.cat([functional.pad(x, (0, levels[0].shape[3] - x.shape[3])) for x in levels], 2)
    row_offsets = [sum(x.shape[2] for x in levels[:index]) for index in range(len(levels))]
    level_geometry = boxes.new_tensor(
        [[stride, x.shape[3], x.shape[2], top] for stride, x, top in zip(strides, levels, row_offsets, strict=True)]
    )
    left, top, right, bottom = boxes.split(1, -1)
    min_areas = boxes.new_tensor([0, *((_MIN_REGION_CELLS * stride) ** 2 for stride in strides[1:])])
    level_indices = ((right - left) * (bottom - top) >= min_areas).to(boxes.dtype).sum(-1).long() - 1
    stride, columns, rows, row_offset = level_geometry[level_indices].split(1, -1)

    sample_count = ROI_OUTPUT_SIZE * _SAMPLING_RATIO
    steps = (torch.arange(sample_count, device=boxes.device) + 0.5) / sample_count
    x = ((left + steps * (right - left)) / stride).clamp(min=0.5).minimum(columns - 0.5)
    y = ((top + steps * (bottom - top)) / stride).clamp(min=0.5).minimum(rows - 0.5) + row_offset
    x, y = torch.broadcast_tensors(x[:, None] * (2 / atlas.shape[3]), y.mT[..., None] * (2 / atlas.shape[2]))
    grid = torch.stack([x.flatten(2), y.flatten(2)], -1) - 1
    return functional.avg_pool2d(functional.grid_sample(atlas, grid, align_corners=False), _SAMPLING_RATIO)
