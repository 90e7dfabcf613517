"""Stored runs after a release that adds a setting or changes a default."""

import pytest
from pydantic import create_model

from flawline import FlawlineError
from flawline.artifacts.run_directory import RunDirectory
from flawline.artifacts.stored_settings import dump_settings, list_changed_inputs
from flawline.export import export
from flawline.export.settings import ExportSettings
from flawline.prune import prune
from flawline.prune.settings import PruneSettings
from flawline.train import train
from flawline.train.settings import TrainSettings
from tests.support.factories import snapshot_directory

STORED_TRAINING = {"start_from": "start.safetensors", "device": "cpu"}


def extend_schema(schema, **defaults):
    return create_model("Later", __base__=schema, **{name: (type(value), value) for name, value in defaults.items()})


@pytest.fixture
def later_release(v1_fixture_directory, monkeypatch):
    """Works in the stored samples, with one new setting and one changed default for each stage."""
    monkeypatch.chdir(v1_fixture_directory)
    for name, schema in {
        "flawline.train.stage.TrainSettings": extend_schema(TrainSettings, new_setting=0.0, weight_decay=0.123),
        "flawline.prune.stage.PruneSettings": extend_schema(PruneSettings, new_setting=0.0, rate=0.123),
    }.items():
        monkeypatch.setattr(name, schema)


@pytest.mark.usefixtures("later_release")
def test_train_recognises_finished_run_after_schema_change(capfd):
    train("images", "run", epochs=300, **STORED_TRAINING)
    assert "already trained" in capfd.readouterr().err
    with pytest.raises(FlawlineError, match=r"differs in: weight_decay\."):
        train("images", "run", epochs=300, weight_decay=0.123, **STORED_TRAINING)
    with pytest.raises(FlawlineError, match=r"differs in: new_setting\."):
        train("images", "run", epochs=300, new_setting=1.0, **STORED_TRAINING)


@pytest.mark.usefixtures("later_release")
def test_train_resumes_with_stored_values_after_schema_change(capfd):
    train("images", "interrupted", epochs=60, **STORED_TRAINING)
    assert "resuming after epoch 25" in capfd.readouterr().err
    assert RunDirectory("interrupted").require_training_record().inputs["settings"]["weight_decay"] == 0.05


@pytest.mark.usefixtures("later_release")
def test_prune_recognises_finished_run_after_schema_change(v1_fixture_directory):
    before = snapshot_directory(v1_fixture_directory / "run/prune")
    prune("run", data="images", speedup=1.1, align=4, max_recall_drop=1, device="cpu")
    assert snapshot_directory(v1_fixture_directory / "run/prune") == before
    assert not (v1_fixture_directory / "run/earlier").exists()


@pytest.mark.usefixtures("cached_onnx_graph")
def test_export_stays_up_to_date_after_schema_change(v1_fixture_directory, monkeypatch, capfd):
    export(v1_fixture_directory / "run", data=v1_fixture_directory / "images", targets=["fp32"])
    later = extend_schema(ExportSettings, new_setting=0.0, calibration_images=7)
    monkeypatch.setattr("flawline.export.stage.ExportSettings", later)
    export(v1_fixture_directory / "run", data=v1_fixture_directory / "images", targets=["fp32"])
    assert "up to date" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("stored_options", "options", "keep_stored_defaults", "expected"),
    [
        ({}, {}, True, []),
        ({}, {}, False, ["weight_decay"]),
        ({"weight_decay": 0.3}, {}, True, ["weight_decay"]),
        ({"weight_decay": 0.123}, {}, True, []),
        ({}, {"augmentation": {"mosaic": 0.999}}, True, ["augmentation.mosaic"]),
    ],
)
def test_list_changed_inputs_tells_changed_defaults_from_changed_values(
    stored_options, options, keep_stored_defaults, expected
):
    settings = extend_schema(TrainSettings, weight_decay=0.123)(**options)
    stored_inputs = dump_settings(TrainSettings(**stored_options))
    changed = list_changed_inputs(
        "train", stored_inputs, dump_settings(settings), settings, keep_stored_defaults=keep_stored_defaults
    )
    assert changed == expected
