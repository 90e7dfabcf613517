import copy

import pytest
import torch

from flawline.models.flops import count_gflops
from flawline.prune.channel_groups import ChannelGraph
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.importance import CRITERIA
from flawline.prune.settings import PruneSettings


@pytest.mark.parametrize("method", [name for name, criterion in CRITERIA.items() if criterion.compute_importance])
def test_criterion_ranks_weak_channel_last(mixed_norm_network, method):
    graph = ChannelGraph(network := copy.deepcopy(mixed_norm_network))
    groups = graph.groups
    assert {bool(group.norms) for group in groups} == {True, False}
    with torch.no_grad():
        for group in groups:
            for members, axis in ((group.norms | group.producers, 0), (group.consumers, 1)):
                for layer, indices in members.items():
                    layer.weight.movedim(axis ^ getattr(layer, "transposed", 0), 0)[indices[:, 3]] *= 0.01
    assert {scores.argmin().item() for scores in CRITERIA[method].compute_importance(groups)} == {3}
    before = count_gflops(network)
    graph.remove_channels(
        ChannelSelector(network, groups, PruneSettings(method=method, align=8), 1.5).select_channels()
    )
    assert before / count_gflops(network) >= 1.49


def test_criterion_importance_matches_expected_values(network):
    group = ChannelGraph(network).groups[0]
    with torch.no_grad():
        for members, axis in ((group.norms | group.producers, 0), (group.consumers, 1)):
            for layer in members:
                layer.weight.zero_().movedim(axis, -1)[..., :3] = torch.tensor([1.0, -2, 3])
    l1, squared, lamp = (CRITERIA[name].compute_importance([group])[0][:3] for name in ("l1", "group-norm", "lamp"))
    assert (l1 / l1[0]).tolist() == pytest.approx([1, 2, 3])
    assert (squared / squared[0]).tolist() == pytest.approx([1, 4, 9])
    assert lamp.tolist() == pytest.approx([1 / 14, 4 / 13, 1])


def test_criterion_penalty_matches_expected_values(network):
    group = next(group for group in ChannelGraph(network).groups if len(group.norms) == 2)

    @torch.no_grad()
    def apply_penalty(method):
        for norm, first in zip(group.norms, (0.2, 1.4), strict=True):
            norm.weight[:] = 1
            norm.weight[:2] = torch.tensor([first, 2 - first])
        CRITERIA[method].penalty(group)(1.0)
        return group.get_gammas()[:, 0].tolist()

    assert apply_penalty("slim") == pytest.approx([0, 1.1])  # each loses 0.3 of its layer's mean
    assert apply_penalty("group-slim") == pytest.approx([0.14, 0.98])  # their root mean square, 1, loses 0.3
    (strength,) = CRITERIA["group-sl"].compute_importance([group])
    before = group.root.weight.detach().clone()
    with torch.no_grad():
        CRITERIA["group-sl"].penalty(group)(1.0)
    retained_fractions = group.root.weight.flatten(1).norm(dim=1) / before.flatten(1).norm(dim=1)
    assert retained_fractions[strength.argsort()[[-1, 0]]].log().tolist() == pytest.approx([-0.1, -1.6], abs=1e-4)
