"""Batches of augmented images, in an order that depends only on the seed and the epoch."""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from flawline.train.augment import AugmentedDataset, SampleKey, TrainingSample
from flawline.train.device import DeviceContext
from flawline.utils.errors import FlawlineError
from flawline.utils.system_info import count_available_cores

Batch = tuple[torch.Tensor, torch.Tensor]
_MAX_WORKERS = 8


def collate_samples(samples: Sequence[TrainingSample]) -> Batch:
    """Stack `samples` to pixels (B, H, W, channels) and targets (B, M, 5), padded with rows of class -1."""
    targets = np.zeros((len(samples), max(1, *(len(sample.targets) for sample in samples)), 5), np.float32)
    targets[..., 4] = -1
    for rows, sample in zip(targets, samples, strict=True):
        rows[: len(sample.targets)] = sample.targets
    return torch.from_numpy(np.stack([sample.pixels for sample in samples])), torch.from_numpy(targets)


class _BatchDataset(Dataset):
    """Maps a list of keys to a collated batch, so that a worker process builds the entire batch."""

    def __init__(self, dataset: AugmentedDataset) -> None:
        """Read from `dataset`."""
        self._dataset = dataset

    def __getitem__(self, keys: list[SampleKey]) -> Batch | FlawlineError:
        """Return the batch for `keys`, or the error that reading it raised."""
        try:
            return collate_samples([self._dataset[key] for key in keys])
        except FlawlineError as error:
            return error  # raised in a worker, its message would be buried in a traceback


class BatchLoader:
    """Loads this process's batches of each epoch onto its device."""

    def __init__(self, dataset: AugmentedDataset, batch_size: int, seed: int, device_context: DeviceContext) -> None:
        """Sample `dataset` with `seed`. `batch_size` is the total over the processes of `device_context`."""
        self._image_count = len(dataset)
        self._seed = seed
        self._device_context = device_context
        self._batch_size = max(math.ceil(batch_size / device_context.world_size), 2)
        self.steps_per_epoch = math.ceil(self._image_count / (self._batch_size * device_context.world_size))
        on_gpu = device_context.device.type == "cuda"
        worker_count = 0  # on a CPU the model needs the cores more than the loader does
        if on_gpu:
            worker_count = min(_MAX_WORKERS, count_available_cores() // device_context.world_size)
        dataset.cache_free_bytes //= max(worker_count, 1)
        self._cumulative_weights = dataset.get_sampling_weights().cumsum()
        self._batch_keys: list[list[SampleKey]] = []
        self._loader = DataLoader(
            _BatchDataset(dataset),
            batch_size=None,
            sampler=self._batch_keys,
            num_workers=worker_count,
            # Python 3.14's default would run the caller's script again in each worker.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            persistent_workers=worker_count > 0,
            pin_memory=on_gpu,
            generator=torch.Generator(),
        )

    def iterate_epoch(self, epoch: int, weak_augmentation: bool) -> Iterator[Batch]:
        """Yield the batches of `epoch`, with `weak_augmentation` as in `SampleKey`."""
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(self._image_count)
        # Systematic sampling: with equal weights, every image appears exactly once.
        points = np.arange(self._image_count) + rng.uniform(0.01, 0.99)
        order = np.searchsorted(self._cumulative_weights, points)[order]
        # The last batch is filled from the first, so that every process takes the same number of full steps.
        batches = np.resize(order, (self.steps_per_epoch, self._device_context.world_size, self._batch_size))
        rank_batches = batches[:, self._device_context.rank]
        self._batch_keys[:] = [
            [SampleKey(index, epoch, weak_augmentation) for index in batch] for batch in rank_batches.tolist()
        ]
        for batch in self._loader:
            if isinstance(batch, FlawlineError):
                raise batch
            pixels, targets = (tensor.to(self._device_context.device, non_blocking=True) for tensor in batch)
            yield pixels, targets
