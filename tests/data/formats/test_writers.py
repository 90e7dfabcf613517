"""Pre-labels in each output format."""

import numpy as np
import pytest

from flawline.artifacts.model_file import ModelFile
from flawline.data.formats.writers import PrelabelWriter
from flawline.data.loader import load_dataset
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY
from tests.support.annotations import BOX, make_coco, write_files
from tests.support.factories import make_detections


@pytest.mark.parametrize("format_name", ["voc", "yolo", "coco"])
def test_prelabel_writer_round_trips_detections(format_name, tmp_path):
    labels = make_coco(["a.png"], [(0, 900000), (0, 5)], {1: "unused", 900000: "<划痕>", 5: "no"})
    source = load_dataset(write_files(tmp_path / "old", {"a.png": None, "all.json": labels}))
    changes = {"classes": source.classes, "label_ids": source.label_ids}
    info = ModelFile.read(PACKAGED_MODELS_DIRECTORY / "neu-det/fp32.onnx").info.model_copy(update=changes)
    images = [write_files(tmp_path / "new", {f"{lot}/a.png": None}) / lot / "a.png" for lot in ("one", "two")]
    prelabels = PrelabelWriter(tmp_path / "new/labels", format_name, images, info)
    prelabels.add(images[0], make_detections([BOX, [1, 2, 3, 4]], [0.9, 0.8], [0, 1], info.classes))
    prelabels.add(images[1], make_detections(classes=info.classes))
    prelabels.write()
    dataset = load_dataset(tmp_path / "new")
    assert [sample.labels for sample in dataset.samples] == [("<划痕>", "no"), ()]
    np.testing.assert_allclose(dataset.samples[0].boxes, [BOX, [1, 2, 3, 4]], atol=1e-3)
    assert format_name != "coco" or dataset.label_ids == source.label_ids
