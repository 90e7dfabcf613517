"""The CUDA layer and the back end on a real GPU, with TensorRT, or else with TensorRT-RTX, which has the same calls."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from flawline import Detector
from flawline.inference.backends.tensorrt import availability
from flawline.inference.backends.tensorrt import backend as tensorrt_backend
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY
from flawline.utils.errors import DeviceError
from tests.support.factories import assert_same_detections

pytestmark = pytest.mark.gpu
FP16 = PACKAGED_MODELS_DIRECTORY / "neu-det/tensorrt-fp16.onnx"


@pytest.fixture
def driver():
    try:
        driver = availability.open_driver()
    except DeviceError as error:
        pytest.skip(str(error))
    yield driver
    driver.close()


@pytest.fixture
def real_tensorrt(driver, monkeypatch):
    if not find_spec("tensorrt"):
        if "RTX" not in driver.gpu_name:
            pytest.skip("TensorRT is not installed, and TensorRT-RTX runs only on RTX GPUs")
        trt = pytest.importorskip("tensorrt_rtx")
        for module in (availability, tensorrt_backend):
            monkeypatch.setattr(module, "import_tensorrt", lambda: trt)


def create_round_trip(driver):
    host_input, host_output = (driver.allocate_pinned((3, 500, 7), np.dtype(np.float32)) for _ in range(2))
    address = driver.allocate_device(host_input.nbytes)
    stream = driver.create_stream()

    def enqueue():
        driver.upload(address, host_input, stream)
        driver.download(host_output, address, stream)

    return host_input, host_output, stream, enqueue


def test_driver_graph_copies_new_data_from_any_thread(driver):
    with driver.activate_context():
        host_input, host_output, stream, enqueue = create_round_trip(driver)
        launch = driver.capture_graph(stream, enqueue)

    def copy_random_data(seed):
        host_input[...] = np.random.default_rng(seed).random(host_input.shape)
        with driver.activate_context():
            launch()
            driver.synchronize(stream)
        np.testing.assert_array_equal(host_output, host_input)

    for seed in range(3):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_random_data, seed).result()


def test_driver_works_after_failed_capture(driver):
    with driver.activate_context():
        host_input, host_output, stream, enqueue = create_round_trip(driver)
        assert driver.capture_graph(stream, lambda: driver.synchronize(stream)) is None
        host_input[...] = 7
        enqueue()
        driver.synchronize(stream)
    assert (host_output == 7).all()


@pytest.mark.usefixtures("real_tensorrt")
@pytest.mark.parametrize("target", ["fp32", "tensorrt-fp16"])
def test_tensorrt_backend_matches_onnxruntime(target, frames):
    detectors = [Detector(FP16.with_stem(target), backend) for backend in ("tensorrt", "onnxruntime")]
    for frame in frames:
        actual, reference = (detector.backend.run_inference(detector.preprocess(frame)[0]) for detector in detectors)
        np.testing.assert_allclose(actual[:, :4], reference[:, :4], atol=2)
        np.testing.assert_allclose(actual[:, 4:], reference[:, 4:], atol=0.02)


@pytest.mark.usefixtures("real_tensorrt")
@pytest.mark.parametrize("target", ["tensorrt-fp16", "tensorrt-int8"])
def test_tensorrt_backend_gives_same_detections_when_pipelined(target, frames):
    expected = list(map(Detector(FP16.with_stem(target), "tensorrt", threshold=0.02), frames))
    detector = Detector(FP16.with_stem(target), "tensorrt", threshold=0.02, pipelined=True)
    assert all(slot.graph for slot in detector.backend._slots)
    for detections, reference in zip(detector.stream(frames * 20), expected * 20, strict=True):
        assert_same_detections(detections, reference)
    detector.close()
