import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flawline import Detector, FlawlineError, Frame
from flawline.artifacts.model_file import ModelFile
from flawline.export import export
from flawline.inference.backends.parity import check_outputs
from flawline.inference.backends.tensorrt.builder import build_plan, get_engine_cache_path
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY
from flawline.utils.errors import DeviceError
from tests.support.factories import assert_same_detections
from tests.support.fake_gpu import CudaUsageError
from tests.support.station import FakeCamera, build_station

FP16 = PACKAGED_MODELS_DIRECTORY / "neu-det/tensorrt-fp16.onnx"
TARGETS = ("fp32", "tensorrt-fp16", "tensorrt-int8")


@pytest.fixture(scope="module")
def expected(frames):
    all_detections = list(map(Detector(FP16, "onnxruntime", threshold=0.02), frames))
    assert len({detections.boxes.tobytes() for detections in all_detections}) > len(frames) / 2  # reveals swaps
    return all_detections


@pytest.mark.parametrize("target", TARGETS)
def test_build_plan_builds_pruned_models_with_real_builder(target, finished_run):
    trt = pytest.importorskip("tensorrt_rtx")
    for directory in (PACKAGED_MODELS_DIRECTORY / "neu-det", finished_run / "export"):
        file = ModelFile.read(directory / f"{target}.onnx")
        assert file.info.origin["stage"] == "prune"
        plan = build_plan(file, trt)
        assert len(plan) > file.info.params / 2
        assert file.info.identity.encode() in plan


def test_build_plan_rejects_cpu_int8_file():
    with pytest.raises(FlawlineError, match=r"cpu-int8\.onnx"):
        build_plan(
            ModelFile.read(PACKAGED_MODELS_DIRECTORY / "neu-det/cpu-int8.onnx"), pytest.importorskip("tensorrt_rtx")
        )


@pytest.mark.parametrize(("driver", "version"), [("cuda-bindings", "11.4.1"), ("pycuda", "10.3.0")])
def test_tensorrt_backend_matches_reference_when_pipelined(fake_gpu, frames, expected, driver, version):
    gpu = fake_gpu(driver, version).gpu
    detector = Detector("neu-det", threshold=0.02, pipelined=True)
    assert (detector.backend.name, detector.info.target) == ("tensorrt", "tensorrt-fp16")
    gpu.graph_launch_count = 0
    for detections, reference in zip(detector.stream(frames), expected, strict=True):
        assert_same_detections(detections, reference)
    assert gpu.max_busy_stream_count == 2
    assert gpu.graph_launch_count == (len(frames) if driver == "cuda-bindings" else 0)
    detector.close()
    assert not gpu.device_memory
    assert gpu.depth == 0


def test_tensorrt_backend_close_frees_resources_with_frame_in_flight(fake_gpu, frames):
    gpu = fake_gpu().gpu
    detector = Detector(FP16, pipelined=True)
    detector.submit(frames[0])
    detector.close()
    assert not any([gpu.device_memory, gpu.pinned_memory, gpu.streams, gpu.graphs])
    with pytest.raises(FlawlineError, match="closed"):
        detector(frames[0])


def test_tensorrt_backend_runs_without_graph_after_failed_capture(fake_gpu, frames, expected):
    trt = fake_gpu()
    trt.capturable = False
    with ThreadPoolExecutor(3) as pool:
        for detections, reference in zip(pool.map(Detector(FP16, threshold=0.02), frames), expected, strict=True):
            assert_same_detections(detections, reference)
    assert trt.gpu.graph_launch_count == 0


def test_fake_gpu_rejects_misuse(fake_gpu):
    gpu = fake_gpu().gpu
    backend = Detector(FP16).backend
    backend.start_inference(0)
    backend.inputs[0][...] = 7
    with pytest.raises(CudaUsageError, match="changed while it was in flight"):
        backend.wait_for_output(0)
    with pytest.raises(CudaUsageError, match="no context"):
        gpu.allocate(16)
    gpu.push()
    with pytest.raises(CudaUsageError, match="sizes differ"):
        gpu.upload(gpu.allocate(16), gpu.pin(8).ctypes.data, 8, next(iter(gpu.streams)))
    with pytest.raises(CudaUsageError, match="not pinned"):
        gpu.upload(gpu.allocate(16), np.zeros(16, np.uint8).ctypes.data, 16, next(iter(gpu.streams)))


