import itertools
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import onnx
import pytest
import torch

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.run_directory import RunDirectory
from flawline.artifacts.stage_results import ClassScores, ModelScores, PruneResult
from flawline.artifacts.training_log import read_training_log
from flawline.data.run_dataset import load_run_dataset
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.flops import count_macs
from flawline.prune import prune, pruner, stage
from flawline.prune.evaluation import ModelComparison
from flawline.prune.settings import PruneSettings
from flawline.prune.sparsity import SparsityHook
from flawline.train import trainer
from flawline.train.augment import AugmentedDataset
from flawline.utils.errors import FlawlineError, QualityError

NO_ACCURACY_LIMITS = {"max_drop": 100, "max_recall_drop": 1}


def update_training_table(run_directory, table_name, **values):
    """Set `values` in the table `table_name` of the training settings that are stored in `run_directory`."""
    training = RunDirectory(run_directory).train
    record = training.load_completed()
    record.inputs["settings"].setdefault(table_name, {}).update(values)
    record.save(training.directory / "stage.json")


def test_prune_result_matches_smaller_exported_file(finished_run):
    result = RunDirectory(finished_run).prune.load_completed().result
    before = result["before"]
    after = result["after"]
    file = ModelFile.read(finished_run / "export/fp32.onnx")
    assert (file.info.params, file.info.gflops) == (after["params"], after["gflops"])
    tensor_bytes = sum(tensor.ByteSize() for tensor in onnx.load(file.path).graph.initializer)
    assert tensor_bytes == pytest.approx(4 * after["params"], rel=0.05)
    assert before["gflops"] / after["gflops"] > 1.29
    assert after["params"] < before["params"]
    assert after["map50"] > 0.5
    assert "no speed-up" in stage.format_summary(PruneResult.from_dict(result | {"measured_speedup": None}))


def test_prune_keeps_pruned_shapes_in_ema_and_live_weights(finished_run):
    ema_network, _, extras = load_checkpoint(finished_run / "prune/finetune/last.safetensors")
    assert all(extras[f"live.{name}"].shape == tensor.shape for name, tensor in ema_network.state_dict().items())
    for name, (_, width) in RunDirectory(finished_run).prune.load_completed().result["widths"].items():
        assert ema_network.get_submodule(name).out_channels == width


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_logs_sparsity_and_trains_control_for_same_epochs(v1_fixture_directory, monkeypatch):
    monkeypatch.setattr(trainer, "_VALIDATION_INTERVAL_STEPS", 1)
    options = {"speedup": 1.2, "align": 4, "sparsity_epochs": 4, "finetune_epochs": 2, **NO_ACCURACY_LIMITS}
    result = prune(v1_fixture_directory / "run", data=v1_fixture_directory / "images", control=True, **options)
    rows = {
        directory.name: read_training_log(directory)
        for directory in (v1_fixture_directory / "run/prune").iterdir()
        if directory.is_dir()
    }
    fractions = [row["silent_channels"] for row in rows["sparsity"]]
    assert fractions[0] < 0.05 < fractions[-1]
    assert [len(rows[name]) for name in ("sparsity", "control-sparsity", "finetune", "control-finetune")] == [
        4,
        4,
        2,
        2,
    ]
    assert f"{100 * result['control']['map50']:.1f}" in (page := (v1_fixture_directory / "run/report.html").read_text())
    assert "not run" not in page


def test_pruned_checkpoint_scores_same_in_new_process(finished_run, synthetic_dataset):
    command = [
        sys.executable,
        "-m",
        "flawline",
        "eval",
        finished_run / "prune/best.safetensors",
        synthetic_dataset,
        "--json",
    ]
    scores = json.loads(subprocess.check_output(command))
    assert scores["map"] == pytest.approx(
        RunDirectory(finished_run).prune.load_completed().result["after"]["map"], abs=1e-3
    )


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_adds_sparsity_epochs_to_finetuning_without_penalty(v1_fixture_directory):
    options = {"speedup": 1.1, "align": 4, "sparsity_epochs": 1, "finetune_epochs": 2, **NO_ACCURACY_LIMITS}
    result = prune(run := v1_fixture_directory / "run", data=v1_fixture_directory / "images", method="lamp", **options)
    assert result["after"]["gflops"] < result["before"]["gflops"]
    assert not (run / "prune/sparsity").exists()
    assert load_checkpoint(run / "prune/finetune/last.safetensors").metadata["epoch"] == 3


