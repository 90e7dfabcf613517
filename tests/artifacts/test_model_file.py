import json

import onnx
import pytest

from flawline import FlawlineError
from flawline.artifacts.model_file import ModelFile
from tests.support.factories import V1_FIXTURE_DIRECTORY


@pytest.fixture
def model_file(tmp_path):
    version_1 = ModelFile.read(V1_FIXTURE_DIRECTORY / "run/export/fp32.onnx")
    return version_1.write_with_info(tmp_path / "model.onnx", version_1.info)


@pytest.mark.parametrize(
    ("original", "damaged"),
    [
        (b'"thresholds":[0.4', b'"thresholds":[0.9'),
        (b'"format_version":2', b'"format_version":1'),
        (b"flawline_checksum", b"flawline_checksun"),
    ],
)
def test_model_file_refuses_changed_metadata(model_file, original, damaged):
    assert model_file.content.count(original) == 1
    model_file.path.write_bytes(model_file.content.replace(original, damaged))
    with pytest.raises(FlawlineError, match="damaged or changed"):
        ModelFile.read(model_file.path)


def test_write_with_info_replaces_metadata_and_keeps_graph(model_file):
    info = model_file.info.model_copy(update={"unfit": "it misses everything"})
    model_file.write_with_info(model_file.path, info)
    assert ModelFile.read(model_file.path).info == info
    model = onnx.load(model_file.path)
    assert [entry.key for entry in model.metadata_props] == ["flawline", "flawline_checksum"]
    assert model.graph == onnx.load(V1_FIXTURE_DIRECTORY / "run/export/fp32.onnx").graph


def test_write_with_info_keeps_metadata_of_other_tools(model_file):
    model = onnx.load(model_file.path)
    model.metadata_props.add(key="author", value="line 3")
    onnx.save(model, model_file.path)
    ModelFile.read(model_file.path).write_with_info(model_file.path, model_file.info)
    entries = {entry.key: entry.value for entry in onnx.load(model_file.path).metadata_props}
    assert entries["author"] == "line 3"
    assert ModelFile.read(model_file.path).info == model_file.info


def test_write_with_info_appends_metadata_after_graph(model_file):
    """OpenVINO misreads a file that starts with its metadata."""
    model = onnx.load(model_file.path)
    model.ClearField("metadata_props")
    assert model_file.content.startswith(model.SerializeToString())


@pytest.mark.parametrize(("map50", "expected_exit_code"), [(0.0, 2), (0.03, 2), (0.4, 0)])
def test_run_refuses_version_1_file_with_near_zero_map(run_cli, tmp_path, map50, expected_exit_code):
    model = onnx.load(V1_FIXTURE_DIRECTORY / "run/export/fp32.onnx")
    metadata = json.loads(model.metadata_props[0].value)
    metadata["origin"]["val"]["map50"] = map50
    model.metadata_props[0].value = json.dumps(metadata)
    onnx.save(model, tmp_path / "model.onnx")
    image_path = V1_FIXTURE_DIRECTORY / "images/synthetic_0000.png"
    result = run_cli("run", tmp_path / "model.onnx", "--source", image_path)
    assert result.exit_code == expected_exit_code
    assert ("not fit for a line: its val mAP50" in result.stderr) == bool(expected_exit_code)
    assert run_cli("predict", tmp_path / "model.onnx", image_path).exit_code == 0