def test_engine_cache_rebuilds_for_other_version_gpu_or_truncated_file(fake_gpu, capfd):
    trt = fake_gpu()
    Detector(FP16)
    Detector(FP16)
    assert trt.builds == 1
    cache_path = get_engine_cache_path(ModelFile.read(FP16), trt.__version__, "Stand-in GPU with 8 SMs")
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    Detector(FP16)
    assert trt.builds == 2
    assert f"{cache_path} is cut off" in capfd.readouterr().err
    trt.gpu.multiprocessors = 16
    Detector(FP16)
    trt.__version__ = "10.16.2"
    Detector(FP16)
    assert trt.builds == 4


def test_engine_cache_ignores_threshold_changes(fake_gpu, tmp_path):
    import onnx

    trt = fake_gpu()
    info = Detector(FP16).info
    ModelFile.write(tmp_path / "tuned.onnx", onnx.load(FP16), info.model_copy(update={"thresholds": (0.9,) * 6}))
    assert Detector(tmp_path / "tuned.onnx").info.thresholds == (0.9,) * 6
    assert trt.builds == 1


@pytest.mark.usefixtures("cached_onnx_graph")
def test_export_builds_engines_tied_to_their_model(fake_gpu, v1_fixture_directory, tmp_path, capfd):
    trt = fake_gpu()
    result = export(v1_fixture_directory / "run", data=v1_fixture_directory / "images", targets=TARGETS)
    assert result["targets"]["tensorrt-int8"]["scored_with"] == "tensorrt int8"
    shutil.rmtree(tmp_path / "cache")
    assert Detector(result["engines"]["tensorrt-fp16"]).info.target == "tensorrt-fp16"
    assert trt.builds == 2

    shutil.rmtree(tmp_path / "cache")
    shutil.copy(result["engines"]["tensorrt-int8"], result["engines"]["tensorrt-fp16"])
    Detector(result["engines"]["tensorrt-fp16"])
    assert trt.builds == 3
    assert "built for another model" in capfd.readouterr().err


@pytest.mark.usefixtures("cached_onnx_graph")
@pytest.mark.parametrize("can_build", [False, True])
def test_export_rejects_incorrect_engine_but_not_failed_build(can_build, fake_gpu, v1_fixture_directory):
    trt = fake_gpu()
    trt.distort = np.zeros_like
    if not can_build:
        trt.Builder.build_serialized_network = lambda *_: None
    result = export(v1_fixture_directory / "run", data=v1_fixture_directory / "images", targets=["tensorrt-fp16"])
    assert (result["engines"], result["rejected"]) == ({}, ["tensorrt-fp16"] if can_build else [])
    assert result["targets"]["tensorrt-fp16"]["scored_with"] == "onnxruntime fp16"


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(
    "distort",
    [
        lambda rows: rows * ([1] * 4 + [0.5] * 6),
        lambda rows: rows * np.nan,
        lambda rows: rows * ([1.3] * 4 + [1] * 6),
        lambda rows: rows + ([0] * 9 + [0.5]),
    ],
)
def test_tensorrt_backend_rejects_incorrect_engine_without_caching(target, distort, fake_gpu, empty_cache):
    fake_gpu().distort = distort
    with pytest.raises(FlawlineError, match="differs from ONNX Runtime"):
        Detector(FP16.with_stem(target))
    assert not list(empty_cache.rglob("*.engine"))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_check_outputs_tolerates_rounding_of_precision(target):
    exact = Detector(FP16.with_stem("fp32"), "onnxruntime").backend
    exact.precision = target.rpartition("-")[2]
    assert check_outputs(exact, ModelFile.read(FP16.with_stem(target))).score > 0


def test_station_faults_and_stops_after_gpu_crash(fake_gpu, frames):
    gpu = fake_gpu().gpu
    camera = FakeCamera()
    station = build_station(camera, "", Detector(FP16))
    gpu.crashed = True
    with ThreadPoolExecutor(1) as pool, pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        future = pool.submit(station.run, threading.Event())
        camera.push_items(Frame(frames[0]))
        future.result()
    assert [result.verdict for result in station.results] == ["FAULT"]


def test_open_backend_reports_unusable_tensorrt(fake_gpu, capfd):
    fake_gpu(version="8.6.2")
    with pytest.raises(FlawlineError, match=r"older than 10\.3"):
        Detector("neu-det", "tensorrt")
    fake_gpu().usable = False
    with pytest.raises(FlawlineError, match="cannot use this GPU"):
        Detector("neu-det")
    fake_gpu(driver=None)
    assert Detector("neu-det").backend.name != "tensorrt"
    assert "Running on the CPU" in capfd.readouterr().err
