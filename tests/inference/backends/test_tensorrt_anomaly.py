"""TensorRT with a graph that has further outputs beside its candidates."""

import pytest

from flawline import Detector
from flawline.artifacts.model_file import ModelFile
from flawline.inference.backends.tensorrt.builder import build_plan
from tests.support.anomaly_model import make_frame, write_anomaly_model


def test_tensorrt_backend_binds_anomaly_outputs(fake_gpu, tmp_path):
    gpu = fake_gpu("cuda-bindings", "11.4.1").gpu
    detector = Detector(write_anomaly_model(tmp_path / "model.onnx"), "tensorrt", pipelined=True)
    good, defective = detector.stream([make_frame(), make_frame((16, 16, 20, 20, 255))])
    assert (len(good), defective.boxes.tolist()) == (0, [[16, 16, 32, 32]])
    detector.close()
    assert not gpu.device_memory


def test_build_plan_builds_anomaly_outputs_with_real_builder(tmp_path):
    file = ModelFile.read(write_anomaly_model(tmp_path / "model.onnx"))
    plan = build_plan(file, pytest.importorskip("tensorrt_rtx"))
    assert all(name in plan for name in (b"candidates", b"anomaly_map", b"anomaly_score"))
