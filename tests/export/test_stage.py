import json
import shutil

import onnx
import pytest
import torch

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.run_directory import RunDirectory
from flawline.export import export
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.torch_backend import TorchBackend
from flawline.train import train
from flawline.utils.errors import QualityError
from tests.support.factories import snapshot_directory


def test_export_writes_folded_uint8_graphs_without_local_paths(finished_run):
    for target in ("fp32", "cpu-int8", "tensorrt-fp16", "tensorrt-int8"):
        file = ModelFile.read(finished_run / f"export/{target}.onnx")
        graph = onnx.load(file.path).graph
        assert file.info.target == target
        assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
        assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        assert not {node.op_type for node in graph.node} & {"BatchNormalization", "Sub", "Div"}
        assert {node.domain for node in graph.node} == {""}  # no custom operators
        assert b"site-packages" not in file.content
        assert str(finished_run.parent).encode() not in file.content


def test_export_rejects_graph_that_differs_from_checkpoint(v1_fixture_directory, monkeypatch):
    monkeypatch.setattr(
        "flawline.export.input_layout.to_onnx", lambda _: onnx.load(v1_fixture_directory / "run/export/cpu-int8.onnx")
    )
    monkeypatch.setattr("flawline.export.exporter.build_model_info", lambda network, _: TorchBackend(network).info)
    with pytest.raises(QualityError, match="differs from its checkpoint"):
        export(v1_fixture_directory / "run", data=v1_fixture_directory / "images", targets=["fp32"])


def test_predict_preserves_sparse_category_ids(v1_fixture_directory, run_cli):
    labels = json.loads((v1_fixture_directory / "images/labels.json").read_text())
    for entry, key in [
        *((category, "id") for category in labels["categories"]),
        *((annotation, "category_id") for annotation in labels["annotations"]),
    ]:
        entry[key] = (900000, 1, 5)[entry[key]]
    (v1_fixture_directory / "images/labels.json").write_text(json.dumps(labels))
    train(
        v1_fixture_directory / "images",
        v1_fixture_directory / "new",
        start_from=v1_fixture_directory / "start.safetensors",
        epochs=1,
    )
    assert (
        run_cli(
            "predict",
            v1_fixture_directory / "new",
            v1_fixture_directory / "images",
            "--labels",
            v1_fixture_directory / "out",
        ).exit_code
        == 0
    )
    written = json.loads((v1_fixture_directory / "out/annotations.json").read_text())
    assert {category["name"]: category["id"] for category in written["categories"]} == {
        "scratch": 900000,
        "pits": 1,
        "stain": 5,
    }


def test_export_skips_unchanged_run(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot_directory(run)
    assert set(export(run)["files"]) == {"fp32", "cpu-int8", "tensorrt-fp16", "tensorrt-int8"}
    assert snapshot_directory(run) == before


TUNED_THRESHOLDS = (0.21, 0.12, 0.05)


def export_fp32(directory, **options):
    return export(directory / "run", data=directory / "images", targets=["fp32"], **options)


def write_version_1_tuning(path):
    """Edit the metadata as the first release's `tune` did, which wrote no checksum."""
    info = ModelFile.read(path).info
    tuning = {"max_escape": 0.01, "proven": True, "split": "val"}
    info = info.model_copy(update={"thresholds": TUNED_THRESHOLDS, "origin": info.origin | {"tuning": tuning}})
    model = onnx.load(path)
    model.metadata_props[0].value = info.model_dump_json(exclude={"frame_range", "unfit", "undetected_classes"})
    onnx.save(model, path)


def test_export_marks_model_that_finds_nothing_and_exits_1(v1_fixture_directory, run_cli):
    checkpoint_path = RunDirectory(v1_fixture_directory / "run").get_latest_checkpoint()
    network, metadata, _ = load_checkpoint(checkpoint_path)
    with torch.no_grad():
        for layer in network.get_prediction_layers():
            layer.bias -= 20
    save_checkpoint(checkpoint_path, network, metadata)
    write_version_1_tuning(v1_fixture_directory / "run/export/fp32.onnx")
    (v1_fixture_directory / "few.toml").write_text('targets = ["fp32", "tensorrt-fp16"]')
    command = (
        "export",
        v1_fixture_directory / "run",
        "--data",
        v1_fixture_directory / "images",
        "--recipe",
        v1_fixture_directory / "few.toml",
        "--json",
    )

    first = run_cli(*command)
    repeated = run_cli(*command)
    for outcome in (first, repeated):
        assert outcome.exit_code == 1
        assert "not fit for a line" in outcome.stderr
        assert "within budget" not in outcome.stderr
        assert "copy" not in outcome.stderr
        assert outcome.json_lines[0]["undetected_classes"] == ["scratch", "pits", "stain"]
    assert "--max-escape 1%" in first.stderr
    assert first.json_lines[0]["dropped_tunings"] == ["fp32"]
    assert all(
        "it misses" in ModelFile.read(path).info.unfit for path in (v1_fixture_directory / "run/export").glob("*.onnx")
    )
    assert "Not fit for a line" in (v1_fixture_directory / "run/report.html").read_text()

    evaluation = run_cli("eval", v1_fixture_directory / "run", v1_fixture_directory / "images", "--json")
    assert evaluation.json_lines[0]["missed"]["share"] == 1
    assert "not fit for a line" in evaluation.stderr
    assert (
        run_cli("predict", v1_fixture_directory / "run", v1_fixture_directory / "images/synthetic_0000.png").exit_code
        == 0
    )
    assert run_cli("bench", v1_fixture_directory / "run", "--seconds", 0.01).exit_code == 0


@pytest.mark.usefixtures("cached_onnx_graph")
def test_export_upgrades_version_1_files_and_keeps_tuning(v1_fixture_directory, capfd):
    path = v1_fixture_directory / "run/export/fp32.onnx"
    write_version_1_tuning(path)
    assert ModelFile.read(path).info.format_version == 1
    result = export(v1_fixture_directory / "run", data=v1_fixture_directory / "images")
    assert "keeps its tuned thresholds" in capfd.readouterr().err
    info = ModelFile.read(path).info
    assert (info.format_version, info.thresholds, info.tuning["proven"]) == (2, TUNED_THRESHOLDS, True)
    assert info.frame_range is not None
    assert (result["unfit"], result["dropped_tunings"]) == (None, [])

    export_fp32(v1_fixture_directory, calibration_images=8)
    assert ModelFile.read(path).info.thresholds == TUNED_THRESHOLDS
