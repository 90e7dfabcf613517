"""Sparsity training: a criterion's penalty, scheduled to reach the sparsity that the target needs.

The penalty is applied as its proximal step, after the optimiser's. It is therefore independent of the loss scale of
mixed precision and of Adam's normalisation, and it gives exact zeros.
"""

from collections.abc import Sequence

import torch

from flawline.prune.channel_groups import ChannelGroup
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.importance import SparsityPenalty
from flawline.train.trainer import Hook

ZERO_MAGNITUDE_THRESHOLD = 1e-3
# All three are fractions of the phase.
_RESELECT_UNTIL = 0.3
_ZERO_AT = 0.8
_RESELECT_INTERVAL = 0.05


class SparsityHook(Hook):
    """Applies `penalty` to `groups`, and decays to zero the channels that `selector` chooses as `prune_masks`."""

    def __init__(self, groups: Sequence[ChannelGroup], selector: ChannelSelector, penalty: SparsityPenalty) -> None:
        self._groups = groups
        self._selector = selector
        self._penalties = [penalty(group) for group in groups]
        self.prune_masks = selector.select_channels()

    @torch.no_grad()
    def after_step(self, progress: float, step_fraction: float) -> None:
        """Apply one step's penalty. `progress` and `step_fraction` are fractions of the phase."""
        previous_progress = progress - step_fraction
        if (
            previous_progress < _RESELECT_UNTIL
            and progress // _RESELECT_INTERVAL > previous_progress // _RESELECT_INTERVAL
        ):
            self.prune_masks = self._selector.select_channels()
        # A selected channel decays at the rate that brings its gamma to zero at `_ZERO_AT`. Its beta decays too: a
        # channel that kept its beta would still contribute to the next layer when it is removed.
        decay_fraction = min(step_fraction / max(_ZERO_AT - previous_progress, 1e-9), 1.0)
        for group, mask, apply_penalty in zip(self._groups, self.prune_masks, self._penalties, strict=True):
            group.decay_channels(decay_fraction * mask)
            apply_penalty(step_fraction)

    def get_metrics(self) -> dict[str, float]:
        """Return the fraction of channels whose output is zero, for the training log."""
        magnitudes = torch.cat([group.get_channel_magnitudes() for group in self._groups])
        return {"silent_channels": (magnitudes < ZERO_MAGNITUDE_THRESHOLD).float().mean().item()}

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return the prune masks by group name, for the checkpoint."""
        return {group.name: mask for group, mask in zip(self._groups, self.prune_masks, strict=True)}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the prune masks from `state`."""
        self.prune_masks = [state[group.name] for group in self._groups]
