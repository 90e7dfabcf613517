"""A model and its head's loss as one module."""

import torch
from torch import nn

from flawline.models.detection_model import DetectionModel


class ModelWithLoss(nn.Module):
    """Maps a batch to its loss. One module, because a two-stage head's forward pass depends on the targets."""

    def __init__(self, network: DetectionModel, teacher_weight: float = 0.0) -> None:
        """Wrap `network`. `teacher_weight` is the fraction of the loss that soft targets contribute."""
        super().__init__()
        self.network = network
        self._teacher_weight = teacher_weight

    def forward(
        self, pixels: torch.Tensor, targets: torch.Tensor, soft_targets: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the loss on `pixels` (B, H, W, channels), for `targets` (B, M, 5) and `soft_targets` (B, M, 6)."""
        features = self.network.extract_features(pixels)
        if soft_targets is None:
            return self.network.head.compute_loss(features, targets)
        return self.network.head.compute_distillation_loss(features, targets, soft_targets, self._teacher_weight)
