from types import SimpleNamespace

import pytest
import torch

from flawline.data.run_dataset import prepare_dataset
from flawline.train.dataloader import BatchLoader
from flawline.train.device import DeviceContext
from flawline.train.schedule import Phase
from flawline.train.settings import TrainSettings
from flawline.train.train_state import TrainState
from flawline.train.trainer import Trainer
from tests.support.factories import make_model

CPU = DeviceContext(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("epochs", "minutes"), [(1, None), (3, None), (None, 0.75)])
def test_trainer_ends_short_phase_with_weak_augmentation(synthetic_dataset, tmp_path, monkeypatch, epochs, minutes):
    iterate_epoch = BatchLoader.iterate_epoch
    weak_flags = []

    def record_augmentation(loader, epoch, weak_augmentation):
        for batch in iterate_epoch(loader, epoch, weak_augmentation):
            weak_flags.append(weak_augmentation)
            yield batch

    monkeypatch.setattr(BatchLoader, "iterate_epoch", record_augmentation)
    monkeypatch.setattr(TrainState, "step", lambda *arguments: torch.zeros(()))
    monkeypatch.setattr("flawline.train.trainer.time", SimpleNamespace(monotonic=lambda: len(weak_flags)))  # 1 s a step
    dataset = prepare_dataset(synthetic_dataset)
    network = make_model(classes=tuple(dataset.classes))
    phase = Phase("Training", tmp_path, epochs, minutes)
    progress = Trainer(network, dataset, TrainSettings(batch=2), phase, CPU).fit()
    weak_count = progress.steps // 10
    if epochs:
        assert progress.epoch == epochs
    else:
        assert progress.steps == 60 * minutes
    assert weak_count > 0
    assert weak_flags == [False] * (progress.steps - weak_count) + [True] * weak_count
