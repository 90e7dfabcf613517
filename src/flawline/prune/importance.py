"""The pruning criteria, six of them YOLO-RDP's: each one's channel importance, and its sparsity penalty if any."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch_pruning import importance

from flawline.prune.channel_groups import ChannelGroup, get_output_major_view

# Returns a score for each channel of each group. The scores are comparable between groups.
ImportanceFunction = Callable[[Sequence[ChannelGroup]], list[torch.Tensor]]
# Returns a group's proximal step, whose argument is the fraction of the phase that one optimizer step covers.
SparsityPenalty = Callable[[ChannelGroup], Callable[[float], None]]

# Total shrinkage over the phase of a gamma that the data loss does not restore, as a fraction of its layer's mean.
_L1_SHRINKAGE = 0.3
_MIN_GROUP_DECAY = 0.1  # Group-SL's total weight decay over the phase, for the strongest channel
_GROUP_DECAY_RATIO = 16.0  # ratio of the weakest channel's decay to the strongest's


class Criterion(NamedTuple):
    """A pruning method. Without a `penalty`, it has no sparsity training."""

    compute_importance: ImportanceFunction | None  # from the weights; None if it is measured on training images
    penalty: SparsityPenalty | None = None


def _wrap_importance(criterion: importance.Importance) -> ImportanceFunction:
    """Adapt torch-pruning's `criterion` to a sequence of channel groups."""
    return lambda groups: [criterion(group.dependency_group).cpu() for group in groups]


_compute_l1_importance = _wrap_importance(importance.MagnitudeImportance(p=1))
_compute_relative_l2_importance = _wrap_importance(importance.GroupMagnitudeImportance(p=2, normalizer="max"))


def _compute_gamma_importance(groups: Sequence[ChannelGroup]) -> list[torch.Tensor]:
    """Score the channels of `groups` by BatchNorm gamma over its layer's mean, since pretrained layers differ tenfold.

    A group without BatchNorm is ordered by its weights. Those vary far less than gammas do, and the group would be
    pruned last, so each of its channels takes the gamma score at the same quantile.
    """
    gammas_by_group = {group: group.get_gammas() for group in groups if group.norms}
    scores = {
        group: (gammas / gammas.mean(1, keepdim=True).clamp(min=1e-12)).mean(0)
        for group, gammas in gammas_by_group.items()
    }
    all_scores = torch.cat(list(scores.values()))
    groups_without_norms = [group for group in groups if not group.norms]
    for group, weights in zip(groups_without_norms, _compute_l1_importance(groups_without_norms), strict=True):
        scores[group] = all_scores.quantile((weights.argsort().argsort() + 0.5) / group.width)
    return [scores[group] for group in groups]


def _create_gamma_penalty(is_group_lasso: bool) -> SparsityPenalty:
    """Return the L1 penalty on the gammas or, if `is_group_lasso`, the group lasso over each channel's gammas."""

    def create_step(group: ChannelGroup) -> Callable[[float], None]:
        """Return the proximal step for `group`, scaled by its layers' initial mean gammas."""
        weights = [(layer.get_parameter("weight"), indices) for layer, indices in group.norms.items()]
        means = [weight.detach().abs().mean().clamp(min=1e-12) for weight, _ in weights]

        def apply_step(step_fraction: float) -> None:
            """Shrink the gammas by `step_fraction` of the phase's total."""
            magnitudes = [weight[indices].abs() / mean for (weight, indices), mean in zip(weights, means, strict=True)]
            if is_group_lasso and magnitudes:
                magnitudes = [torch.cat(magnitudes).square().mean(0).sqrt()] * len(magnitudes)
            for (weight, indices), magnitude in zip(weights, magnitudes, strict=True):
                weight[indices] *= (1 - step_fraction * _L1_SHRINKAGE / magnitude.clamp(min=1e-12)).relu()

        return apply_step

    return create_step


class _GroupDecay:
    """Group-SL: weight decay on all the weights of each channel of `group`, which is greater for weaker channels."""

    def __init__(self, group: ChannelGroup) -> None:
        self._group = group

    def __call__(self, step_fraction: float) -> None:
        """Apply `step_fraction` of the phase's total decay."""
        strength = _compute_relative_l2_importance([self._group])[0].sqrt()
        weakness = (strength.max() - strength) / (strength.max() - strength.min()).clamp(min=1e-12)
        factors = (
            (-step_fraction * _MIN_GROUP_DECAY * _GROUP_DECAY_RATIO**weakness).exp().to(self._group.root.weight.device)
        )
        for members, axis in ((self._group.norms | self._group.producers, 0), (self._group.consumers, 1)):
            for layer, indices in members.items():
                get_output_major_view(layer, layer.get_parameter("weight")).movedim(axis, -1)[..., indices] *= factors


CRITERIA = {
    "taylor": Criterion(None),
    "l1": Criterion(_compute_l1_importance),
    "lamp": Criterion(_wrap_importance(importance.LAMPImportance(p=2))),
    "slim": Criterion(_compute_gamma_importance, _create_gamma_penalty(is_group_lasso=False)),
    "group-slim": Criterion(_compute_gamma_importance, _create_gamma_penalty(is_group_lasso=True)),
    "group-norm": Criterion(_wrap_importance(importance.GroupMagnitudeImportance(p=2))),
    "group-sl": Criterion(_compute_relative_l2_importance, _GroupDecay),
}
