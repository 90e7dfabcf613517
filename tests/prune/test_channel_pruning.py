import copy
import dataclasses

import pytest
import torch

from flawline.models.flops import count_gflops, count_macs
from flawline.models.heads import GFLHead
from flawline.prune.channel_groups import ChannelGraph
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.importance import CRITERIA
from flawline.prune.settings import PruneSettings
from flawline.prune.sparsity import SparsityHook
from flawline.train.device import open_device_context
from flawline.train.settings import TrainSettings
from flawline.train.train_state import TrainState
from tests.support.factories import make_random_pixels, zero_channels


def create_sparsity_hook(network, **settings):
    graph = ChannelGraph(network)
    settings = PruneSettings(**settings)
    selector = ChannelSelector(network, graph.groups, settings, settings.speedup or 1.5)
    return graph, SparsityHook(graph.groups, selector, CRITERIA[settings.method].penalty)


def assert_pruning_preserves_output(network, graph, prune_masks):
    pixels = make_random_pixels(network)
    before = network(pixels)
    cost = count_gflops(network)
    graph.remove_channels(prune_masks)
    torch.testing.assert_close(network(pixels), before, atol=1e-4, rtol=1e-4)
    assert count_gflops(network) < cost


@pytest.mark.parametrize("seed", range(20))
def test_remove_channels_matches_masked_network(network, seed):
    torch.manual_seed(seed)
    graph = ChannelGraph(network)
    prune_masks = [torch.rand(group.width) < 0.3 for group in graph.groups]
    zero_channels(graph.groups, prune_masks)
    assert_pruning_preserves_output(network, graph, prune_masks)


@pytest.mark.parametrize(("speedup", "align"), [(1.5, 8), (1.5, 16), (2, 32), (10, 8)])
def test_selector_meets_target_with_aligned_widths_above_floor(network, speedup, align):
    before = sum(count_macs(network).values())
    graph, hook = create_sparsity_hook(network, speedup=speedup, align=align)
    graph.remove_channels(hook.prune_masks)
    assert speedup <= before / sum(count_macs(network).values()) < 1.1 * speedup
    for group in graph.groups:
        assert group.root.out_channels % align == 0
        assert group.root.out_channels >= group.width / 4


def test_selector_keeps_only_positive_channel_of_class(network):
    tower = network.head.class_towers[0]
    predictor = network.head.class_predictors[0]
    with torch.no_grad():
        tower[1].weight[7] = 0.01
        predictor.weight[1] = -0.1
        predictor.weight[1, 7] = 0.1
    graph, hook = create_sparsity_hook(network, speedup=6)
    graph.remove_channels(hook.prune_masks)
    assert predictor.in_channels < 64
    assert predictor.weight[1].max() > 0


def test_selector_narrows_head_with_uniform_gammas(network):
    with torch.no_grad():
        network.head.class_towers[0][1].weight.fill_(1)
    graph, hook = create_sparsity_hook(network, speedup=4)
    graph.remove_channels(hook.prune_masks)
    assert network.head.class_towers[0][0].out_channels <= 32


@pytest.mark.parametrize("steps", [13, 125])  # an epoch of 200 and of 2,000 images
def test_sparsity_hook_reaches_target_in_any_step_count(network, steps):
    graph, hook = create_sparsity_hook(network)
    assert hook.get_metrics() == {"silent_channels": 0}
    for step in range(1, steps + 1):
        with torch.no_grad():
            for group in graph.groups:
                for norm in group.norms:
                    norm.weight += 1e-3  # a data loss that pulls every scale up
        hook.after_step(step / steps, 1 / steps)
    assert hook.get_metrics()["silent_channels"] == pytest.approx(torch.cat(hook.prune_masks).float().mean().item())
    assert_pruning_preserves_output(network, graph, hook.prune_masks)


def test_sparsity_hook_is_independent_of_mixed_precision(base_network, monkeypatch):
    monkeypatch.setattr(GFLHead, "compute_loss", lambda head, x, _: 0 * sum(y.float().sum() for y in head(x)))
    outcomes = []
    for precision, loss_scale in [(torch.float32, 1), (torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 65536)]:
        network = copy.deepcopy(base_network)
        graph, hook = create_sparsity_hook(network)
        with open_device_context("cpu") as device_context:
            train_state = TrainState(network, TrainSettings(), dataclasses.replace(device_context, precision=precision))
            train_state._scaler._init_scale = float(loss_scale)
            train_state.step(make_random_pixels(network), None, 1e-3)
        hook.after_step(0.1, 0.1)
        outcomes.append(torch.cat([group.get_gammas().flatten() for group in graph.groups]))
    assert (
        outcomes[0] < torch.cat([group.get_gammas().flatten() for group in ChannelGraph(base_network).groups])
    ).all()
    assert all(torch.equal(outcome, outcomes[0]) for outcome in outcomes)


@pytest.mark.parametrize("method", ["slim", "group-slim", "group-sl"])
def test_sparsity_hook_zeroes_selected_channels(mixed_norm_network, method):
    graph, hook = create_sparsity_hook(copy.deepcopy(mixed_norm_network), method=method, align=8)
    for step in range(1, 5):
        hook.after_step(step / 4, 1 / 4)
    assert torch.equal(
        torch.cat([group.get_channel_magnitudes() == 0 for group in graph.groups]), torch.cat(hook.prune_masks)
    )
    assert any(mask.any() for group, mask in zip(graph.groups, hook.prune_masks, strict=True) if not group.norms)
