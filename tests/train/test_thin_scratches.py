"""A 2×600 px scratch keeps its label, gets a cell, and can be overfitted."""

import numpy as np
import pytest
import torch

from flawline.imaging.images import write_image
from flawline.imaging.preprocess import InputSpec, preprocess_frame
from flawline.models.config import MODELS, ModelConfig
from flawline.models.losses.task_aligned import assign_task_aligned
from flawline.train.augment import AugmentedDataset, SampleKey
from flawline.train.device import open_device_context
from flawline.train.settings import AugmentationSettings, TrainSettings
from flawline.train.train_state import TrainState
from flawline.train.validation import validate_model
from tests.support.factories import make_model, make_sample

SCRATCH = [20, 31, 620, 33]  # between two rows of cell centres at every stride
SPEC = InputSpec(height=64, width=640, channels=1)


@pytest.fixture
def scratch_sample(tmp_path):
    image = np.zeros((64, 640), np.uint8)
    image[31:33, 20:620] = 255
    write_image(tmp_path / "scratch.png", image)
    return image, make_sample([SCRATCH], "a", tmp_path / "scratch.png", (640, 64))


@pytest.mark.parametrize("crop", [None, (64, 128)])
def test_augmented_dataset_keeps_visible_scratch_labelled(crop, scratch_sample):
    config = ModelConfig(family="nano", architecture=MODELS["nano"], classes=["a"], input=SPEC, crop=crop)
    dataset = AugmentedDataset([scratch_sample[1]], config, AugmentationSettings(mosaic=0.5, shift=0.6), seed=0)
    visible = 0
    for epoch in range(1000):
        pixels, targets = dataset[SampleKey(0, epoch, weak_augmentation=False)]
        bright = pixels[..., 0] > 150
        visible += bright.any()
        for x1, y1, x2, y2, _ in targets:
            bright[int(y1) : int(np.ceil(y2)), int(x1) : int(np.ceil(x2))] = False
        assert not bright.any()
    assert visible > 700


@pytest.mark.parametrize("strides", [(16,), (8, 16, 32)])
def test_assign_task_aligned_gives_scratch_a_cell_inside_large_box(strides):
    head = make_model((64, 640), strides=strides).head
    targets = torch.tensor([[[*SCRATCH, 0], [0, 0, 640, 64, 1]]], dtype=torch.float32)
    boxes = (head.anchor_points + head.signed_strides)[None]
    assignment = assign_task_aligned(
        torch.full((1, boxes.shape[1], 2), 0.01), boxes, targets, head.anchor_points[:, :2], head.strides
    )
    assert set(assignment.class_ids[assignment.quality > 0.05].tolist()) == {0, 1}


def test_train_state_overfits_thin_scratch(scratch_sample):
    image, sample = scratch_sample
    pixels = torch.from_numpy(preprocess_frame(image, SPEC)[0]).expand(2, -1, -1, -1)
    targets = torch.tensor([[[*SCRATCH, 0]]] * 2, dtype=torch.float32)
    with open_device_context("cpu") as device_context:
        train_state = TrainState(make_model((64, 640), strides=(8, 16)), TrainSettings(weight_decay=0), device_context)
        for step in range(120):
            train_state.step(pixels, targets, 2e-3 * (1 - step / 120))
    assert validate_model(train_state.network, [sample]).map50 == pytest.approx(1)


def test_ema_model_keeps_full_frame_grid_when_training_on_crops():
    network = make_model((64, 640), strides=(16,))
    network.config = network.config.model_copy(update={"crop": (64, 64)})
    targets = torch.tensor([[[9.0, 9, 30, 30, 0]]] * 2)
    with open_device_context("cpu") as device_context:
        for _ in range(2):
            train_state = TrainState(network, TrainSettings(), device_context)
            assert train_state.step(torch.zeros(2, 64, 64, 1), targets, 1e-3).isfinite()
            assert train_state.ema_model.predict_candidates(torch.zeros(1, *SPEC.shape)).shape == (1, 160, 6)
