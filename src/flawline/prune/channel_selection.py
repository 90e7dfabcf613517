"""Selects the channels to prune: one global ranking, removed in aligned blocks until the MAC target is met."""

import math
from collections.abc import Mapping, Sequence

import torch

from flawline.models.detection_model import DetectionModel
from flawline.prune.channel_groups import ChannelGroup
from flawline.prune.cost_model import CostModel, Widths
from flawline.prune.importance import CRITERIA
from flawline.prune.settings import PruneSettings

# Beyond this speed-up, every layer's width is capped. A head's gammas are nearly uniform, so the ranking alone would
# take too much from the backbone.
_MAX_UNCAPPED_SPEEDUP = 1.5
_WIDTH_CAP_EXPONENT = 0.6
_MIN_RANKED_SPEEDUP = 1.25  # the factor left to the ranking, so that the caps alone never overshoot the target
_PROTECTED_CHANNELS_PER_CLASS = 3


class ChannelSelector:
    """Selects channels from the `groups` of `network` that divide its multiply-adds (MACs) by `speedup`.

    `unpruned_macs` is the count before any residual block was dropped. `widths` fixes each group's width by name, so
    that only the channels remain to be chosen. `measured_importance`, also by name, is for a criterion that needs data.
    """

    def __init__(
        self,
        network: DetectionModel,
        groups: Sequence[ChannelGroup],
        settings: PruneSettings,
        speedup: float,
        unpruned_macs: float | None = None,
        widths: Mapping[str, int] | None = None,
        measured_importance: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        self._groups = groups
        self._settings = settings
        self._fixed_widths = widths
        self._measured_importance = measured_importance
        self._cost_model = CostModel(network)
        self._target_macs = (unpruned_macs or self._cost_model.estimate_macs({})) / speedup
        self._max_width_fraction = max(
            (_MAX_UNCAPPED_SPEEDUP / speedup) ** _WIDTH_CAP_EXPONENT, math.sqrt(_MIN_RANKED_SPEEDUP / speedup)
        )
        if measured_importance:  # needs no width cap, since it is comparable between the head and the backbone
            self._max_width_fraction = 1
        self._class_layers = network.head.get_class_layers() if network.head.PROTECTS_CLASS_CHANNELS else {}

    def compute_min_macs(self) -> float:
        """Return the MACs with every group at its minimum width."""
        return self._cost_model.estimate_macs({group: self._list_allowed_widths(group)[-1] for group in self._groups})

    def select_channels(self) -> list[torch.Tensor]:
        """Return a (width,) mask of the channels to remove for each group, ranked by the criterion."""
        ranked = {
            group: self._protect_class_channels(group, importance).sort()
            for group, importance in zip(self._groups, self._compute_importance(), strict=True)
        }
        widths = {
            group: self._fixed_widths[group.name] if self._fixed_widths else self._get_initial_width(group)
            for group in self._groups
        }
        target_macs = max(self._target_macs, self.compute_min_macs())
        while not self._fixed_widths and self._cost_model.estimate_macs(widths) > target_macs:
            blocks = []
            for group, width in widths.items():
                next_width = next((allowed for allowed in self._list_allowed_widths(group) if allowed < width), None)
                if next_width:
                    importance = ranked[group].values[group.width - width : group.width - next_width]
                    blocks.append((self._compute_removal_cost(importance, widths, group), group, next_width))
            _, group, next_width = min(blocks, key=lambda block: block[0])
            widths[group] = next_width
        return [ranked[group].indices.argsort() < group.width - width for group, width in widths.items()]

    def _compute_importance(self) -> list[torch.Tensor]:
        """Return the (width,) importance of each group's channels."""
        if compute_importance := CRITERIA[self._settings.method].compute_importance:
            return compute_importance(self._groups)
        assert self._measured_importance
        return [torch.tensor(self._measured_importance[group.name]) for group in self._groups]

    def _compute_removal_cost(self, importance: torch.Tensor, widths: Widths, group: ChannelGroup) -> float:
        """Return the cost of removing the channels with `importance` from `group`, at `widths`.

        A measured importance is a loss, and is divided by the latency saved. It was measured with all other channels
        present, so it is scaled up as the group narrows and loses that redundancy.
        """
        if not self._measured_importance:
            return importance.mean().item()
        next_width = widths[group] - len(importance)
        estimate_latency = self._cost_model.estimate_latency
        saved_latency = estimate_latency(widths) - estimate_latency({**widths, group: next_width})
        return importance.sum().item() * group.width / next_width / saved_latency

    def _protect_class_channels(self, group: ChannelGroup, scores: torch.Tensor) -> torch.Tensor:
        """Return the importance `scores` of `group`, with each class's strongest input channels ranked highest.

        A rare class's channels rank low. Without them it has only negative weights, and never scores again.
        """
        scores = scores.clone()
        for layer in self._class_layers.keys() & group.consumers.keys():
            contributions = layer.get_parameter("weight").detach().flatten(1).cpu() * group.get_gammas().mean(0)
            scores[contributions.topk(_PROTECTED_CHANNELS_PER_CLASS).indices.flatten()] += scores.max()
        return scores

    def _get_initial_width(self, group: ChannelGroup) -> int:
        """Return the allowed width of `group` that is nearest to its cap."""
        return min(
            self._list_allowed_widths(group), key=lambda width: abs(width - self._max_width_fraction * group.width)
        )

    def _list_allowed_widths(self, group: ChannelGroup) -> list[int]:
        """List the widths that `group` may have, in descending order."""
        align = self._settings.align
        min_width = math.ceil(self._settings.floor * group.width / align) * align
        return [group.width, *reversed(range(min_width, group.width, align))]
