"""The optimisers that a recipe can name, and their stored state."""

from collections import defaultdict

import torch

from flawline.models.detection_model import DetectionModel
from flawline.train.muon import Muon
from flawline.train.settings import TrainSettings

_MUON_RATE_MULTIPLIER = 2.0  # relative to AdamW's learning rate
_SGD_MOMENTUM = 0.937


def build_optimizers(
    network: DetectionModel, settings: TrainSettings, precision: torch.dtype
) -> dict[str, torch.optim.Optimizer]:
    """Return the optimisers that `settings` select for `network`, by name, for training in `precision`.

    Each parameter group's "rate" multiplies the learning rate. Muon takes the kernels that mix channels, and leaves the
    stem, depthwise kernels and prediction layers to AdamW.
    """
    optimizers: dict[str, torch.optim.Optimizer] = {}
    parameters = list(network.parameters())
    on_gpu = network.device.type == "cuda"
    rate_multipliers = {
        parameter: layer.learning_rate_multiplier
        for layer in network.get_prediction_layers()
        for parameter in layer.parameters()
    }
    if settings.optimizer == "muon":
        muon_kernels = dict.fromkeys(
            parameter
            for parameter in parameters
            if parameter.ndim == 4 and parameter.shape[1] > 3 and parameter not in rate_multipliers
        )
        parameters = [parameter for parameter in parameters if parameter not in muon_kernels]
        optimizers["muon"] = Muon(
            muon_kernels, settings.weight_decay, precision if precision == torch.bfloat16 else torch.float32
        )
        optimizers["muon"].param_groups[0]["rate"] = _MUON_RATE_MULTIPLIER
    parameters_by_options = defaultdict(list)
    for parameter in parameters:
        weight_decay = settings.weight_decay if parameter.ndim == 4 else 0.0
        parameters_by_options[rate_multipliers.get(parameter, 1.0), weight_decay].append(parameter)
    groups = [
        {"params": members, "rate": rate, "weight_decay": weight_decay}
        for (rate, weight_decay), members in parameters_by_options.items()
    ]
    if settings.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, nesterov=True, fused=True)
        # The fused step cannot initialise an unfrozen stage's momentum later than the others'.
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return {"sgd": sgd}
    return optimizers | {"adamw": torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True, capturable=on_gpu)}


def restore_optimizer(optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor]) -> None:
    """Load the state of `optimizer` from `tensors`, whose keys are "<parameter index>.<state name>"."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        index, key = name.split(".")
        # The fused optimiser iterates over raw memory, so its state must have each parameter's layout.
        if tensor.ndim:
            tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
        states[int(index)][key] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
