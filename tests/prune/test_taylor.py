"""Taylor importance, the cost model, and the selection that weighs one against the other."""

import copy

import pytest
import torch

from flawline.models.flops import count_macs
from flawline.prune.channel_groups import ChannelGraph
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.cost_model import CostModel
from flawline.prune.settings import PruneSettings
from flawline.prune.taylor import measure_taylor_importance
from flawline.train.losses import ModelWithLoss
from tests.support.factories import make_random_pixels, zero_channels

TARGETS = torch.tensor([[[8.0, 8, 40, 30, 0]], [[20, 10, 60, 60, 1]]])
TAYLOR = PruneSettings(method="taylor")


def test_taylor_importance_is_squared_gradient_of_channel_gate(network):
    pixels = make_random_pixels(network, 2)
    importance = measure_taylor_importance(copy.deepcopy(network), [(pixels, TARGETS)])
    gate = torch.ones(64, 1, 1, requires_grad=True)
    network.head.class_towers[0].register_forward_hook(lambda _, __, output: output * gate)
    ModelWithLoss(network.train())(pixels, TARGETS).backward()
    expected = gate.grad.flatten().square()
    actual = torch.tensor(importance["head.class_towers.0.0"])
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4 * expected.max().item())


def test_taylor_importance_is_zero_for_zeroed_channel_only(mixed_norm_network):
    network = copy.deepcopy(mixed_norm_network)
    groups = ChannelGraph(network).groups
    zero_channels(groups, [torch.arange(group.width) == 3 for group in groups])
    importance = measure_taylor_importance(network, [(make_random_pixels(network, 2), TARGETS)])
    assert max(scores[3] for scores in importance.values()) < 1e-9
    assert min(importance[groups[0].name][4:]) > 1e-9


def test_cost_model_predicts_cost_of_pruned_network(network):
    graph = ChannelGraph(network)
    widths = {group: group.width - 8 for group in graph.groups[::2]}
    estimated_macs = CostModel(network).estimate_macs(widths)
    graph.remove_channels([torch.arange(group.width) >= widths.get(group, group.width) for group in graph.groups])
    assert estimated_macs == pytest.approx(sum(count_macs(network).values()))


def test_selector_keeps_group_with_high_measured_importance(network):
    groups = ChannelGraph(network).groups
    importance = {group.name: [1e6 if "class_towers" in group.name else 1.0] * group.width for group in groups}
    cost_model = CostModel(network)
    masks = ChannelSelector(network, groups, TAYLOR, 3, measured_importance=importance).select_channels()
    widths = {group: int((~mask).sum()) for group, mask in zip(groups, masks, strict=True)}
    assert {width for group, width in widths.items() if "class_towers" in group.name} == {64}
    assert 3 <= cost_model.estimate_macs({}) / cost_model.estimate_macs(widths) < 3.3


def test_selector_prunes_slower_of_two_equally_important_groups_first(network):
    groups = [
        group for group in ChannelGraph(network).groups if group.name.endswith(("2.1.pw_exp.conv", "2.0.pw_exp.conv"))
    ]
    importance = {group.name: [1.0] * group.width for group in groups}
    masks = ChannelSelector(network, groups[::-1], TAYLOR, 1.0001, measured_importance=importance).select_channels()
    assert [int(mask.sum()) for mask in masks] == [0, 16]  # block 2.0 expands at twice the resolution
