import pytest
import torch

from flawline.imaging.preprocess import InputSpec
from flawline.models.config import MODELS, ModelConfig
from flawline.models.detection_model import DetectionModel
from flawline.models.flops import count_parameters

REXNET = MODELS["yolo-rdp"].backbone


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("model", "parts", "classes", "published", "foldable"),  # the last are YOLOv7's learned vectors
    [
        ("yolov7-tiny", {}, 6, 6_028_518, 995),
        ("yolov7-tiny", {"backbone": REXNET}, 6, 6_652_519, 995),
        ("yolov7-tiny", {"backbone": REXNET, "neck": "slim-pan"}, 6, 4_715_495, 483),
        ("yolo-rdp", {}, 6, 6_643_295, 1251),
        ("flf-rcnn", {}, 20, 29_050_190, 0),
        ("flf-rcnn", {"neck": "fpn"}, 20, 28_197_710, 0),
        ("flf-rcnn-s", {}, 20, 33_779_878, 0),
        ("flf-rcnn-b", {}, 20, 40_940_398, 0),
    ],
)
def test_count_parameters_matches_published_counts(model, parts, classes, published, foldable):
    architecture = MODELS[model].model_copy(update=parts)
    spec = InputSpec(height=64, width=64, channels=3)
    network = DetectionModel(
        ModelConfig(family=model, architecture=architecture, classes=tuple(map(str, range(classes))), input=spec)
    )
    assert count_parameters(network) == published - foldable
