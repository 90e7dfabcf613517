"""Taylor importance (Molchanov et al. 2019): the loss that a channel's removal adds, estimated from gradients.

Unlike a weight's magnitude, it has the same unit in every layer, so it can be weighed against a layer's latency.
"""

from collections.abc import Iterable

import torch

from flawline.models.detection_model import DetectionModel
from flawline.prune.channel_groups import ChannelGraph, ChannelGroup, get_output_major_view
from flawline.train.dataloader import Batch
from flawline.train.losses import ModelWithLoss


def measure_taylor_importance(network: DetectionModel, batches: Iterable[Batch]) -> dict[str, list[float]]:
    """Return each channel's importance on `batches`, by group name. This updates the statistics of `network`.

    BatchNorm runs in training mode, where it absorbs the shifts of mean and scale that fine-tuning corrects at once.
    """
    groups = ChannelGraph(network).groups
    importance = {group.name: torch.zeros(group.width) for group in groups}
    model_with_loss = ModelWithLoss(network.train())
    torch.manual_seed(0)  # a two-stage loss samples its regions
    for batch in batches:
        network.zero_grad()
        model_with_loss(*batch).backward()
        for group in groups:
            importance[group.name] += _compute_gate_gradients(group).square()
    return {name: scores.tolist() for name, scores in importance.items()}


def _compute_gate_gradients(group: ChannelGroup) -> torch.Tensor:
    """Return the (width,) loss gradients with respect to a multiplicative gate on each channel of `group`."""
    gradients = torch.zeros(group.width)
    for layer, indices in group.consumers.items():
        weight = layer.get_parameter("weight")
        assert weight.grad is not None
        gradients += get_output_major_view(layer, weight * weight.grad).sum((0, 2, 3))[indices].sum(0).cpu()
    return gradients