@pytest.mark.usefixtures("pytorch_timing")
@pytest.mark.parametrize(("select_last_epoch", "expected_epoch"), [(False, 1), (True, 2)])
def test_prune_selects_best_or_last_epoch(v1_fixture_directory, monkeypatch, select_last_epoch, expected_epoch):
    decreasing_fitness = itertools.count(0, -1)
    monkeypatch.setattr(trainer, "_VALIDATION_INTERVAL_STEPS", 1)
    monkeypatch.setattr(trainer, "compute_fitness", lambda *arguments: next(decreasing_fitness))
    run = v1_fixture_directory / "run"
    options = {"method": "l1", "speedup": 1.1, "align": 4, "sparsity_epochs": 1, "finetune_epochs": 1, "control": True}
    prune(
        run, data=v1_fixture_directory / "images", select_last_epoch=select_last_epoch, **options, **NO_ACCURACY_LIMITS
    )
    for directory in ("prune", "prune/control-finetune"):
        assert load_checkpoint(run / directory / "best.safetensors").metadata["epoch"] == expected_epoch


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_divides_minutes_between_phases_and_gives_control_the_same_epochs(v1_fixture_directory, monkeypatch):
    clock = itertools.count(0, 10)  # each step reads it once
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    run = v1_fixture_directory / "run"
    options = {"speedup": 1.1, "align": 4, "distil": False, **NO_ACCURACY_LIMITS}
    result = prune(run, data=v1_fixture_directory / "images", minutes=1.5, control=True, **options)
    sparsity, finetune, *controls = (
        read_training_log(run / "prune" / name)[-1]
        for name in ("sparsity", "finetune", "control-sparsity", "control-finetune")
    )
    assert (sparsity["steps"], finetune["steps"]) == (4, 6)
    assert result["epochs"] == sparsity["epoch"] + finetune["epoch"]
    assert [row["epoch"] for row in controls] == [sparsity["epoch"], finetune["epoch"]]


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_keeps_fit_model_if_pruned_one_is_unfit(run_cli, v1_fixture_directory, monkeypatch):
    def fit_blind_model(self, inputs):
        self._run.prune.begin(inputs)
        network = load_checkpoint(run / "train/best.safetensors").network
        for layer in network.head.get_class_layers():
            layer.bias.data.fill_(-50)
        save_checkpoint(run / "blind.safetensors", network, {})
        return run / "blind.safetensors", blind_details

    run = v1_fixture_directory / "run"
    stored_result = PruneResult.from_record(RunDirectory(run).prune.load_completed())
    blind_details = stored_result.model_dump(exclude=set(ModelComparison._fields))
    shutil.rmtree(run / "prune")
    monkeypatch.setattr(stage.Pruning, "fit_pruned_model", fit_blind_model)
    (run / "recipe.toml").write_text("max_drop = 99\nmax_recall_drop = 1")
    outcome = run_cli("prune", run, "--data", v1_fixture_directory / "images", "--recipe", run / "recipe.toml")
    assert outcome.exit_code == 1
    assert "The pruned model is not fit for a line" in outcome.stderr
    assert RunDirectory(run).get_latest_checkpoint() == run / "train/best.safetensors"


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("", (True, 0.3, None)), ("rest_first_stage = false\n[distillation]\ncached_epochs = 3", (False, 0.3, 3))],
)
def test_prune_recipe_overrides_training_settings(v1_fixture_directory, monkeypatch, recipe, expected):
    def check_settings(_network, _dataset, settings, *_):
        assert (
            settings.rest_first_stage,
            settings.distillation.weight,
            settings.distillation.cached_epochs,
        ) == expected
        raise KeyboardInterrupt

    update_training_table(v1_fixture_directory / "run", "distillation", weight=0.3)
    monkeypatch.setattr(stage, "Trainer", check_settings)
    (path := v1_fixture_directory / "recipe.toml").write_text(recipe)
    with pytest.raises(KeyboardInterrupt):
        prune(v1_fixture_directory / "run", data=v1_fixture_directory / "images", recipe=path, speedup=1.1, align=4)


def test_resolve_inputs_detects_removed_distillation_table(v1_fixture_directory):
    run = RunDirectory(v1_fixture_directory / "run")
    dataset = load_run_dataset(run, v1_fixture_directory / "images")
    _, stored_inputs = stage.resolve_inputs(run, dataset, PruneSettings(distillation={"weight": 0.1}))
    run.prune.begin(stored_inputs)
    run.prune.commit(stored_inputs, {"speedup": 1.5})
    settings, inputs = stage.resolve_inputs(run, dataset, PruneSettings())
    assert settings.distillation.weight is None
    assert run.prune.load_cached_result(inputs) is None


