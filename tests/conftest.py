import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest
from hypothesis import settings

from flawline.cli import main
from flawline.data.synthetic import write_synthetic_dataset
from flawline.imaging.synthetic import generate_synthetic_frames
from flawline.inference.backends.base import import_onnxruntime, import_openvino
from tests.support.factories import V1_FIXTURE_DIRECTORY
from tests.support.fake_cuda import make_bindings_module, make_pycuda_module
from tests.support.fake_gpu import FakeGpu
from tests.support.fake_tensorrt import make_tensorrt_module

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
import_onnxruntime()
if find_spec("openvino"):  # a Jetson has none
    import_openvino()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share the trained run go to one worker, so that it is trained once."""
    for item in items:
        if "trained_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("trained"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has every server and data set, so there a skip would hide a test that never runs."""
    report = yield
    if report.skipped and os.environ.get("FLAWLINE_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fake_gpu(monkeypatch, empty_cache):
    def install_fake_gpu(driver="cuda-bindings", version="10.3.0"):
        gpu = FakeGpu()
        bindings = make_bindings_module(gpu) if driver == "cuda-bindings" else None
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings)
        monkeypatch.setitem(sys.modules, "pycuda.driver", make_pycuda_module(gpu) if driver == "pycuda" else None)
        tensorrt = make_tensorrt_module(gpu, version)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
        return tensorrt

    return install_fake_gpu


@pytest.fixture
def v1_fixture_directory(tmp_path):
    """A copy of the formats' samples: `images`, and a finished `run` whose network is pruned to be very fast."""
    return shutil.copytree(V1_FIXTURE_DIRECTORY, tmp_path / "stored")


@pytest.fixture
def cached_onnx_graph(monkeypatch):
    """Exporting the stored run again skips the tracing, which takes most of the time."""
    monkeypatch.setattr(
        "flawline.export.input_layout.to_onnx", lambda _: onnx.load(V1_FIXTURE_DIRECTORY / "run/export/fp32.onnx")
    )


@pytest.fixture(scope="session")
def real_data_directory():
    directory = os.environ.get("FLAWLINE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("FLAWLINE_DATA does not name the directory of real data sets")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def frames():
    return generate_synthetic_frames(12, 200, 200)


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("données 钢板")
    write_synthetic_dataset(directory, image_count=80, size=88)
    return directory


@pytest.fixture(scope="session")
def trained_run(synthetic_dataset, tmp_path_factory):
    """Starts from the packaged model, so that it learns in seconds and needs no hub. Do not change it."""
    from flawline.train import train

    run = tmp_path_factory.mktemp("trained")
    train(synthetic_dataset, run, start_from="neu-det", epochs=30, device="cpu")
    return run


@pytest.fixture(scope="session")
def finished_run(trained_run, tmp_path_factory):
    """Trained, pruned and exported. Do not change it."""
    from flawline.export import export
    from flawline.prune import prune

    run = shutil.copytree(trained_run, tmp_path_factory.mktemp("finished") / "run")
    prune(run, speedup=1.3, finetune_epochs=15, device="cpu")
    export(run)
    return run


@pytest.fixture
def pytorch_timing(monkeypatch):
    """Pruning times its networks in PyTorch, which saves exporting each."""
    from flawline import Detector
    from flawline.models.torch_backend import TorchBackend

    for module in ("evaluation", "fps_search"):
        monkeypatch.setattr(
            f"flawline.prune.{module}.build_onnx_detector", lambda network: Detector(TorchBackend(network))
        )
    monkeypatch.setattr("flawline.prune.evaluation._TIMING_DURATION_SECONDS", 0.1)
    monkeypatch.setattr("flawline.prune.fps_search._TIMING_DURATION_SECONDS", 0.1)


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def run_cli(capfd):
    """Runs a command in this process. Any exception other than an exit fails the test."""

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code, *capfd.readouterr())

    return run_command
