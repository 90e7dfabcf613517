"""DyHead (Dai et al. 2021): spatial, scale and task attention, with weights shared among the levels.

Shapes:
    B: images in a batch
    H, W: height and width of a feature map
"""

import torch
from torch import nn
from torch.nn import functional

from flawline.models.layers import PredictionConv


class DeformableConv(nn.Module):
    """A modulated deformable 3×3 convolution, in operators that every back end has.

    Each output's nine samples are arranged as a 3×3 tile, to which a plain convolution of stride 3 is applied. The
    kernel is therefore counted, pruned and quantised like any other.
    """

    def __init__(self, width: int, stride: int = 1) -> None:
        """Build a convolution with `width` input and output channels, and `stride`."""
        super().__init__()
        self._stride = stride
        self.kernel = nn.Conv2d(width, width, 3, stride=3, bias=False)
        nn.init.normal_(self.kernel.weight, std=0.01)

    def forward(self, x: torch.Tensor, offsets: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """Convolve `x` at `offsets` (B, 18, H, W), nine in x and then nine in y, weighted by `masks` (B, 9, H, W)."""
        if self.training and x.device.type == "cpu":
            return self._convolve_gathered_samples(x, offsets.float(), masks.float())
        shifts = functional.pixel_shuffle(offsets.float(), 3).permute(0, 2, 3, 1)
        rows, columns = (torch.arange(side, device=x.device) for side in shifts.shape[1:3])
        taps = (index // 3 * self._stride + index % 3 - 1 for index in (columns, rows))
        tap_positions = torch.stack(torch.meshgrid(*taps, indexing="xy"), -1)
        pixel_size = torch.tensor([2 / x.shape[3], 2 / x.shape[2]], device=x.device)
        samples = functional.grid_sample(
            x, shifts * pixel_size + ((tap_positions + 0.5) * pixel_size - 1), align_corners=False
        )
        return self.kernel(samples * functional.pixel_shuffle(masks, 3))

    def _convolve_gathered_samples(self, x: torch.Tensor, offsets: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """Convolve `x` at `offsets` with `masks` as `forward` does, by bilinear im2col and one matrix product.

        On a CPU, this halves the time of a training step against `grid_sample` and a strided convolution.
        """
        batch_size, channel_count, height, width = x.shape
        x_offsets, y_offsets = offsets.permute(0, 2, 3, 1).chunk(2, -1)
        output_rows, output_columns = (self._stride * torch.arange(side) for side in offsets.shape[2:])
        taps = torch.arange(9)
        y_positions = y_offsets + output_rows[:, None, None] + taps // 3 - 1
        x_positions = x_offsets + output_columns[:, None] + taps % 3 - 1
        rows, row_weights = _compute_interpolation_weights(y_positions, height)
        columns, column_weights = _compute_interpolation_weights(x_positions, width)
        rows = rows + height * torch.arange(batch_size).view(-1, 1, 1, 1, 1)
        row_weights = row_weights * masks.permute(0, 2, 3, 1)[..., None]
        samples = functional.embedding_bag(
            (width * rows[..., None] + columns[..., None, :]).reshape(-1, 4),
            x.float().permute(0, 2, 3, 1).reshape(-1, channel_count),
            mode="sum",
            per_sample_weights=(row_weights[..., None] * column_weights[..., None, :]).reshape(-1, 4),
        )
        kernel = self.kernel.weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(samples.view(*x_offsets.shape[:3], -1), kernel).permute(0, 3, 1, 2)


class DyHeadBlock(nn.Module):
    """Fuses each level with its neighbours by deformable convolution, then applies DyReLU."""

    NORM_GROUP_COUNT = 16

    def __init__(self, width: int) -> None:
        """Build a block for levels with `width` channels."""
        super().__init__()
        self.offsets = PredictionConv(width, 27, 3, padding=1).init_weights(0, std=0)
        # At the full rate the sampling points soon leave the feature map, where they get no gradient.
        self.offsets.learning_rate_multiplier = 0.1
        strides = {"finer": 2, "own": 1, "coarser": 1}
        self.spatial = nn.ModuleDict({name: DeformableConv(width, stride) for name, stride in strides.items()})
        self.norms = nn.ModuleDict({name: nn.GroupNorm(self.NORM_GROUP_COUNT, width) for name in strides})
        self.scale = PredictionConv(width, 1, 1).init_weights(0)
        self.task = nn.Sequential(nn.Conv2d(width, width // 4, 1), nn.ReLU(), PredictionConv(width // 4, 4 * width, 1))

    def forward(self, levels: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the attended `levels`, in the same shapes."""
        return [self._apply_task_attention(self._fuse_neighbours(levels, index)) for index in range(len(levels))]

    def _fuse_neighbours(self, levels: list[torch.Tensor], index: int) -> torch.Tensor:
        """Return the mean of `levels[index]` and its neighbours, after spatial and scale attention."""
        feature = levels[index]
        offset_outputs = self.offsets(feature)
        offsets, masks = _split_offsets_and_masks(offset_outputs)
        branches = [self._apply_spatial_attention("own", feature, offsets, masks)]
        if index > 0:
            branches.append(self._apply_spatial_attention("finer", levels[index - 1], offsets, masks))
        if index + 1 < len(levels):
            offsets, masks = _split_offsets_and_masks(functional.avg_pool2d(offset_outputs, 2))
            coarse = self._apply_spatial_attention("coarser", levels[index + 1], offsets / 2, masks)
            branches.append(functional.interpolate(coarse, feature.shape[2:], mode="bilinear", align_corners=True))
        scaled = (x * (functional.hardsigmoid(self.scale(_pool_globally(x)).relu()) / len(branches)) for x in branches)
        return sum(scaled, next(scaled))

    def _apply_spatial_attention(
        self, name: str, x: torch.Tensor, offsets: torch.Tensor, masks: torch.Tensor
    ) -> torch.Tensor:
        """Apply the deformable convolution of the branch `name` to `x`, with `offsets` and `masks`."""
        return self.norms[name](self.spatial[name](x, offsets, masks))

    def _apply_task_attention(self, x: torch.Tensor) -> torch.Tensor:
        """Apply DyReLU to `x`: the maximum of two linear functions whose coefficients depend on the image."""
        slope, intercept, other_slope, other_intercept = functional.hardsigmoid(self.task(_pool_globally(x))).chunk(
            4, 1
        )
        return torch.maximum(x * (2 * slope) + (intercept - 0.5), x * (2 * other_slope - 1) + (other_intercept - 0.5))


def _compute_interpolation_weights(positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices (..., 2) on either side of `positions` on an axis of `length`, and their lerp weights.

    An index outside the axis is clamped, and has weight 0.
    """
    lower_indices = positions.detach().floor().long()
    fractions = positions - lower_indices
    indices = torch.stack([lower_indices, lower_indices + 1], -1)
    clamped_indices = indices.clamp(0, length - 1)
    return clamped_indices, torch.stack([1 - fractions, fractions], -1) * (indices == clamped_indices)


def _split_offsets_and_masks(offset_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Split `offset_outputs` (B, 27, H, W) into offsets (B, 18, H, W) and masks (B, 9, H, W)."""
    offsets, logits = offset_outputs.split(18, 1)
    return offsets, logits.sigmoid()


def _pool_globally(x: torch.Tensor) -> torch.Tensor:
    """Return the spatial mean (B, channels, 1, 1) of `x`."""
    return x.mean((2, 3), keepdim=True)
