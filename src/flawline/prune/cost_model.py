"""Estimates a network's multiply-adds (MACs) and latency for given channel widths, without pruning it."""

from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from flawline.models.detection_model import DetectionModel
from flawline.models.flops import count_macs
from flawline.prune.channel_groups import ChannelGroup

Widths = Mapping[ChannelGroup, int]

# In MACs of a dense convolution, fitted to the layer times of `nano` in OpenVINO INT8 with AVX2.
_SINGLE_INPUT_MAC_COST = 7  # in a depthwise convolution or a grey stem, neither of which is a matrix product
_OUTPUT_VALUE_COST = 26


class CostModel:
    """The cost of `network`, as a function of the widths of its channel groups."""

    def __init__(self, network: DetectionModel) -> None:
        self._layer_macs = count_macs(network)
        self._product_costs = dict[nn.Module, float](self._layer_macs)
        self._output_costs: dict[nn.Module, float] = defaultdict(float)
        for layer, macs in self._layer_macs.items():
            if isinstance(layer, nn.Conv2d):
                self._product_costs[layer] *= _SINGLE_INPUT_MAC_COST if layer.weight.shape[1] == 1 else 1
                self._output_costs[layer] = _OUTPUT_VALUE_COST * macs / layer.weight[0].numel()

    def estimate_macs(self, widths: Widths) -> float:
        """Return the MACs if the groups had these `widths`."""
        outputs, inputs = _compute_removed_fractions(widths)
        return sum(macs * (1 - outputs[layer]) * (1 - inputs[layer]) for layer, macs in self._layer_macs.items())

    def estimate_latency(self, widths: Widths) -> float:
        """Return the convolutions' latency if the groups had these `widths`, in MACs of a dense convolution."""
        outputs, inputs = _compute_removed_fractions(widths)
        return sum(
            (product_cost * (1 - inputs[layer]) + self._output_costs[layer]) * (1 - outputs[layer])
            for layer, product_cost in self._product_costs.items()
        )


def _compute_removed_fractions(widths: Widths) -> tuple[dict[nn.Module, float], dict[nn.Module, float]]:
    """Return the fractions of each layer's output channels and input channels that `widths` remove."""
    outputs: dict[nn.Module, float] = defaultdict(float)
    inputs: dict[nn.Module, float] = defaultdict(float)
    for group, width in widths.items():
        for fractions, members, attribute in (
            (outputs, group.producers, "out_channels"),
            (inputs, group.consumers, "in_channels"),
        ):
            for layer, indices in members.items():
                fractions[layer] += indices.shape[0] * (group.width - width) / getattr(layer, attribute)
    return outputs, inputs
