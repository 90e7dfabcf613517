"""Block dropping and the frame rate search. A fake latency is proportional to GFLOPs, so nothing here is timed."""

from types import SimpleNamespace

import cv2
import pytest
import torch

from flawline.artifacts.device_profile import DeviceProfile, ModelTiming
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.flops import count_gflops
from flawline.prune import fps_search
from flawline.prune.pruner import Pruner
from flawline.prune.settings import PruneSettings
from flawline.train.settings import AugmentationSettings
from flawline.utils.errors import FlawlineError, QualityError
from tests.support.factories import make_model, make_random_pixels, make_sample

IDENTITY_BLOCK = "body.blocks.2.3"


@pytest.fixture(scope="module")
def pruner(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "a.png"
    network = make_model()
    cv2.imwrite(str(path), frames[0])
    with torch.no_grad():
        for name, block in network.backbone.get_residual_blocks().items():
            block.pw_proj.bn.weight.mul_(name != IDENTITY_BLOCK)
            block.pw_proj.bn.bias.mul_(name != IDENTITY_BLOCK)
    return Pruner(
        network, [make_sample([[20, 20, 120, 90]], "a", path, (200, 200))], PruneSettings(), AugmentationSettings()
    )


@pytest.fixture
def fake_timing(monkeypatch):
    """A hundredth of a GFLOP takes 1 ms."""

    def build_fake_detector(network):
        return SimpleNamespace(info=SimpleNamespace(gflops=count_gflops(network)), backend="fake")

    def measure_fake_latency(calls, *_):
        return {
            name: 100 * (calls["network"] if name == "all" else detector).info.gflops
            for name, detector in calls.items()
        }

    monkeypatch.setattr(fps_search, "_build_timing_detector", build_fake_detector)
    monkeypatch.setattr(fps_search, "Detector", lambda backend, **_: None)
    monkeypatch.setattr(fps_search, "measure_median_latency", measure_fake_latency)


def count_pruned_gflops(pruner, plan):
    network, graph, selector = pruner.prepare_model(plan)
    graph.remove_channels(selector.select_channels())
    return count_gflops(network)


def test_pruner_omits_dropped_block_from_checkpoint(pruner, tmp_path):
    network = pruner.prepare_model(pruner.create_plan(2).model_copy(update={"dropped": (IDENTITY_BLOCK,)}))[0]
    save_checkpoint(tmp_path / "a.safetensors", network, {})
    loaded = load_checkpoint(tmp_path / "a.safetensors").network
    pixels = make_random_pixels(network)
    torch.testing.assert_close(loaded(pixels), pruner.network(pixels))
    assert count_gflops(loaded) < count_gflops(pruner.network)


def test_pruner_meets_target_with_blocks_and_channels(pruner):
    plan = pruner.create_plan(2)
    assert plan.dropped
    assert 1.99 < count_gflops(pruner.network) / count_pruned_gflops(pruner, plan) < 2.2


def test_fps_search_chooses_smallest_sufficient_speedup(pruner, fake_timing):
    search = fps_search.FpsSearch(pruner, [], None)
    unpruned_fps = 10 / count_gflops(pruner.network)
    assert search.find_min_speedup(0.9 * unpruned_fps).speedup == 1
    plan = search.find_min_speedup(2 * unpruned_fps)
    assert 2.1 * unpruned_fps <= 10 / count_pruned_gflops(pruner, plan) < 2.3 * unpruned_fps
    with pytest.raises(QualityError, match="No pruning reaches"):
        search.find_min_speedup(50 * unpruned_fps)


def test_fps_search_estimates_fixed_overhead_from_profile(pruner, fake_timing):
    unpruned_gflops = count_gflops(pruner.network)

    def create_search(*points, size=(64, 64)):
        timings = [ModelTiming(gflops=fraction * unpruned_gflops, network_ms=ms, host_ms=1) for fraction, ms in points]
        return fps_search.FpsSearch(pruner, [], DeviceProfile(device="a board", input_size=size, timings=timings))

    assert 2 < create_search((1, 8)).find_min_speedup(1000 / 5).speedup < 2.4
    with pytest.raises(QualityError, match="a board"):
        create_search((1, 8), (0.5, 7)).find_min_speedup(1000 / 5)
    with pytest.raises(FlawlineError, match="input of 96×64"):
        create_search((1, 8), size=(64, 96))
