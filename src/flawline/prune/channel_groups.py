"""Groups of channels that must be pruned together, from torch-pruning's dependency graph."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch_pruning
from torch import nn

from flawline.models.detection_model import DetectionModel
from flawline.models.flops import make_dummy_input
from flawline.models.layers import Convolution, UnprunableBatchNorm

# For each layer, its indices of a group's channels, of shape (copies, width): a concatenation can repeat a channel.
Members = dict[nn.Module, torch.Tensor]


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """The `width` output channels of the convolution `root`, with every layer that depends on them."""

    name: str
    root: Convolution
    width: int
    norms: Members
    producers: Members  # lose outputs
    consumers: Members  # lose inputs
    dependency_group: torch_pruning.Group

    def get_gammas(self) -> torch.Tensor:
        """Return the absolute BatchNorm gammas, of shape (layers, width)."""
        return torch.cat(
            [layer.get_parameter("weight").detach()[indices].abs() for layer, indices in self.norms.items()]
        ).cpu()

    def iterate_gate_tensors(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each tensor whose zeroed rows make a channel's output zero, with the indices of the group's rows."""
        for layer, indices in (self.norms or self.producers).items():
            for parameter in layer.parameters(recurse=False):
                yield get_output_major_view(layer, parameter), indices

    def get_channel_magnitudes(self) -> torch.Tensor:
        """Return each channel's largest absolute value in the gate tensors, of shape (width,)."""
        peaks = [rows.abs().reshape(len(rows), -1).amax(1)[indices] for rows, indices in self.iterate_gate_tensors()]
        return torch.cat(peaks).amax(0).cpu()

    def decay_channels(self, fractions: torch.Tensor) -> None:
        """Multiply each channel's gate tensors by 1 minus its entry in `fractions`, of shape (width,)."""
        remaining_fractions = (1 - fractions).to(self.root.weight.device, non_blocking=True)
        for rows, indices in self.iterate_gate_tensors():
            factors = rows.new_ones(len(rows)).index_put((indices,), remaining_fractions)
            rows.mul_(factors.view(-1, *[1] * (rows.ndim - 1)))


def get_output_major_view(layer: nn.Module, parameter: torch.Tensor) -> torch.Tensor:
    """Return a view of `parameter` with the output channels first, even if `layer` is a transposed convolution."""
    if isinstance(layer, nn.ConvTranspose2d) and parameter.ndim == 4:
        return parameter.data.transpose(0, 1)
    return parameter.data


class ChannelGraph:
    """The prunable channel `groups` of `network`, and the names of its `unprunable_layers`."""

    def __init__(self, network: DetectionModel) -> None:
        was_training = network.training
        with torch.enable_grad():
            self._graph = torch_pruning.DependencyGraph().build_dependency(
                network.eval(), make_dummy_input(network).float(), _run_to_predictors, verbose=False
            )
        network.train(was_training)
        self.groups: list[ChannelGroup] = []
        self.unprunable_layers: list[str] = []
        visited_layers: set[nn.Module] = set(network.get_prediction_layers())
        # In execution order, so that a stream which widens starts a group at the layer that adds each new slice.
        for name, layer in network.named_modules():
            if isinstance(layer, Convolution) and layer.groups == 1 and layer not in visited_layers:
                group = self._trace_group(name, layer)
                visited_layers.update(group.producers)
                if _is_prunable(group):
                    self.groups.append(group)
                else:
                    self.unprunable_layers.append(name)

    def _get_dependency_group(self, root: Convolution, channels: list[int]) -> torch_pruning.Group:
        """Return the operations that removing the output `channels` of `root` entails."""
        return self._graph.get_pruning_group(root, self._graph.get_pruner_of_module(root).prune_out_channels, channels)

    def _trace_group(self, name: str, root: Convolution) -> ChannelGroup:
        """Collect the layers that depend on the outputs of `root` as a group called `name`."""
        width = root.out_channels
        dependency_group = self._get_dependency_group(root, list(range(width)))
        group = ChannelGroup(name, root, width, {}, {}, {}, dependency_group)
        for item in dependency_group:
            layer = item.dep.target.module
            order = torch.tensor(item.root_idxs).argsort(stable=True)
            if not isinstance(layer, Convolution | nn.BatchNorm2d | nn.GroupNorm):
                continue
            loses_outputs = self._graph.is_out_channel_pruning_fn(item.dep.handler)
            if not isinstance(layer, Convolution):
                members = group.norms
            elif loses_outputs:
                members = group.producers
            else:
                members = group.consumers
            is_complete = len(order) % width == 0
            indices = torch.tensor(item.idxs)[order].view(width, -1).T if is_complete else torch.empty(0)
            members[layer] = indices.to(root.weight.device)
        return group

    def count_kept_channels(self, prune_masks: Sequence[torch.Tensor]) -> dict[str, int]:
        """Return each group's width after `remove_channels(prune_masks)`, by name."""
        return {group.name: int((~mask).sum()) for group, mask in zip(self.groups, prune_masks, strict=True)}

    def remove_channels(self, prune_masks: Sequence[torch.Tensor]) -> None:
        """Remove the channels that `prune_masks` marks, with one mask for each group. This invalidates the graph."""
        for group, mask in zip(self.groups, prune_masks, strict=True):
            if channels := mask.nonzero()[:, 0].tolist():
                self._get_dependency_group(group.root, channels).prune()


def _run_to_predictors(network: DetectionModel, pixels: torch.Tensor) -> list[torch.Tensor]:
    """Run `network` on `pixels`, and return the outputs of its prediction layers.

    Autograd is cut after a prediction layer and before an `UnprunableBatchNorm`, since the tracer cannot follow the box
    geometry and the attention there.
    """
    outputs: list[torch.Tensor] = []

    def record_and_detach(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        """Record a prediction layer's `output`, and hide what follows it from autograd."""
        outputs.append(output)
        return output.detach()

    with ExitStack() as hooks:
        for layer in network.get_prediction_layers():
            hooks.enter_context(layer.register_forward_hook(record_and_detach))
        for norm in (layer for layer in network.modules() if isinstance(layer, UnprunableBatchNorm)):
            hooks.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0].detach()))
        network(pixels)
    return outputs


def _is_prunable(group: ChannelGroup) -> bool:
    """Return False if the channels of `group` are normalized together, are positional, or must form equal groups."""
    members = group.norms | group.producers | group.consumers
    if any(
        isinstance(layer, nn.GroupNorm | UnprunableBatchNorm) or not len(indices) for layer, indices in members.items()
    ):
        return False
    grouped_convolutions = (layer for layer in members if isinstance(layer, Convolution) and layer.groups > 1)
    return all(layer.groups == layer.in_channels == layer.out_channels for layer in grouped_convolutions)
