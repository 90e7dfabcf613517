import shutil
from pathlib import Path

import pytest

from flawline import FlawlineError
from flawline.artifacts.run_directory import RunDirectory, StageRecord


def complete_stage(stage, inputs):
    stage.begin(inputs)
    stage.commit(inputs, {"from": inputs})


def test_commit_moves_outdated_stages_to_earlier(tmp_path):
    run = RunDirectory(tmp_path)
    for stage in (run.train, run.prune, run.export):
        complete_stage(stage, {"n": 1})
    run.prune.begin({"n": 2})
    assert run.export.load_completed()
    run.prune.commit({"n": 2}, {"new": True})
    assert (run.prune.load_cached_result({"n": 2}), run.prune.load_cached_result({"n": 1})) == ({"new": True}, None)
    assert run.train.load_completed()
    assert not run.export.load_completed()
    assert sorted(path.name for path in (tmp_path / "earlier/1").iterdir()) == ["export", "prune"]


def test_begin_keeps_interrupted_work_only_for_same_inputs(tmp_path):
    stage = RunDirectory(tmp_path).prune
    stage.begin({"n": 1})
    (stage.partial_directory / "work").touch()
    stage.begin({"n": 1})
    assert (stage.partial_directory / "work").exists()
    stage.begin({"n": 2})
    assert not (stage.partial_directory / "work").exists()


def test_acquire_lock_refuses_second_holder(tmp_path):
    with (
        RunDirectory(tmp_path).acquire_lock(),
        pytest.raises(FlawlineError, match="Another command"),
        RunDirectory(tmp_path).acquire_lock(),
    ):
        pass


def test_stage_record_refuses_newer_format_version():
    with pytest.raises(FlawlineError, match="format version 2"):
        StageRecord.parse('{"format_version": 2, "something": "new"}', "stage.json")


def test_find_containing_ignores_working_directory_for_packaged_name(v1_fixture_directory, monkeypatch):
    monkeypatch.chdir(v1_fixture_directory / "run")
    packaged_name = Path("neu-det")
    assert RunDirectory.find_containing(packaged_name) is None
    shutil.copytree(v1_fixture_directory / "images", packaged_name)  # a data set of that name is no model either
    assert RunDirectory.find_containing(packaged_name) is None
    for path in ("run", "run/export", "run/export/fp32.onnx", "run/train", "run/train/best.safetensors"):
        assert RunDirectory.find_containing(v1_fixture_directory / path).directory == v1_fixture_directory / "run"
