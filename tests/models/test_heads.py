import numpy as np
import pytest
import torch
from torchvision import ops

from flawline.models.heads.dyhead import DeformableConv
from tests.support.factories import make_model, make_random_pixels


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_conv_and_its_gradients_match_torchvision(stride, is_training):
    layer = DeformableConv(8, stride).train(is_training)
    x = torch.randn(2, 8, 4 * stride, 6 * stride, requires_grad=True)
    offsets = (2 * torch.randn(2, 18, 4, 6)).requires_grad_()
    masks = torch.rand(2, 9, 4, 6, requires_grad=True)
    y_then_x = torch.stack([offsets[:, 9:], offsets[:, :9]], 2).flatten(1, 2)
    expected = ops.deform_conv2d(x, y_then_x, layer.kernel.weight, stride=stride, padding=1, mask=masks)
    actual = layer(x, offsets, masks)
    torch.testing.assert_close(actual, expected)
    inputs = [x, offsets, masks, layer.kernel.weight]
    actual_gradients = torch.autograd.grad(actual.square().sum(), inputs)
    torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected.square().sum(), inputs))


def test_two_stage_head_gives_padding_regions_zero_score():
    network = make_model(model="faster-rcnn", backbone="elan-tiny", width=16, proposals=3000)
    regions, real, *rest = network(make_random_pixels(network, 1))
    scores = network.head.decode_outputs(regions, real, *rest)[0, :, 4:].sum(1).view(-1, 2)
    assert 0 < real.sum() < real.numel()
    assert torch.equal(scores.amin(1) > 0, real[0] > 0)


def test_init_class_prior_matches_sparse_target_scores():
    head = make_model(strides=(8, 16)).head
    head.init_class_prior(0.5, 256, 256)
    starts = [layer.bias.sigmoid().sum().item() for layer in head.class_predictors]
    assert np.multiply(starts, [32**2, 16**2]).tolist() == pytest.approx([0.5, 0.5], rel=1e-3)
