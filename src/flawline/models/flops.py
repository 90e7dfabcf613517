"""Counts a model's parameters and operations, and summarises its BatchNorm gammas."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flawline.models.detection_model import DetectionModel
from flawline.models.layers import Convolution


def make_dummy_input(network: DetectionModel) -> torch.Tensor:
    """Return a batch of one black uint8 image, in the input shape and on the device of `network`."""
    return torch.zeros(1, *network.config.input.shape, dtype=torch.uint8, device=network.device)


@torch.no_grad()
def count_macs(network: DetectionModel) -> dict[nn.Module, int]:
    """Return the multiply-accumulate operations (MACs) of each convolution of `network`, for one input.

    Matrix products have no layer, and are listed under `network` itself.
    """
    counts: dict[nn.Module, int] = {layer: 0 for layer in network.modules() if isinstance(layer, Convolution)}

    def add_macs(layer: Convolution, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        """Add the MACs of one call of `layer`, which mapped `inputs` to `output`."""
        counts[layer] += layer.weight.numel() * (inputs[0] if layer.transposed else output).shape[2:].numel()

    hooks = [layer.register_forward_hook(add_macs) for layer in counts]
    was_training = network.training
    with FlopCounterMode(display=False) as counter:
        network.eval()(make_dummy_input(network))
    network.train(was_training)
    for hook in hooks:
        hook.remove()
    return counts | {network: counter.get_total_flops() // 2 - sum(counts.values())}


def count_parameters(network: DetectionModel) -> int:
    """Return the number of parameter values in `network`."""
    return sum(parameter.numel() for parameter in network.parameters())


def count_gflops(network: DetectionModel) -> float:
    """Return the GFLOPs of `network` for one input, at two FLOPs per multiply-accumulate."""
    return round(2 * sum(count_macs(network).values()) / 1e9, 4)


def compute_gamma_histogram(network: DetectionModel) -> list[int]:
    """Count the absolute BatchNorm gammas of `network` in 60 bins, from 0 to 3 times their layer's mean.

    Channels near 0 can be pruned with little loss.
    """
    gammas_by_layer = [
        layer.weight.detach().abs().float().cpu() for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)
    ]
    relative_gammas = torch.cat(
        [torch.zeros(0), *(gammas / gammas.mean().clamp(min=1e-12) for gammas in gammas_by_layer)]
    )
    return relative_gammas.clamp(max=3).histc(60, 0, 3).int().tolist()