def test_prune_resumes_after_teacher_moves(v1_fixture_directory, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = v1_fixture_directory / "run"
    options = {"data": v1_fixture_directory / "images", "speedup": 1.1, "align": 4}
    teacher = shutil.copyfile(run / "train/best.safetensors", v1_fixture_directory / "teacher.safetensors")
    monkeypatch.setattr(stage, "Trainer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prune(run, teacher=teacher, **options)
    (marker := run / "prune.partial/marker").touch()
    with pytest.raises(KeyboardInterrupt):
        prune(run, teacher=teacher.rename(teacher.with_stem("moved")), **options)
    assert marker.exists()


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_with_taylor_stores_widths_and_uses_training_augmentation(v1_fixture_directory, monkeypatch):
    flip_probabilities = set()

    def record_augmentation(samples, config, augmentation, seed):
        flip_probabilities.add(augmentation.flip_vertical)
        return AugmentedDataset(samples, config, augmentation, seed)

    run = RunDirectory(v1_fixture_directory / "run")
    update_training_table(run.directory, "augmentation", flip_vertical=0)
    monkeypatch.setattr(pruner, "AugmentedDataset", record_augmentation)
    options = {"speedup": 1.3, "align": 4, "sparsity_epochs": 1, "finetune_epochs": 1, **NO_ACCURACY_LIMITS}
    result = prune(run.directory, data=v1_fixture_directory / "images", method="taylor", **options)
    assert flip_probabilities == {0}
    trained_macs, pruned_macs = (
        sum(count_macs(load_checkpoint(directory / "best.safetensors").network).values())
        for directory in (run.train.directory, run.prune.directory)
    )
    assert 1.3 <= trained_macs / pruned_macs < 1.5
    planned_widths = pruner.PruningPlan.load(run.prune.directory / "cut.json").widths
    assert planned_widths == {name: width for name, (_, width) in result["widths"].items()}


def test_prune_rejects_unreachable_speedup_with_maximum(v1_fixture_directory):
    with pytest.raises(FlawlineError, match="The maximum is"):
        prune(v1_fixture_directory / "run", data=v1_fixture_directory / "images", speedup=100)
    assert not (v1_fixture_directory / "run/prune.partial").exists()


def test_prune_resumes_in_either_phase_and_rejects_lost_class(v1_fixture_directory, monkeypatch):
    def run_pruning(run):
        with pytest.raises(QualityError, match="recall of pits"):
            prune(
                run,
                data=v1_fixture_directory / "images",
                speedup=1.2,
                align=4,
                sparsity_epochs=3,
                finetune_epochs=3,
                device="cpu",
            )
        assert RunDirectory(run).get_latest_checkpoint() == run / "train/best.safetensors"
        return load_checkpoint(run / "prune.partial/finetune/last.safetensors").network.state_dict()

    def interrupt(self, progress, step_fraction):
        if progress > 0.5:
            raise KeyboardInterrupt
        original(self, progress, step_fraction)

    monkeypatch.setattr(trainer, "_VALIDATION_INTERVAL_STEPS", 1)
    before, after = (
        ModelScores.model_construct(map50=0.5, per_class={"pits": ClassScores.model_construct(recall=recall, boxes=50)})
        for recall in (0.9, 0.1)
    )
    monkeypatch.setattr(stage, "compare_models", lambda *_: ModelComparison(before, after, None, "fake"))
    uninterrupted, resumed = (v1_fixture_directory / name for name in ("whole", "resumed"))
    for run in (uninterrupted, resumed):
        shutil.copytree(v1_fixture_directory / "run/train", run / "train")
    for hook in (SparsityHook, trainer.Hook):
        original = hook.after_step
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(hook, "after_step", interrupt)
            run_pruning(resumed)
    torch.testing.assert_close(run_pruning(resumed), run_pruning(uninterrupted), atol=0, rtol=0)


@pytest.mark.usefixtures("pytorch_timing")
def test_prune_skips_model_that_profile_shows_fast_enough(run_cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    profile = tmp_path / "board.json"
    for model in (run / "export/fp32.onnx", run / "export/fp32.onnx", "neu-det"):
        outcome = run_cli("bench", model, "--seconds", 0.05, "--save-profile", profile)
    assert (outcome.exit_code, len(json.loads(profile.read_text())["timings"])) == (2, 1)
    (result,) = run_cli("prune", run, "--fps", 1, "--profile", profile, "--json").json_lines
    assert (result["speedup"], result["after"]["gflops"]) == (1, result["before"]["gflops"])
    assert (run / "prune/best.safetensors").read_bytes() == (run / "train/best.safetensors").read_bytes()
    assert "chosen for 1.0 FPS" in (run / "report.html").read_text()
