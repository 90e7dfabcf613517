"""Reads and writes checkpoints: safetensors files with a JSON header. No pickle is ever loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from flawline.models.config import ModelConfig
from flawline.models.detection_model import DetectionModel
from flawline.models.layers import Convolution
from flawline.utils.errors import FlawlineError, summarize_exception
from flawline.utils.files import write_atomically
from flawline.utils.schema import VersionedModel

_NETWORK_PREFIX = "network."
Tensors = Mapping[str, torch.Tensor]


class CheckpointHeader(VersionedModel):
    """The JSON entry `flawline` of a checkpoint's header. Field names are stored keys."""

    LATEST_VERSION: ClassVar[int] = 2  # adds the frame range
    format_version: int = 2
    blueprint: ModelConfig
    # Each convolution's input channels, output channels and groups, after any pruning. Loading takes them from the
    # tensors' shapes; the field is part of the documented format, for tools that read only the header.
    widths: dict[str, tuple[int, int, int]]
    notes: dict[str, Any]


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file."""

    network: DetectionModel
    metadata: dict[str, Any]
    extra_tensors: Tensors  # what a resumed training needs besides the network


def save_checkpoint(
    path: Path, network: DetectionModel, metadata: dict[str, Any], extra_tensors: Tensors | None = None
) -> None:
    """Atomically write `network` to `path`, with the JSON values `metadata` and any `extra_tensors`."""
    widths = {
        name: (layer.in_channels, layer.out_channels, layer.groups)
        for name, layer in network.named_modules()
        if isinstance(layer, Convolution)
    }
    header = CheckpointHeader(blueprint=network.config, widths=widths, notes=metadata)
    tensors = {**add_key_prefix(_NETWORK_PREFIX, network.state_dict()), **(extra_tensors or {})}
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(cpu_tensors, {"flawline": header.model_dump_json()}))


def load_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint at `path`, with its model on the CPU in evaluation mode."""
    try:
        with safe_open(path, "pt") as file:
            header_json = (file.metadata() or {}).get("flawline")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, SafetensorError) as error:
        raise FlawlineError(
            f"{path} is missing, truncated or not a checkpoint ({summarize_exception(error)}). "
            "Give a run's best.safetensors."
        ) from error
    if header_json is None:
        raise FlawlineError(f"{path} is not a Flawline checkpoint. Give a run's best.safetensors.")
    header = CheckpointHeader.parse(header_json, path)
    network = DetectionModel(header.blueprint)
    try:
        load_weights(network, strip_key_prefix(_NETWORK_PREFIX, tensors))
    except (RuntimeError, KeyError) as error:
        raise FlawlineError(
            f"{path} does not match its own description: {summarize_exception(error)}. "
            "Restore it from a backup, or train again."
        ) from error
    extra_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_NETWORK_PREFIX)}
    return Checkpoint(network.eval(), header.notes, extra_tensors)


def load_weights(network: nn.Module, state: Tensors) -> None:
    """Resize every layer of `network` to its possibly pruned shape in `state`, then load `state` strictly."""
    for name, layer in network.named_modules():
        if not isinstance(layer, Convolution | nn.BatchNorm2d):
            continue
        for key, tensor in layer.state_dict(keep_vars=True).items():
            tensor.data = torch.empty_like(state[f"{name}.{key}"], dtype=tensor.dtype)
        if isinstance(layer, nn.BatchNorm2d):
            layer.num_features = len(layer.weight)
        elif layer.transposed:
            layer.in_channels, layer.out_channels = layer.weight.shape[:2]
        else:
            if 1 < layer.groups == layer.in_channels:
                layer.groups = len(layer.weight)
            layer.out_channels = len(layer.weight)
            layer.in_channels = layer.weight.shape[1] * layer.groups
    network.load_state_dict(state)


def add_key_prefix(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Return `tensors` with `prefix` prepended to every key."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def strip_key_prefix(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Return the entries of `tensors` whose key starts with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
