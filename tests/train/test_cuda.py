import copy
import dataclasses

import pytest
import torch

from flawline.prune import prune
from flawline.train import train, trainer
from flawline.train.device import open_device_context
from flawline.train.settings import TrainSettings
from flawline.train.train_state import TrainState
from tests.support.factories import make_model, make_random_pixels

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def make_batch(network, box_count):
    corners = 60 * torch.rand(4, box_count, 2)
    targets = torch.cat([corners, corners + 30, torch.zeros(4, box_count, 1)], -1)
    return make_random_pixels(network, 4).cuda(), targets.cuda()


def flatten_weights(train_state):
    return torch.cat([parameter.detach().flatten() for parameter in train_state.network.parameters()])


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_cuda_graph_step_matches_eager_step(optimizer, tmp_path, monkeypatch):
    """Through new rates, soft targets, box counts and frozen stages. Each step starts from the same state."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = make_model((96, 96))
    settings = TrainSettings(optimizer=optimizer)
    with open_device_context("cuda") as device_context:
        fp32_context = dataclasses.replace(device_context, precision=torch.float32)
        graphed, eager = (TrainState(copy.deepcopy(network), settings, fp32_context) for _ in range(2))
        eager.uses_cuda_graph = False
        for step in range(36):
            graphed.save(tmp_path / "state", {}, {})
            eager.restore(tmp_path / "state")
            before = flatten_weights(eager)
            images = make_batch(network, 20 if step == 14 else 1 + step % 3)
            soft_targets = torch.cat([make_batch(network, 4)[1], torch.rand(4, 4, 1).cuda()], -1)
            losses = []
            for train_state in (graphed, eager):
                torch.manual_seed(step)
                train_state.freeze_stages(step // 24)
                losses.append(train_state.step(*images, 1e-4 * (1 + step % 4), soft_targets))
            torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
            assert (flatten_weights(graphed) - flatten_weights(eager)).norm() < 0.05 * (
                flatten_weights(eager) - before
            ).norm()
        assert any(graphed._graph_step._graphs.values())


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model", ["nano", "yolov7-tiny", "yolo-rdp", "faster-rcnn", "flf-rcnn"])
def test_step_reduces_loss_in_mixed_precision(model, precision):
    network = make_model((128, 128), model=model)
    with open_device_context("cuda") as device_context:
        train_state = TrainState(network, TrainSettings(), dataclasses.replace(device_context, precision=precision))
        images = make_batch(network, 2)
        losses = torch.stack([train_state.step(*images, 3e-4) for _ in range(40)])
        assert flatten_weights(train_state).isfinite().all()
        assert losses[-5:].mean() < 0.9 * losses[:5].mean()


def test_train_resumes_and_prunes_on_cuda(synthetic_dataset, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"start_from": "neu-det", "epochs": 120, "device": "cuda"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "write_training_log", interrupt)
        train(synthetic_dataset, tmp_path, **options)
    assert train(synthetic_dataset, tmp_path, **options)["map50"] > 0.5
    result = prune(tmp_path, speedup=1.3, device="cuda", control=True)
    assert result["after"]["gflops"] < result["before"]["gflops"]
    assert result["after"]["map50"] > 0.5
