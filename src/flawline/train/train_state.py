"""The state that a training step changes: the model, its optimisers and its exponential moving average (EMA)."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flawline.models.checkpoint import add_key_prefix, load_checkpoint, save_checkpoint, strip_key_prefix
from flawline.models.detection_model import DetectionModel
from flawline.train.cuda_graph import CudaGraphStep
from flawline.train.device import DeviceContext
from flawline.train.losses import ModelWithLoss
from flawline.train.optimizers import build_optimizers, restore_optimizer
from flawline.train.settings import TrainSettings

_MAX_GRADIENT_NORM = 10.0
_EMA_WINDOW_FRACTION = 0.05  # the EMA's time constant, as a fraction of the steps so far


class TrainState:
    """Takes optimisation steps on `network`, and keeps its EMA in `ema_model`."""

    def __init__(self, network: DetectionModel, settings: TrainSettings, device_context: DeviceContext) -> None:
        """Move `network` to the device of `device_context`, and build the optimisers that `settings` select."""
        self.network = network.to(device_context.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_model = copy.deepcopy(self.network).eval().requires_grad_(False)
        self._grid_size: tuple[int, ...] | None = None
        if network.head.SUPPORTS_ANY_SIZE:  # an earlier phase may have left the grid at its crop size
            self.ema_model.head.build_grid(*network.config.input.shape[:2])
        self._teacher_weight = settings.distillation.weight
        self._device_context = device_context
        self._parameters = list(network.parameters())
        self._freeze_statistics = settings.freeze_statistics
        self._optimizers = build_optimizers(network, settings, device_context.precision)
        self._scaler = torch.amp.GradScaler(
            device_context.device.type, enabled=device_context.precision == torch.float16
        )
        self._model_tensors = _list_float_tensors(self.network)
        self._ema_tensors = _list_float_tensors(self.ema_model)
        self._learning_rate = torch.zeros((), device=device_context.device)
        self.uses_cuda_graph = device_context.supports_cuda_graphs and network.head.SUPPORTS_CUDA_GRAPHS
        self._frozen_stage_count: int | None = None
        self.freeze_stages(0)

    def freeze_stages(self, stage_count: int) -> None:
        """Freeze the backbone's first `stage_count` stages, with their BatchNorm statistics, and unfreeze the rest."""
        if stage_count == self._frozen_stage_count:
            return
        self._frozen_stage_count = stage_count
        for index, layers in enumerate(self.network.backbone.get_stage_layers()):
            for layer in layers:
                layer.training = index >= stage_count and not self._freeze_statistics
                for parameter in layer.parameters(recurse=False):
                    parameter.requires_grad = index >= stage_count
        self._model_with_loss: nn.Module = ModelWithLoss(self.network, self._teacher_weight)
        if self._device_context.world_size > 1:  # rebuilt, since DDP records which parameters need gradients
            self._model_with_loss = DistributedDataParallel(self._model_with_loss)
        self._graph_step: CudaGraphStep | None = None

    def step(
        self,
        pixels: torch.Tensor,
        targets: torch.Tensor,
        learning_rate: float,
        soft_targets: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Take one step at `learning_rate`, and return the loss.

        `pixels` is (B, H, W, channels), `targets` is (B, M, 5), and any `soft_targets` are (B, M, 6).
        """
        if self.network.head.SUPPORTS_ANY_SIZE and pixels.shape[1:3] != self._grid_size:
            self._grid_size = pixels.shape[1:3]
            self.network.head.build_grid(*self._grid_size)
            self._graph_step = None
        self._learning_rate.fill_(learning_rate)
        extra_inputs = () if soft_targets is None else (soft_targets,)
        if not self.uses_cuda_graph:
            return self._run_step(pixels, targets, *extra_inputs)
        self._graph_step = self._graph_step or CudaGraphStep()
        return self._graph_step(self._run_step, pixels, targets, *extra_inputs)

    def _run_step(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Run the forward pass on `inputs`, the backward pass and the optimisers. A CUDA graph captures all of it."""
        with self._device_context.enable_autocast():
            loss = self._model_with_loss(*inputs)
        self._scaler.scale(loss).backward()
        # Before unscaling, which checks for overflow: clipping spreads one optimiser's overflow to the other's.
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM * self._scaler.get_scale(), foreach=True)
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = self._learning_rate * group["rate"]
            self._scaler.step(optimizer)
            optimizer.zero_grad()
        self._scaler.update()
        return loss.detach()

    def update_ema(self, step_count: int) -> None:
        """Move `ema_model` towards the current weights, by an amount that falls with `step_count`."""
        # timm's ModelEmaV3 makes this same call, but builds two state dicts on every step: 6 ms against 1 ms
        # of CPU time for `nano`. It also copies the integer buffers, which would change the stored checkpoints.
        torch._foreach_lerp_(self._ema_tensors, self._model_tensors, 1 / (1 + _EMA_WINDOW_FRACTION * step_count))

    def save(self, path: Path, metadata: dict[str, Any], extra_tensors: dict[str, torch.Tensor]) -> None:
        """Write the state to `path` with `metadata` and `extra_tensors`. The file loads as a checkpoint of the EMA."""
        tensors = add_key_prefix("live.", self.network.state_dict()) | add_key_prefix("extra.", extra_tensors)
        for name, optimizer in self._optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= add_key_prefix(f"{name}.{index}.", state)
        save_checkpoint(path, self.ema_model, metadata | {"scaler": self._scaler.state_dict()}, tensors)

    def restore(self, path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """Load the state from `path`, and return the metadata and extra tensors that `save` was given."""
        ema_model, metadata, tensors = load_checkpoint(path)
        self.ema_model.load_state_dict(ema_model.state_dict())
        self.network.load_state_dict(strip_key_prefix("live.", tensors))
        for name, optimizer in self._optimizers.items():
            restore_optimizer(optimizer, strip_key_prefix(f"{name}.", tensors))
        if scaler_state := metadata.pop("scaler"):
            self._scaler.load_state_dict(scaler_state)
        return metadata, strip_key_prefix("extra.", tensors)


def _list_float_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Return the parameters and floating-point buffers of `model`, without copying them."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
