import pytest
import torch

from flawline import FlawlineError
from flawline.data.loader import load_dataset
from flawline.data.splits import assign_missing_splits
from flawline.inference.model_resolver import resolve_checkpoint_path
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.train.model_init import build_initial_model
from flawline.train.settings import TrainSettings
from tests.support.factories import make_model, make_random_pixels


@pytest.mark.parametrize("model", ["yolov7-tiny", "faster-rcnn"])
def test_build_initial_model_keeps_logits_of_reordered_classes(model, synthetic_dataset, tmp_path):
    source = make_model((96, 96), classes=("a", "b"), model=model, backbone="elan-tiny", width=16, proposals=16)
    save_checkpoint(tmp_path / "source.safetensors", source, {})
    dataset = assign_missing_splits(load_dataset(synthetic_dataset))
    dataset.classes[:] = ["b", "new", "a"]
    network = build_initial_model(dataset, TrainSettings(proposals=16), tmp_path / "source.safetensors")[0].eval()
    resized, _ = build_initial_model(dataset, TrainSettings(size=320), tmp_path / "source.safetensors")
    assert resized.config.architecture.proposals == 250
    pixels = make_random_pixels(source, 1)
    old, new = (next(x for x in net(pixels)[-2:] if x.ndim == 3) for net in (source, network))
    torch.testing.assert_close(new[..., [2, 0]], old[..., :2])
    torch.testing.assert_close(new[..., 3:], old[..., 2:])  # a two-stage head's background


def test_build_initial_model_keeps_pruned_widths_and_matching_classes(synthetic_dataset):
    start_checkpoint = resolve_checkpoint_path("neu-det")
    source = load_checkpoint(start_checkpoint).network
    dataset = assign_missing_splits(load_dataset(synthetic_dataset))
    dataset.classes[:] = ["new", "scratches"]
    network, _ = build_initial_model(dataset, TrainSettings(), start_checkpoint)
    torch.testing.assert_close(network.backbone.state_dict(), source.backbone.state_dict())
    old, new = (model.head.class_predictors[0].weight for model in (source, network))
    assert len(new) == 2
    assert torch.equal(new[1], old[source.config.classes.index("scratches")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "yolov7-tiny", "strides": (16,)}, "the neck elan-pan has fixed levels"),
        ({"proposals": 16}, "the head distribution uses none"),
        ({"aab_am": True}, "the head distribution has none"),
    ],
)
def test_build_initial_model_rejects_setting_without_capability(options, message, synthetic_dataset):
    dataset = assign_missing_splits(load_dataset(synthetic_dataset))
    with pytest.raises(FlawlineError, match=message):
        build_initial_model(dataset, TrainSettings(pretrained=False, **options), None)
