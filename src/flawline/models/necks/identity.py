"""A neck without layers, for a head that reads the backbone's features as they are."""

from collections.abc import Sequence

import torch

from flawline.models.necks.base import Neck


class IdentityNeck(Neck):
    """Passes the backbone's stride-16 features through."""

    INPUT_STRIDES = (16,)

    def __init__(self, in_channels: dict[int, int], width: int, strides: Sequence[int]) -> None:
        """Keep `in_channels`. `width` and `strides` do not apply."""
        super().__init__()
        self.channels = in_channels

    def forward(self, features: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return `features`."""
        return features
