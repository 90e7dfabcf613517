import subprocess
import sys
import threading

import numpy as np
import pytest

from flawline.artifacts.model_file import ModelFile
from flawline.imaging.synthetic import generate_synthetic_frames
from flawline.inference.backends import openvino_cache
from flawline.inference.backends.base import import_openvino
from flawline.inference.backends.openvino_backend import OpenVINOBackend
from flawline.inference.backends.registry import get_unavailable_reason
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY

pytestmark = pytest.mark.skipif(bool(get_unavailable_reason("openvino")), reason="OpenVINO is not installed")


@pytest.fixture
def compilations(empty_cache, monkeypatch):
    calls = []
    core = import_openvino().Core
    compile_model = core.compile_model
    monkeypatch.setattr(core, "compile_model", lambda *arguments: calls.append(1) or compile_model(*arguments))
    return calls


def compute_output(target="fp32", pipelined=False):
    backend = OpenVINOBackend(ModelFile.read(PACKAGED_MODELS_DIRECTORY / f"neu-det/{target}.onnx"), pipelined)
    backend.inputs[0][...] = next(iter(generate_synthetic_frames(1, 224, 224)))[..., :1]
    return backend.run_inference(0).copy()


@pytest.mark.parametrize(("target", "pipelined"), [("fp32", False), ("cpu-int8", True)])
def test_openvino_cache_skips_compilation_and_gives_same_output(target, pipelined, compilations):
    np.testing.assert_array_equal(compute_output(target, pipelined), compute_output(target, pipelined))
    assert len(compilations) == 1


def test_openvino_cache_recompiles_corrupt_entry(compilations, empty_cache):
    first = compute_output()
    (path,) = empty_cache.rglob("*.blob")
    content = bytearray(path.read_bytes())
    content[500_000:600_000] = bytes(100_000)  # among the weights, where OpenVINO would not notice
    path.write_bytes(content)
    np.testing.assert_array_equal(compute_output(), first)
    assert len(compilations) == 2


def test_openvino_cache_is_keyed_by_cpu_and_evicts_oldest(compilations, empty_cache, monkeypatch):
    monkeypatch.setattr(openvino_cache, "_MAX_CACHE_ENTRIES", 2)
    for flags in "abccb":
        monkeypatch.setattr(openvino_cache, "read_cpu_flags", flags.upper)
        compute_output()
    assert (len(compilations), len(list(empty_cache.rglob("*.blob")))) == (3, 2)


def test_openvino_cache_tolerates_unwritable_directory(compilations, empty_cache):
    empty_cache.write_text("a file where the directory would be")
    assert np.isfinite(compute_output()).all()


def test_import_openvino_defers_converter_until_used():
    code = (
        "import sys\n"
        "from flawline.inference.backends.base import import_openvino\n"
        "import_openvino()\n"
        "assert 'openvino.tools.ovc' not in sys.modules\n"
        "from openvino import convert_model, opset13\n"
        "assert callable(convert_model) and callable(opset13.relu)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_prefetch_loads_in_background_and_ignores_stale_hint(compilations, monkeypatch):
    expected_int8 = compute_output("cpu-int8")
    with openvino_cache.prefetch_compiled_model("job"):
        expected_fp32 = compute_output("fp32")
    load_cache_entry = openvino_cache._load_cache_entry
    loading_threads = []

    def record_thread(*arguments):
        loading_threads.append(threading.current_thread())
        return load_cache_entry(*arguments)

    monkeypatch.setattr(openvino_cache, "_load_cache_entry", record_thread)
    with openvino_cache.prefetch_compiled_model("job"):
        np.testing.assert_array_equal(compute_output("fp32"), expected_fp32)
    assert [thread.name for thread in loading_threads] == ["OpenVINO prefetch"]
    with openvino_cache.prefetch_compiled_model("job"):
        np.testing.assert_array_equal(compute_output("cpu-int8"), expected_int8)
    assert len(compilations) == 2
