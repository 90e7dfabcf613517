import pytest
import torch

from flawline.models.checkpoint import load_checkpoint, load_weights, save_checkpoint
from tests.support.factories import make_model, make_random_pixels


@pytest.mark.parametrize(("strides", "cells"), [((16,), 24), ((8, 16, 32), 96 + 24 + 6)])
def test_load_checkpoint_reproduces_candidates(strides, cells, tmp_path):
    network = make_model((64, 96), channels=3, strides=strides)
    save_checkpoint(tmp_path / "a.safetensors", network, {})
    pixels = make_random_pixels(network)
    assert network.predict_candidates(pixels).shape == (2, cells, 6)
    assert torch.equal(
        load_checkpoint(tmp_path / "a.safetensors").network.predict_candidates(pixels),
        network.predict_candidates(pixels),
    )


def test_load_weights_rejects_unexpected_key():
    network = make_model()
    with pytest.raises(RuntimeError, match="stray"):
        load_weights(network, network.state_dict() | {"stray": torch.zeros(1)})
