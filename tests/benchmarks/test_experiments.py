import queue
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchmarks import experiments
from flawline.prune.settings import PruneSettings
from flawline.train.settings import TrainSettings

PLAN = """
[trained]
data = "parts"
seeds = [0]
train = { epochs = 2, augmentation = { mixup = 0.4 } }

[zoomed]
base = "trained"
train = { augmentation = { zoom = 1.5 } }

[pruned]
source = "trained"
"""


def load_variants(directory, text):
    (path := directory / "plan.toml").write_text(text)
    return experiments.load_plan(path)


def test_load_plan_inherits_keys_of_nested_table(tmp_path):
    variants = load_variants(tmp_path, PLAN)
    assert variants["zoomed"]["train"] == {"epochs": 2, "augmentation": {"mixup": 0.4, "zoom": 1.5}}
    assert variants["trained"]["train"]["augmentation"] == {"mixup": 0.4}


@pytest.mark.parametrize("name", ["trained", "zoomed", "pruned"])
def test_record_definitions_refuses_runs_that_depend_on_changed_variant(tmp_path, name):
    experiments.record_definitions(load_variants(tmp_path, PLAN), tmp_path)
    (tmp_path / name / "0").mkdir()
    experiments.record_definitions(load_variants(tmp_path, PLAN.replace("[0]", "[0, 1]")), tmp_path)
    with pytest.raises(SystemExit, match=f"The variant {name} has changed"):
        experiments.record_definitions(load_variants(tmp_path, PLAN.replace("epochs = 2", "epochs = 3")), tmp_path)


def test_wait_for_finished_run_exits_if_worker_dies(monkeypatch):
    monkeypatch.setattr(experiments, "WORKER_POLL_SECONDS", 0)
    surviving_worker = Mock()
    killed_worker = Mock(**{"is_alive.side_effect": [True, False]})
    with pytest.raises(SystemExit, match="A worker process died"):
        experiments.wait_for_finished_run(queue.Queue(), [surviving_worker, killed_worker])
    surviving_worker.terminate.assert_called_once()


@pytest.mark.parametrize(
    "path", sorted(Path(experiments.__file__).with_name("plans").glob("*.toml")), ids=lambda path: path.stem
)
def test_load_plan_gives_valid_settings_for_each_shipped_plan(path):
    variants = experiments.load_plan(path)
    assert variants
    for variant in variants.values():
        TrainSettings.resolve(None, variant["train"])
        PruneSettings.resolve(None, variant["prune"])
