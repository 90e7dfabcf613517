"""Selection of a back end and of a file in an export directory."""

import shutil

import pytest

from flawline import Detector, FlawlineError
from flawline.artifacts.model_file import ModelFile
from flawline.inference.backends.onnxruntime_backend import OnnxRuntimeBackend
from flawline.inference.backends.registry import BACKENDS, choose_model_file, open_backend
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY

REJECTED = {"rejected": "mAP50 falls"}
UNFIT = {"unfit": "it misses everything"}
TUNED = {"origin": {"tuning": {"max_escape": 0.01}}}


def copy_export(directory, changes_by_target):
    shutil.copytree(PACKAGED_MODELS_DIRECTORY / "neu-det", directory, dirs_exist_ok=True)
    for target, changes in changes_by_target.items():
        file = ModelFile.read(directory / f"{target}.onnx")
        file.write_with_info(file.path, file.info.model_copy(update=changes))
    return directory


@pytest.mark.parametrize(
    ("backend_name", "machine", "changes_by_target", "expected"),
    [
        ("openvino", "x86_64", {}, "cpu-int8"),
        ("openvino", "AMD64", {}, "cpu-int8"),
        ("openvino", "aarch64", {}, "fp32"),
        ("onnxruntime", "x86_64", {}, "fp32"),
        ("tensorrt", "aarch64", {}, "tensorrt-fp16"),
        ("tensorrt", "aarch64", {"tensorrt-fp16": REJECTED}, "fp32"),
        ("openvino", "x86_64", {"cpu-int8": REJECTED}, "fp32"),
        ("openvino", "x86_64", {"cpu-int8": UNFIT}, "fp32"),
        ("openvino", "x86_64", {"fp32": TUNED}, "fp32"),
        ("openvino", "x86_64", {"fp32": TUNED, "cpu-int8": TUNED}, "cpu-int8"),
        ("openvino", "x86_64", {"fp32": UNFIT, "cpu-int8": UNFIT}, "cpu-int8"),
    ],
)
def test_choose_model_file_follows_fixed_rule(
    backend_name, machine, changes_by_target, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert choose_model_file(copy_export(tmp_path, changes_by_target), backend_name).info.target == expected


def test_detector_opens_directory_of_rejected_files_with_warning(tmp_path, capfd):
    directory = copy_export(tmp_path, {"fp32": REJECTED, "cpu-int8": REJECTED})
    assert Detector(directory, "onnxruntime").info.rejected
    assert "export rejected" in capfd.readouterr().err


class FakeGpuBackend(OnnxRuntimeBackend):
    name = "fake-gpu"
    is_gpu = True
    supported_targets = ("tensorrt-fp16",)

    @classmethod
    def get_preferred_targets(cls):
        return cls.supported_targets


def test_open_backend_follows_declared_capabilities(monkeypatch):
    monkeypatch.delitem(BACKENDS, "tensorrt")
    monkeypatch.setitem(BACKENDS, "fake-gpu", FakeGpuBackend)
    backend = open_backend("neu-det", "auto", pipelined=False)
    assert (backend.name, backend.info.target) == ("fake-gpu", "tensorrt-fp16")
    unsupported_path = PACKAGED_MODELS_DIRECTORY / "neu-det/cpu-int8.onnx"
    assert open_backend(unsupported_path, "auto", pipelined=False).name != "fake-gpu"
    with pytest.raises(FlawlineError, match=r"`backend` fake-gpu cannot run .* Give tensorrt-fp16\.onnx"):
        open_backend(unsupported_path, "fake-gpu", pipelined=False)
