import json

import cv2
import numpy as np
import pytest

from flawline.artifacts.model_file import ModelFile, ModelInfo
from flawline.imaging.preprocess import Tiling
from flawline.inference.backends.base import import_onnxruntime
from flawline.inference.detector import Detector
from flawline.inference.file_inference import predict_images
from flawline.inference.verdict import decide_verdict
from flawline.utils.errors import QualityError
from tests.support.anomaly_model import BACKGROUND, make_frame, write_anomaly_model


def open_detector(tmp_path, backend="onnxruntime", scale=None, **model_options):
    return Detector(write_anomaly_model(tmp_path / "model.onnx", **model_options), backend, scale=scale)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_detector_gives_connected_cells_as_regions(tmp_path, backend):
    pytest.importorskip(backend)
    frame = make_frame((16, 16, 48, 32, 204), (16, 32, 32, 48, 204), (96, 96, 100, 100, 255))
    detections = open_detector(tmp_path, backend)(frame)
    assert detections.labels == ["anomaly", "anomaly"]
    assert detections.anomaly_score == pytest.approx(1)
    assert detections.scores == pytest.approx([1, 0.8])
    assert detections.boxes.tolist() == [[96, 96, 112, 112], [16, 16, 48, 48]]
    assert detections.areas.tolist() == [256, 3 * 256]
    assert detections[1].outlines[0].tolist() == [[16, 16], [16, 48], [32, 48], [32, 32], [48, 32], [48, 16]]


def test_detector_scores_good_frame_without_regions(tmp_path):
    detections = open_detector(tmp_path)(make_frame())
    assert len(detections) == 0
    assert detections.anomaly_score == pytest.approx(BACKGROUND / 255)
    assert decide_verdict(detections, None).verdict == "PASS"


def test_detector_flags_exactly_at_the_score_of_the_graph(tmp_path):
    detector = open_detector(tmp_path, top_k=3)
    session = import_onnxruntime().InferenceSession(tmp_path / "model.onnx")
    frame = make_frame((0, 0, 8, 8, 255), (64, 64, 70, 70, 150))
    score = detector(frame).anomaly_score
    assert score == pytest.approx(session.run(["anomaly_score"], {"pixels": frame[None, ..., None]})[0][0])
    assert detector(frame, score).scores.tolist() == [score]
    assert len(detector(frame, float(np.nextafter(np.float32(score), np.float32(1))))) == 0


def test_detector_crops_map_to_letterboxed_frame(tmp_path):
    detector = open_detector(tmp_path)
    assert detector(make_frame(size=(256, 128))).anomaly_score <= BACKGROUND / 255 + 1e-6  # the padding is brighter
    detections = detector(make_frame((224, 96, 256, 128, 255), size=(256, 128)))
    assert detections.anomaly_map.shape == (16, 32)
    assert detections.boxes.tolist() == [[224, 96, 256, 128]]
    assert detections.areas.tolist() == [32 * 32]


@pytest.mark.parametrize("batch", [None, 1, 4])
@pytest.mark.parametrize("has_boxes", [False, True])
def test_detector_stitches_region_across_tiles(tmp_path, batch, has_boxes):
    tiling = batch and Tiling(scale=1, tile=(128, 128), frame=(200, 500), overlap=32, batch=batch)
    detector = open_detector(tmp_path, scale="tile", tiling=tiling, has_boxes=has_boxes)
    detections = detector(make_frame((30, 150, 470, 154, 255), (20, 20, 23, 23, 0), size=(500, 200)))
    assert sorted(detections.labels) == ["anomaly", "pit"][: 1 + has_boxes]
    assert detections.anomaly_map.shape == (50, 125)
    np.testing.assert_allclose(detections[detections.is_region].boxes, [[30, 150, 470, 154]], atol=16)


@pytest.mark.parametrize(
    ("patches", "expected_labels", "expected_verdict"),
    [
        ([], [], "PASS"),
        ([(0, 0, 4, 4, 255)], ["anomaly"], "REVIEW"),
        ([(0, 0, 4, 4, 255), (4, 4, 8, 8, 5)], ["pit"], "REJECT"),
        ([(0, 0, 4, 4, 255), (100, 100, 104, 104, 5)], ["anomaly", "pit"], "REJECT"),
        ([(0, 0, 128, 128, 255), (4, 4, 8, 8, 5)], ["anomaly", "pit"], "REJECT"),
    ],
)
def test_detector_with_classes_reviews_only_unknown_regions(tmp_path, patches, expected_labels, expected_verdict):
    detections = open_detector(tmp_path, has_boxes=True)(make_frame(*patches))
    assert detections.select_best_per_spot().labels == expected_labels
    assert decide_verdict(detections, None).verdict == expected_verdict


def test_detector_refuses_map_that_is_not_finite(tmp_path):
    detector = open_detector(tmp_path)
    slot, transform = detector.preprocess(make_frame())
    with pytest.raises(QualityError, match="not finite"):
        detector.postprocess(slot, np.full((64, 5), np.nan, np.float32), transform)


def test_predict_images_reports_score_outline_and_area(tmp_path):
    cv2.imwrite(str(tmp_path / "part.png"), make_frame((16, 16, 20, 20, 255)))
    (prediction,) = predict_images(write_anomaly_model(tmp_path / "model.onnx"), tmp_path / "part.png")
    record = json.loads(json.dumps(prediction.to_json()))
    assert (record["verdict"], record["anomaly_score"]) == ("REJECT", 1)
    outline = [[16, 16], [16, 32], [32, 32], [32, 16]]
    assert record["detections"] == [
        {"box": [16, 16, 32, 32], "score": 1, "label": "anomaly", "outline": outline, "area": 256}
    ]


@pytest.mark.parametrize("change", [{"task": "detect"}, {"anomaly": None}, {"classes": ("crack",)}])
def test_model_info_refuses_inconsistent_anomaly_fields(tmp_path, change):
    info = ModelFile.read(write_anomaly_model(tmp_path / "model.onnx")).info
    with pytest.raises(ValueError, match="`anomaly`"):
        ModelInfo.model_validate(info.model_dump() | change)
