"""ReXNet in a form that can be pruned.

Its blocks have more outputs than inputs, and add their input to the leading channels only. No dependency tracer follows
that slice, so each such projection is split into two, with the same result.
"""

from typing import Any

import torch
from torch import nn

from flawline.models.layers import ConvNormAct


class SplitProjectionBlock(nn.Module):
    """A ReXNet block with one projection for the shortcut's channels, and one for the additional channels."""

    def __init__(self, block: Any) -> None:
        """Take the layers and weights of timm's `block`."""
        super().__init__()
        self.inner = nn.Sequential(*filter(None, (block.conv_exp, block.conv_dw, block.se, block.act_dw)))
        self.added = _slice_projection(block.conv_pwl, slice(block.in_channels))
        self.new = _slice_projection(block.conv_pwl, slice(block.in_channels, None))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return what the original block gives for `x`."""
        inner = self.inner(x)
        return torch.cat([self.added(inner) + x, self.new(inner)], 1)


def split_partial_shortcuts(rexnet: Any) -> None:
    """Replace, in place, each block of `rexnet` whose shortcut covers only some of its output channels."""
    for index, block in enumerate(rexnet.features):
        if block.use_shortcut and block.in_channels < block.out_channels:
            rexnet.features[index] = SplitProjectionBlock(block)


def _slice_projection(projection: Any, outputs: slice) -> ConvNormAct:
    """Return a copy of the convolution and BatchNorm `projection` that computes only the channels `outputs`."""
    kernel = projection.conv.weight[outputs]
    sliced = ConvNormAct(kernel.shape[1], len(kernel), 1, act=nn.Identity)
    sliced[0].load_state_dict({"weight": kernel})
    sliced[1].load_state_dict(
        {key: value[outputs] if value.ndim else value for key, value in projection.bn.state_dict().items()}
    )
    return sliced
