import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from flawline import Detector, FlawlineError
from flawline.artifacts.model_file import ModelFile
from flawline.inference.backends.registry import BACKENDS, get_unavailable_reason
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY, read_accepted_model_files
from tests.support.factories import assert_same_detections

NEU_DET = PACKAGED_MODELS_DIRECTORY / "neu-det"


@pytest.fixture(params=["openvino", "onnxruntime"])
def backend(request):
    if reason := get_unavailable_reason(request.param):
        pytest.skip(reason)
    return request.param


def test_detector_gives_one_result_for_every_image_representation(backend, frames, tmp_path):
    detector = Detector("neu-det", backend, threshold=0.02)
    frame = frames[1]
    cv2.imwrite(str(tmp_path / "frame.png"), frame)
    expected = detector(frame)
    assert len(expected)
    representations = [frame[..., 0], frame[..., :1], cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA), np.asfortranarray(frame)]
    for mode in ("P", "RGBA"):
        Image.fromarray(frame[..., 0]).convert(mode).save(tmp_path / f"{mode}.png")
        representations.append(tmp_path / f"{mode}.png")
    for representation in [*representations, tmp_path / "frame.png", str(tmp_path / "frame.png")]:
        detector(np.zeros((50, 300), np.uint8))  # another size in between must leave no stale pixels
        assert_same_detections(detector(representation), expected)


def test_predict_gives_same_result_for_single_image_and_directory(run_cli, frames, tmp_path):
    for index, frame in enumerate(frames):
        cv2.imwrite(str(tmp_path / f"{index}.png"), frame)
    single, batch = (
        run_cli("predict", "neu-det", path, "--threshold", 0.02, "--json") for path in (tmp_path / "0.png", tmp_path)
    )
    scores = [[detection["score"] for detection in result.json_lines[0]["detections"]] for result in (single, batch)]
    assert scores[0] and scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_detector_returns_boxes_in_source_pixels(frames):
    detector = Detector("neu-det", threshold=0.02)
    large = cv2.resize(frames[1], None, fx=4, fy=4, interpolation=cv2.INTER_NEAREST)
    np.testing.assert_allclose(detector(large).boxes, 4 * detector(frames[1]).boxes, atol=0.01)


def test_detector_stream_and_threads_match_direct_calls(backend, frames):
    detector = Detector("neu-det", backend, threshold=0.02, pipelined=True)
    expected = list(map(detector, frames))
    next(detector.stream(frames))  # an abandoned stream must release its slots
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(detector, frames))
    for reference, *others in zip(expected, detector.stream(frames), threaded, strict=True):
        for detections in others:
            assert_same_detections(detections, reference)


@pytest.mark.parametrize(
    "image",
    [None, np.zeros((0, 9), np.uint8), np.zeros((2, 9, 9, 3), np.uint8), np.zeros((9, 9)), np.zeros((9, 9), np.uint16)],
)
def test_detector_rejects_invalid_image(image):
    with pytest.raises(FlawlineError):
        Detector("neu-det", "onnxruntime")(image)


def test_detector_skips_rejected_model_file(tmp_path):
    directory = shutil.copytree(NEU_DET, tmp_path / "export")

    def update_metadata(target, **changes):
        path = directory / f"{target}.onnx"
        ModelFile.write(path, onnx.load(path), ModelFile.read(path).info.model_copy(update=changes))

    def list_accepted_targets():
        target_lists = [BACKENDS[name].get_preferred_targets() for name in ("onnxruntime", "tensorrt")]
        return [
            [file.info.target for file in read_accepted_model_files(directory, targets)] for targets in target_lists
        ]

    update_metadata("cpu-int8", rejected=None)
    assert list_accepted_targets() == [["fp32", "cpu-int8"], ["tensorrt-fp16", "fp32"]]
    update_metadata("cpu-int8", rejected="over budget")
    update_metadata("tensorrt-fp16", rejected="over budget")
    assert Detector(directory, "onnxruntime").info.target == "fp32"
    assert list_accepted_targets() == [["fp32"], ["fp32"]]


def test_detector_rejects_weights_changed_after_export(tmp_path):
    model = onnx.load(NEU_DET / "fp32.onnx")
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    onnx.save(model, tmp_path / "edited.onnx")
    with pytest.raises(FlawlineError, match="changed after export"):
        Detector(tmp_path / "edited.onnx")


def test_detector_prefers_packaged_model_to_data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "neu-det").mkdir()
    assert "crazing" in Detector("neu-det").classes


def test_detector_imports_no_pytorch_and_no_telemetry():
    code = (
        "import os, sys, numpy, flawline\n"
        "for backend in ('auto', 'onnxruntime'): flawline.Detector('neu-det', backend)(numpy.zeros((9, 9), 'uint8'))\n"
        "assert not any(sys.modules.get(name) for name in ('torch', 'openvino_telemetry'))\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", "import os; os.environ.pop('ORT_DISABLE_TELEMETRY')\n" + code], check=True)


def test_packaged_model_is_small_and_credits_its_sources():
    assert sum(path.stat().st_size for path in NEU_DET.iterdir()) <= 10_000_000
    card = (NEU_DET / "README.md").read_text()
    assert all(fact in card for fact in ("Northeastern University", "Apache-2.0", "mobilenetv4_conv_small"))


def test_detector_default_thresholds_are_read_only():
    detector = Detector("neu-det", "onnxruntime", threshold=0.3)
    assert detector.thresholds == (0.3,) * 6
    with pytest.raises(AttributeError):
        detector.thresholds = (0.9,) * 6
