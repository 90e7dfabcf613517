"""Knowledge distillation: the fused detections of teacher models, as soft targets for a student.

The teachers' boxes and scores are assigned to the student's own cells by the loss, so a teacher can have any family,
input size and strides. A soft target is a row of x1, y1, x2, y2 in the student's input pixels, class index and score;
a padding row has score 0.

Shapes:
    B: images in a batch
    H, W: height and width of the student's batch, in pixels
    K: candidates per teacher and image
    M: soft targets per image
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch.nn import functional

from flawline.data.dataset import Sample
from flawline.imaging.postprocess import MAX_DETECTIONS, NMS_IOU_THRESHOLD, VOTING_IOU_THRESHOLD, VOTING_SCORE_RATIO
from flawline.imaging.preprocess import PAD_VALUE, compute_scaled_size, round_up_to_stride
from flawline.models.checkpoint import load_weights
from flawline.models.config import ModelConfig
from flawline.models.detection_model import DetectionModel
from flawline.models.losses.iou import compute_iou
from flawline.train.device import DeviceContext
from flawline.utils.files import write_atomically

_MIN_SOFT_TARGETS = 32
_SOFT_TARGETS_PER_LABEL = 3  # zooming out adds defects to an image, and teachers also predict unlabelled ones
_CANDIDATES_PER_SOFT_TARGET = 5
_MIN_CACHED_EPOCHS = 8
_MIN_CACHED_IMAGES = 10_000  # so that a small data set is not limited to 8 augmentations or crops of each image
_MIN_SCORE = 0.01
_BGR_TO_GREY = (0.114, 0.587, 0.299)


def choose_soft_target_count(samples: Sequence[Sample]) -> int:
    """Return the number of soft targets per image, from the largest box count among the training `samples`.

    A defect beyond that number would be taught as background.
    """
    max_label_count = max(len(sample.labels) for sample in samples)
    return min(max(_SOFT_TARGETS_PER_LABEL * max_label_count, _MIN_SOFT_TARGETS), MAX_DETECTIONS)


def choose_cached_epoch_count(image_count: int) -> int:
    """Return the default of `distillation.cached_epochs` for `image_count` training images."""
    return max(math.ceil(_MIN_CACHED_IMAGES / image_count), _MIN_CACHED_EPOCHS)


class Teacher:
    """A trained model that predicts on a student's training batches, at the teacher's own image scale."""

    def __init__(
        self, model: DetectionModel, student: ModelConfig, frame_size: tuple[int, int], device_context: DeviceContext
    ) -> None:
        """Adapt `model` to the batches of `student`. `frame_size` is a typical source image's height and width."""
        spec = model.config.input
        self._scale = max(compute_scaled_size(spec, *frame_size)) / max(compute_scaled_size(student.input, *frame_size))
        self._scaled_size = [round(side * self._scale) for side in student.training_size]
        height, width = map(round_up_to_stride, self._scaled_size)
        spec = spec.model_copy(update={"height": height, "width": width})
        if model.head.SUPPORTS_ANY_SIZE:
            self._model = model.copy_for_input(spec)
        else:
            self._model = DetectionModel(model.config.model_copy(update={"input": spec}))
            load_weights(self._model, model.state_dict())
        self._model.eval().requires_grad_(False)
        self._model.to(device_context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._class_columns = [4 + model.config.classes.index(name) for name in student.classes]
        self._device_context = device_context

    @torch.no_grad()
    def predict_candidates(self, pixels: torch.Tensor, max_count: int) -> torch.Tensor:
        """Return the `max_count` best box and class pairs, (B, K, 6), for uint8 `pixels` (B, H, W, channels)."""
        with torch.autocast("cuda", self._device_context.precision, enabled=pixels.is_cuda):
            candidates = self._model.predict_candidates(self._convert_pixels(pixels)).float()
        class_count = len(self._class_columns)
        all_scores = candidates[..., self._class_columns].flatten(1)
        scores, indices = all_scores.topk(min(max_count, all_scores.shape[1]))
        rows = (indices // class_count)[..., None].expand(-1, -1, 4)
        boxes = candidates[..., :4].gather(1, rows) / self._scale
        return torch.cat([boxes, (indices % class_count)[..., None], scores[..., None]], -1)

    def _convert_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return `pixels` with the teacher's channels and scale, padded at the right and bottom to its input size."""
        height, width, channel_count = self._model.config.input.shape
        images = pixels.float()
        if images.shape[-1] > channel_count:
            images = images @ images.new_tensor(_BGR_TO_GREY)[:, None]
        images = images.expand(-1, -1, -1, channel_count).permute(0, 3, 1, 2)
        images = functional.interpolate(images, self._scaled_size, mode="bilinear", antialias=self._scale < 1)
        padding = (0, width - images.shape[3], 0, height - images.shape[2])
        return functional.pad(images, padding, value=PAD_VALUE).permute(0, 2, 3, 1)


def fuse_candidates(candidates: Sequence[torch.Tensor], target_count: int) -> torch.Tensor:
    """Merge several (B, K, 6) `candidates` into (B, `target_count`, 6) soft targets, by the deployed NMS and voting.

    A target's score is the mean, over `candidates`, of the best score that the target suppresses in each. A score thus
    counts once: a second target that shared it would teach a confident duplicate.
    """
    rows = torch.cat(list(candidates), 1)
    row_counts = [source_rows.shape[1] for source_rows in candidates]
    boxes = rows[..., :4]
    scores = rows[..., 5]
    remaining_scores = scores
    targets = []
    for _ in range(target_count):
        best_scores, best_indices = remaining_scores.max(1, keepdim=True)
        best_rows = rows.take_along_dim(best_indices[..., None], 1)
        iou = compute_iou(best_rows[..., :4], boxes) * (best_rows[..., 4] == rows[..., 4])
        is_suppressed = (iou > NMS_IOU_THRESHOLD).scatter(1, best_indices, True)  # an empty box has an IoU of 0
        suppressed_scores = remaining_scores * is_suppressed
        remaining_scores = remaining_scores - suppressed_scores
        score = torch.stack([part.amax(1) for part in suppressed_scores.split(row_counts, 1)]).mean(0)[:, None]
        weights = scores * ((iou > VOTING_IOU_THRESHOLD) & (scores >= VOTING_SCORE_RATIO * best_scores))
        box = (weights[..., None] * boxes).sum(1) / weights.sum(1, keepdim=True).clamp(min=1e-12)
        targets.append(torch.cat([box, best_rows[..., 4], score * (score >= _MIN_SCORE)], 1))
    return torch.stack(targets, 1)


def flip_boxes(rows: torch.Tensor, axes: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    """Mirror the boxes in `rows` as `flip(axes)` mirrors a (B, H, W, channels) batch of `size` (height, width)."""
    columns = list(rows.unbind(-1))
    for axis in axes:
        low, high = (1, 3) if axis == 1 else (0, 2)
        length = size[axis - 1]
        mirrored_low = length - columns[high]
        columns[high] = length - columns[low]
        columns[low] = mirrored_low
    return torch.stack(columns, -1)


class SoftTargetCache:
    """The teachers' soft targets for a fixed set of augmented batches, each computed once and stored on disk."""

    def __init__(
        self,
        teachers: Sequence[Teacher],
        device_context: DeviceContext,
        directory: Path,
        flip_axes: Sequence[int],
        target_count: int,
    ) -> None:
        """Store the outputs of `teachers` in `directory`, fused to `target_count` soft targets per image.

        As test-time augmentation, each teacher also predicts on the batch flipped along `flip_axes`.
        """
        self._teachers = teachers
        self._flip_axes = flip_axes
        self._target_count = target_count
        self._device_context = device_context
        self._directory = directory
        self._targets: list[torch.Tensor] = []

    def open_epoch(self, name: str) -> None:
        """Select the set of batches called `name`. The same name must always mean the same batches."""
        context = self._device_context  # a resumed run can have another process count, and so other batches
        self._path = self._directory / f"{name}-rank-{context.rank}-of-{context.world_size}.safetensors"
        self._targets = []
        if self._path.exists():
            self._targets = list(load_file(self._path)["soft_targets"].to(context.device))

    def get_targets(self, batch_index: int, pixels: torch.Tensor) -> torch.Tensor:
        """Return the (B, M, 6) soft targets of the batch `pixels`, running the teachers unless they are stored.

        `batch_index` is the key under which they are stored.
        """
        if batch_index == len(self._targets):
            candidate_count = _CANDIDATES_PER_SOFT_TARGET * self._target_count
            candidates = [
                flip_boxes(teacher.predict_candidates(pixels.flip(axes), candidate_count), axes, pixels.shape[1:3])
                for teacher in self._teachers
                for axes in dict.fromkeys([(), tuple(self._flip_axes)])
            ]
            self._targets.append(fuse_candidates(candidates, self._target_count))
        return self._targets[batch_index]

    def save_epoch(self) -> None:
        """Store the soft targets of a set whose batches have all been read."""
        if not self._path.exists():
            write_atomically(self._path, save({"soft_targets": torch.stack(self._targets).cpu()}))
