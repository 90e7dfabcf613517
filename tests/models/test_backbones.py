import argparse
import copy
import itertools
import socket
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from flawline import FlawlineError
from flawline.models.backbones import build_backbone
from flawline.models.backbones.lsnet_blocks import apply_small_kernel_aggregation
from flawline.models.config import MODELS
from tests.support.factories import make_model

REXNET = MODELS["yolo-rdp"].backbone


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_published_lsnet_state():
    """Random tensors under the names and in the shapes of LSNet-T's ImageNet file."""
    state = {}

    def add_layer(name, *shape):
        state[f"{name}.weight"] = torch.rand(shape)
        state[f"{name}.bias"] = torch.rand(shape[0])

    def add_norm(name, width):
        add_layer(name, width)
        state.update({f"{name}.running_{key}": torch.rand(width) for key in ("mean", "var")})
        state[f"{name}.num_batches_tracked"] = torch.tensor(1)

    def add_conv_norm(name, outputs, inputs, kernel=1):
        state[f"{name}.c.weight"] = torch.rand(outputs, inputs, kernel, kernel)
        add_norm(f"{name}.bn", outputs)

    for index, shape in zip((0, 2, 4), ((16, 3), (32, 16), (64, 32)), strict=True):
        add_conv_norm(f"patch_embed.{index}", *shape, 3)
    for stage, previous_width, width, depth in ((2, 64, 128, 2), (3, 128, 256, 8), (4, 256, 384, 10)):
        add_conv_norm(f"blocks{stage}.0", previous_width, 1, 3)
        add_conv_norm(f"blocks{stage}.1", width, previous_width)
        for index in range(depth):
            block = f"blocks{stage}.{index + 2}"
            half = width // 2
            mixer = f"{block}.mixer"
            add_conv_norm(f"{block}.ffn.m.pw1", 2 * width, width)
            add_conv_norm(f"{block}.ffn.m.pw2", width, 2 * width)
            if index % 2 == 0:
                add_conv_norm(f"{mixer}.conv", width, 1, 3)
                add_conv_norm(f"{mixer}.conv1", width, 1)
                add_layer(f"{block}.se.fc1", width // 4, width, 1, 1)
                add_layer(f"{block}.se.fc2", width, width // 4, 1, 1)
            elif stage < 4:
                add_conv_norm(f"{mixer}.lkp.cv1", half, width)
                add_conv_norm(f"{mixer}.lkp.cv2", half, 1, 7)
                add_conv_norm(f"{mixer}.lkp.cv3", half, half)
                add_layer(f"{mixer}.lkp.cv4", 9 * width // 8, half, 1, 1)
                add_layer(f"{mixer}.lkp.norm", 9 * width // 8)
                add_norm(f"{mixer}.bn", width)
            else:
                add_conv_norm(f"{mixer}.m.qkv", 128 + width, width)
                add_conv_norm(f"{mixer}.m.dw", 64, 1, 3)
                add_conv_norm(f"{mixer}.m.proj.1", width, width)
                state[f"{mixer}.m.attention_biases"] = torch.rand(4, 16)
                state[f"{mixer}.m.attention_bias_idxs"] = torch.zeros(16, 16, dtype=torch.long)
    add_norm("head.bn", 384)
    add_layer("head.l", 1000, 384)
    return state


def test_small_kernel_aggregation_matches_direct_loop():
    x = torch.randn(1, 16, 3, 4)
    kernels = torch.randn(1, 2 * 9, 3, 4)
    expected = torch.zeros_like(x)
    for c, y, z, row, column in itertools.product(range(16), range(3), range(4), range(3), range(3)):
        if 0 <= y + row - 1 < 3 and 0 <= z + column - 1 < 4:
            expected[0, c, y, z] += (
                x[0, c, y + row - 1, z + column - 1] * kernels[0, c % 2 * 9 + 3 * row + column, y, z]
            )
    torch.testing.assert_close(apply_small_kernel_aggregation(x, kernels), expected)


def test_rexnet_split_projections_match_timm_features(tmp_path):
    original = timm.create_model(REXNET)
    rgb = torch.randint(0, 256, (4, 3, 64, 64)).float()
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
    torch.optim.swa_utils.update_bn([(rgb / 255 - mean) / std], original)
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    body = build_backbone(REXNET, (8, 16, 32), 3, tmp_path / "model.safetensors").eval().body
    stem = original.eval().stem((rgb / 255 - mean) / std)
    torch.testing.assert_close(body.stem(rgb.flip(1))[..., 1:, 1:], stem[..., 1:, 1:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(body.features(stem), original.features[:-1](stem), atol=1e-3, rtol=1e-3)


def test_lsnet_loads_published_layout_strictly(tmp_path):
    state = make_published_lsnet_state()
    assert sum(v.numel() for k, v in state.items() if k.endswith(("weight", "bias", "biases"))) == 11_409_832
    torch.save({"model": state, "args": argparse.Namespace(model="lsnet_t")}, tmp_path / "lsnet_t.pth")
    loaded = build_backbone("lsnet-t", None, 1, tmp_path / "lsnet_t.pth").state_dict()
    adapted = ("patch_embed.0.", "attention_biases")
    assert all(torch.equal(v, state[k]) for k, v in loaded.items() if not any(part in k for part in adapted))
    table = "blocks4.3.mixer.m.attention_biases"
    torch.testing.assert_close(loaded[table][:, [0, 13, -1]], state[table][:, [0, 3, -1]])

    broken = copy.copy(state)
    del broken["blocks3.3.mixer.lkp.cv4.bias"]
    torch.save(broken, tmp_path / "broken.pth")
    with pytest.raises(FlawlineError, match=r"broken\.pth does not hold weights for lsnet-t"):
        build_backbone("lsnet-t", None, 3, tmp_path / "broken.pth")


def test_timm_backbone_folds_normalization_and_rejects_incomplete_weights(tmp_path):
    torch.manual_seed(0)
    original = timm.create_model(MODELS["nano"].backbone).eval()
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    body = make_model(channels=3, weights=tmp_path / "weights.safetensors").backbone.body
    rgb = torch.randint(0, 256, (1, 3, 32, 32)).float()
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
    expected = original.bn1(original.conv_stem((rgb / 255 - mean) / std))
    actual = body.bn1(body.conv_stem(rgb.flip(1)))
    torch.testing.assert_close(actual[..., 1:, 1:], expected[..., 1:, 1:], atol=1e-4, rtol=1e-4)  # off the padding

    partial = load_file(tmp_path / "weights.safetensors")
    del partial["blocks.1.0.conv.weight"]
    save_file(partial, tmp_path / "foreign.safetensors")
    with pytest.raises(FlawlineError, match=r"foreign\.safetensors"):
        make_model(weights=tmp_path / "foreign.safetensors")


def test_timm_backbone_loads_cached_weights_without_connection(tmp_path, monkeypatch):
    original = timm.create_model(MODELS["nano"].backbone)
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(tmp_path / "model.safetensors"))
    monkeypatch.setattr(socket, "socket", None)
    body = build_backbone(MODELS["nano"].backbone, (8, 16, 32), 3, True).body
    assert torch.equal(body.blocks[1][0].conv.weight, original.blocks[1][0].conv.weight)


def test_train_reports_unreachable_hub_without_using_random_weights(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        command = [sys.executable, "-m", "flawline", "train", synthetic_dataset, "--out", tmp_path / "run"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2
    assert "--no-pretrained" in process.stderr.splitlines()[-1]
    assert len(process.stderr.splitlines()) == 2  # the data's summary, and the error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name", sorted({architecture.backbone for architecture in MODELS.values()} - {"lsnet-s", "lsnet-b"})
)
def test_get_stage_layers_matches_feature_dependencies(name):
    backbone = build_backbone(name, None, 1, False)
    stages = [
        {p for layer in layers for p in layer.parameters(recurse=False)} for layers in backbone.get_stage_layers()
    ]
    parameters = list(backbone.parameters())
    for count, feature in enumerate(backbone(torch.rand(2, 1, 64, 128)), 1):
        gradients = torch.autograd.grad(feature.sum(), parameters, allow_unused=True, retain_graph=True)
        used = {parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
        assert used == set().union(*stages[:count])
