"""The commands' output and exit codes, which users' scripts rely on."""

import json
import os
import shutil
from pathlib import Path

import pytest

from flawline.artifacts.run_directory import RunDirectory
from flawline.export.settings import ExportSettings
from flawline.imaging.images import read_image
from flawline.prune.settings import PruneSettings
from flawline.train.settings import TrainSettings
from tests.support.factories import read_video, write_video

ROOT = Path(__file__).parents[2]


def test_check_and_models_print_expected_json(run_cli, synthetic_dataset, tmp_path):
    (statistics,) = run_cli("check", synthetic_dataset, "--json", "--report", tmp_path / "check.html").json_lines
    assert (statistics["images"], statistics["unlabelled"], statistics["problems"]) == (80, 0, [])
    assert statistics["boxes"] == sum(statistics["classes"].values()) > statistics["clean"] > 0
    assert len(statistics["anchor_ratios"]) == 5
    assert statistics["anchor_coverage"]["fitted"] > statistics["anchor_coverage"]["stock"]
    (model_records,) = run_cli("models", "--json").json_lines
    costs = {row["name"]: (round(row["params"] / 1e6, 2), round(row["gflops"], 1)) for row in model_records}
    assert costs["yolov7-tiny"] == (6.03, 13.1)
    assert costs["yolo-rdp"] == (6.64, 22.0)  # 7.3 of them in deformable convolutions
    assert costs["faster-rcnn"][0] == 41.37


def test_prune_and_export_repeat_stored_results(run_cli, finished_run):
    (pruned,) = run_cli("prune", finished_run, "--speedup", 1.3, "--finetune-epochs", 15, "--json").json_lines
    assert all({"params", "gflops", "map50"} <= pruned[side].keys() for side in ("before", "after"))
    (exported,) = run_cli("export", finished_run, "--json").json_lines
    assert all(Path(path).is_file() for path in exported["files"].values())
    assert not {"fp32", "tensorrt-fp16"} & set(exported["rejected"])


def test_eval_matches_export_map_on_stored_val(run_cli, finished_run, synthetic_dataset):
    (scores,) = run_cli("eval", finished_run / "export/fp32.onnx", synthetic_dataset, "--json").json_lines
    assert (scores["split"], set(scores["per_class"])) == ("val", {"scratch", "pits", "stain"})
    assert scores["map"] == pytest.approx(
        RunDirectory(finished_run).export.load_completed().result["targets"]["fp32"]["map"], abs=0.01
    )


def test_predict_continues_after_unreadable_image_and_exits_2(run_cli, finished_run, synthetic_dataset, tmp_path):
    directory = shutil.copytree(synthetic_dataset, tmp_path / "images")
    (directory / "synthetic_0020.png").write_text("broken")
    result = run_cli("predict", finished_run, directory, "--json")
    assert result.exit_code == 2
    assert [line["image"] for line in result.json_lines] == sorted(map(str, directory.glob("*.png")))
    assert [index for index, line in enumerate(result.json_lines) if "detections" not in line] == [20]
    first = next(line["detections"][0] for line in result.json_lines if line.get("detections"))
    assert first.keys() == {"box", "score", "label"}


def test_run_replays_val_and_saves_video_and_jsonl(run_cli, finished_run, tmp_path):
    result = run_cli("run", finished_run, "--json", "--save", tmp_path / "a.mp4", "--save", tmp_path / "new/a.jsonl")
    *lines, totals = result.json_lines
    assert result.exit_code == 0
    assert {line["verdict"] for line in lines} == {"PASS", "REJECT"}
    assert totals["captured"] == totals["inspected"] == len(lines) == len(read_video(tmp_path / "a.mp4"))
    assert (tmp_path / "new/a.jsonl").read_text() == result.stdout


def test_record_saves_exact_frames_without_overwriting(run_cli, frames, tmp_path):
    video = write_video(tmp_path / "line.avi", frames)
    for _ in range(2):
        run_cli("record", "--source", video, "--out", tmp_path / "new", "--every", 5)
    saved = sorted((tmp_path / "new").iterdir())
    assert all((read_image(path) == frame).all() for path, frame in zip(saved, read_video(video)[::5] * 2, strict=True))


def test_commands_accept_file_names_from_another_locale(run_cli, v1_fixture_directory, monkeypatch):
    monkeypatch.chdir(v1_fixture_directory)
    gbk_name = os.fsdecode("钢".encode("gbk"))
    labels = Path("images/labels.json")
    labels.write_text(labels.read_text().replace("synthetic", json.dumps(gbk_name).strip('"')))
    for path in list(Path("images").glob("*.png")):
        path.rename(path.with_name(path.name.replace("synthetic", gbk_name)))
    for command in (
        "check images --report check.html",
        "train images --out other --start-from start.safetensors --epochs 1",
        "predict run images --labels new --format voc",
        "run run --source images --frames 2 --save a.jsonl",
    ):
        assert run_cli(*command.split()).exit_code == 0
    assert "Rename it" in run_cli("train", Path("images").rename(gbk_name * 2), "--out", "other").stderr


def test_bench_prints_timing_and_cost(run_cli):
    (result,) = run_cli("bench", "neu-det", "--seconds", 0.05, "--backend", "onnxruntime", "--json").json_lines
    assert (result["backend"], result["input_size"], result["frames"]) == ("onnxruntime", [224, 224], "synthetic")
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"]
    assert result["stages_ms"].keys() == {"preprocess", "network", "postprocess"}
    assert all(result[key] for key in ("fps", "gflops", "params", "hardware"))


@pytest.mark.parametrize(
    ("stage", "settings"), [("train", TrainSettings), ("prune", PruneSettings), ("export", ExportSettings)]
)
def test_default_recipe_matches_default_settings(stage, settings):
    recipes = {path.stem: settings.resolve(path, {}) for path in (ROOT / stage).glob("*.toml")}
    assert recipes["default"] == settings()
