"""Lists the named models with their cost: the function behind `flawline models`."""

from typing import Any

from flawline.imaging.preprocess import InputSpec
from flawline.models.config import MODELS, ModelConfig
from flawline.models.detection_model import DetectionModel
from flawline.models.flops import count_gflops, count_parameters
from flawline.train.settings import TrainSettings


def list_models(classes: int = 6, size: int = 640) -> list[dict[str, Any]]:
    """Return each model's `name`, `params` and `gflops`, for `classes` classes and a colour input of side `size` px."""
    TrainSettings.resolve(None, {"size": size})  # validates `size`
    spec = InputSpec(height=size, width=size, channels=3)
    class_names = tuple(map(str, range(classes)))
    records = []
    for name, architecture in MODELS.items():
        model = DetectionModel(ModelConfig(family=name, architecture=architecture, classes=class_names, input=spec))
        model.to("meta")  # the cost depends only on shapes
        records.append({"name": name, "params": count_parameters(model), "gflops": count_gflops(model)})
    return records
