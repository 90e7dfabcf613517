import numpy as np
import pytest

from flawline.data.loader import load_dataset
from flawline.data.splits import assign_missing_splits
from flawline.imaging.anchors import YOLO_ANCHORS
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.config import MODELS
from flawline.train.autoanchor import choose_anchors
from flawline.train.model_init import build_initial_model
from flawline.train.settings import TrainSettings


def test_choose_anchors_refits_only_if_default_anchors_miss():
    architecture = MODELS["yolov7-tiny"]
    rng = np.random.default_rng(0)
    assert "anchor_shapes" not in choose_anchors(architecture, TrainSettings(), np.reshape(YOLO_ANCHORS, (-1, 2)))
    scratches = rng.uniform([300, 2], [600, 4], (200, 2))
    shapes = np.reshape(choose_anchors(architecture, TrainSettings(), scratches)["anchor_shapes"], (-1, 2))
    assert (np.abs(np.log(scratches[:, None] / shapes)).max(axis=2).min(axis=1) < np.log(1.5)).all()


@pytest.mark.parametrize(("model", "fitted"), [("flf-rcnn", None), ("yolov7-tiny", True)])
def test_aab_am_ratios_are_fitted_and_stored(model, fitted, synthetic_dataset, tmp_path):
    settings = TrainSettings(model=model, backbone="elan-tiny", width=16, aab_am=fitted, ratio_count=4)
    save_checkpoint(
        tmp_path / "a.safetensors",
        build_initial_model(assign_missing_splits(load_dataset(synthetic_dataset)), settings, None)[0],
        {},
    )
    network = load_checkpoint(tmp_path / "a.safetensors").network
    ratios = network.config.architecture.anchor_ratios
    first = network.head.anchors[:4]
    sizes = first[:, 3:] if fitted else first[:, 2:] - first[:, :2]
    assert ratios[0] < 0.5 < 2 < ratios[3]
    assert (sizes[:, 1] / sizes[:, 0]).tolist() == pytest.approx(ratios, rel=1e-4)
