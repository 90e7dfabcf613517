import copy
import math

import pytest
import torch

from flawline.train.device import DeviceContext
from flawline.train.settings import TrainSettings
from flawline.train.train_state import TrainState
from tests.support.factories import make_model, make_random_pixels


def test_step_keeps_weights_finite_when_one_optimizer_overflows():
    network = make_model()
    train_state = TrainState(network, TrainSettings(), DeviceContext(torch.device("cpu"), torch.float16))
    network.backbone.body.bn1.weight.register_hook(lambda gradient: gradient * math.nan)
    train_state._scaler._init_scale = 1.0
    train_state.step(make_random_pixels(network), torch.tensor([[[8.0, 8, 40, 40, 0]]] * 2), 1e-3)
    assert all(parameter.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_freeze_stages_keeps_weights_and_statistics_until_unfrozen(optimizer):
    network = make_model()
    train_state = TrainState(
        network, TrainSettings(optimizer=optimizer), DeviceContext(torch.device("cpu"), torch.float32)
    )

    def get_stages_changed_by_step():
        before = copy.deepcopy(network.backbone)
        train_state.step(make_random_pixels(network), torch.tensor([[[8.0, 8, 40, 40, 0]]] * 2), 1e-3)
        old, new = (
            [torch.nn.ModuleList(s).state_dict() for s in b.get_stage_layers()] for b in (before, network.backbone)
        )
        return [any(not torch.equal(a[key], b[key]) for key in a) for a, b in zip(old, new, strict=True)]

    train_state.freeze_stages(3)
    assert get_stages_changed_by_step() == [False, False, False, True]
    train_state.freeze_stages(1)
    assert get_stages_changed_by_step() == [False, True, True, True]


def test_step_scales_deformable_offset_learning_rate():
    network = make_model(model="yolo-rdp", backbone="elan-tiny", width=16)
    block = network.head.attention[0]
    before = [layer.bias.clone() for layer in (block.offsets, network.head.box_predictors[0])]
    train_state = TrainState(network, TrainSettings(), DeviceContext(torch.device("cpu"), torch.float32))
    train_state.step(make_random_pixels(network), torch.tensor([[[8.0, 8, 40, 40, 0]]] * 2), 1e-2)
    after = [layer.bias for layer in (block.offsets, network.head.box_predictors[0])]
    steps = [(new - old).abs().max().item() for old, new in zip(before, after, strict=True)]
    assert steps == pytest.approx([1e-3, 1e-2], rel=0.01)  # Adam's first step is its rate
