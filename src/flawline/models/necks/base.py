"""The interface of a neck."""

from typing import ClassVar

from torch import nn


class Neck(nn.Module):
    """Maps the backbone's feature maps to the head's, both as lists of (B, channels, H, W), finest first.

    A subclass's constructor takes `in_channels` (the backbone's channel counts, keyed by stride), `width` (its own
    channel count) and `strides` (the levels to output, if it `SUPPORTS_ANY_STRIDES`).
    """

    # The backbone levels that it reads. None means all four stages, whatever their strides.
    INPUT_STRIDES: ClassVar[tuple[int, ...] | None] = (8, 16, 32)
    # True if it outputs the levels in `strides`; False if its levels are fixed.
    SUPPORTS_ANY_STRIDES: ClassVar[bool] = False

    channels: dict[int, int]  # each output's channel count, keyed by stride, finest first
