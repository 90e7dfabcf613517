"""Plans a pruning: first the residual blocks to drop, and then the width of each channel group."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from flawline.data.dataset import Sample
from flawline.models.detection_model import DetectionModel
from flawline.models.flops import count_macs
from flawline.prune.channel_groups import ChannelGraph
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.importance import CRITERIA
from flawline.prune.settings import PruneSettings
from flawline.prune.taylor import measure_taylor_importance
from flawline.train.augment import AugmentedDataset, SampleKey
from flawline.train.dataloader import Batch, collate_samples
from flawline.train.losses import ModelWithLoss
from flawline.train.settings import AugmentationSettings
from flawline.utils.schema import VersionedModel

_RANKING_IMAGE_COUNT = 48
_RANKING_BATCH_SIZE = 8
_TAYLOR_IMAGE_COUNT = 192


class PruningPlan(VersionedModel):
    """The `speedup` target and the `dropped` blocks. It is stored, so that a resumed pruning is not timed again."""

    speedup: float
    dropped: tuple[str, ...] = ()
    widths: dict[str, int] | None = None  # by group; set if they were timed, or chosen by measured importance
    rates: list[tuple[float, float]] = []  # noqa: RUF012 (GFLOPs and FPS of the trials)
    rated_on: str | None = None


class Pruner:
    """Creates pruning plans for `network`. It ranks blocks and channels on `train_samples` with `augmentation`."""

    def __init__(
        self,
        network: DetectionModel,
        train_samples: Sequence[Sample],
        settings: PruneSettings,
        augmentation: AugmentationSettings,
    ) -> None:
        self.network = network
        self._train_samples = train_samples
        self._settings = settings
        self._augmentation = augmentation
        layer_macs = count_macs(network)
        self._unpruned_macs = sum(layer_macs.values())
        blocks = network.backbone.get_residual_blocks() if settings.block_share else {}
        self._block_macs = {
            name: sum(layer_macs.get(layer, 0) for layer in block.modules()) for name, block in blocks.items()
        }

    def create_plan(self, speedup: float) -> PruningPlan:
        """Return the plan for `speedup`.

        Blocks are dropped first, since a small network's latency depends on its depth as much as on its width.
        """
        max_saved_macs = self._settings.block_share * self._unpruned_macs * (1 - 1 / speedup)
        cumulative_macs = itertools.accumulate(self._block_macs[name] for name in self._block_order)
        dropped_count = sum(saved_macs <= max_saved_macs for saved_macs in cumulative_macs)
        dropped = tuple(self._block_order[:dropped_count])
        plan = PruningPlan(speedup=speedup, dropped=dropped)
        if not self._measured_importance:
            return plan
        # Gradients differ slightly on a GPU, and every process and every resumed run must build the same network.
        _, graph, selector = self.prepare_model(plan)
        return plan.model_copy(update={"widths": graph.count_kept_channels(selector.select_channels())})

    def prepare_model(self, plan: PruningPlan) -> tuple[DetectionModel, ChannelGraph, ChannelSelector]:
        """Return a copy of the network without the blocks that `plan` drops, with its channel graph and selector."""
        network = copy.deepcopy(self.network)
        network.drop_blocks(plan.dropped)
        graph = ChannelGraph(network)
        selector = ChannelSelector(
            network,
            graph.groups,
            self._settings,
            plan.speedup,
            self._unpruned_macs,
            plan.widths,
            self._measured_importance,
        )
        return network, graph, selector

    def compute_max_speedup(self) -> float:
        """Return the speed-up with every layer at its minimum width.

        A lower target may drop fewer blocks and so reach less, so this iterates to a fixed point.
        """
        speedup = float(np.finfo(np.float32).max)
        while True:
            _, _, selector = self.prepare_model(self.create_plan(speedup))
            reachable_speedup = self._unpruned_macs / selector.compute_min_macs()
            if reachable_speedup >= speedup:
                return speedup
            speedup = reachable_speedup

    @cached_property
    def _block_order(self) -> list[str]:
        """The names of the removable blocks, in order of removal.

        It is computed lazily, since a resumed pruning has its plan, and under torchrun only rank 0 plans.
        """
        return self._rank_blocks() if self._block_macs else []

    @cached_property
    def _measured_importance(self) -> dict[str, list[float]] | None:
        """Each channel's Taylor importance by group name, or None if the criterion reads only the weights."""
        if CRITERIA[self._settings.method].compute_importance:
            return None
        batches = self._iterate_batches(_TAYLOR_IMAGE_COUNT, weak_augmentation=False)
        return measure_taylor_importance(self._copy_at_training_size(), batches)

    def _copy_at_training_size(self) -> DetectionModel:
        """Return a copy of the network that takes training batches."""
        network = copy.deepcopy(self.network).to(memory_format=torch.channels_last)
        if network.head.SUPPORTS_ANY_SIZE:
            network.head.build_grid(*network.config.training_size)
        return network

    def _iterate_batches(self, max_image_count: int, weak_augmentation: bool) -> Iterator[Batch]:
        """Yield up to `max_image_count` training images on the network's device, with `weak_augmentation` or not."""
        dataset = AugmentedDataset(self._train_samples, self.network.config, self._augmentation, seed=0)
        indices = np.random.default_rng(0).permutation(len(dataset))[:max_image_count]
        # The last batch is filled from the first, since BatchNorm cannot train on one image.
        batch_count = math.ceil(len(indices) / _RANKING_BATCH_SIZE)
        for batch in np.resize(indices, (batch_count, _RANKING_BATCH_SIZE)).tolist():
            pixels, targets = collate_samples([dataset[SampleKey(index, 0, weak_augmentation)] for index in batch])
            yield pixels.to(self.network.device), targets.to(self.network.device)

    @torch.no_grad()
    def _rank_blocks(self) -> list[str]:
        """Return the residual blocks' names, in ascending order of the loss that removal adds per MAC saved."""
        network = self._copy_at_training_size().eval()
        batches = list(self._iterate_batches(_RANKING_IMAGE_COUNT, weak_augmentation=True))

        def compute_loss() -> float:
            """Return the total loss of `network` over `batches`."""
            torch.manual_seed(0)  # a two-stage loss samples its regions
            return sum(ModelWithLoss(network)(*batch).item() for batch in batches)

        baseline_loss = compute_loss()
        loss_per_mac = {}
        for name, block in network.backbone.get_residual_blocks().items():
            with block.register_forward_hook(lambda _, inputs, __: inputs[0]):
                loss_per_mac[name] = (compute_loss() - baseline_loss) / self._block_macs[name]
        return sorted(loss_per_mac, key=loss_per_mac.__getitem__)
