import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flawline.imaging.postprocess import Postprocessor
from flawline.imaging.preprocess import InputSpec, preprocess_frame
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.losses.task_aligned import assign_soft_targets, assign_task_aligned
from flawline.train import distillation, train, trainer
from flawline.train.device import DeviceContext
from flawline.train.distillation import (
    SoftTargetCache,
    Teacher,
    choose_cached_epoch_count,
    choose_soft_target_count,
    flip_boxes,
    fuse_candidates,
)
from flawline.utils.errors import FlawlineError
from tests.support.factories import V1_FIXTURE_DIRECTORY, make_model, make_random_pixels, make_sample

CPU = DeviceContext(torch.device("cpu"), torch.float32)
IMAGES = V1_FIXTURE_DIRECTORY / "images"
CLASSES = ("pits", "scratch", "stain")
QUICK_TRAINING = {"pretrained": False, "width": 16, "device": "cpu"}


def test_fuse_candidates_averages_matching_boxes_and_scores_over_teachers():
    first = torch.tensor([[[10, 10, 50, 50, 0, 0.8], [10, 10, 50, 50, 1, 0.4]]])
    second = torch.tensor([[[14, 10, 54, 50, 0, 0.8], [60, 60, 90, 90, 0, 0.6]]])
    fused = fuse_candidates([first, second], 32)[0]
    expected = torch.tensor([[12, 10, 52, 50, 0, 0.8], [60, 60, 90, 90, 0, 0.3], [10, 10, 50, 50, 1, 0.2]])
    torch.testing.assert_close(fused[fused[:, 5] > 0], expected)


def test_fuse_candidates_counts_a_suppressed_score_once():
    # The second box overlaps both others, which do not overlap each other enough for suppression.
    rows = torch.tensor([[[0, 0, 40, 10, 0, 0.9], [10, 0, 50, 10, 0, 0.8], [19, 0, 59, 10, 0, 0.1]]])
    fused = fuse_candidates([rows], 32)[0]
    assert fused[fused[:, 5] > 0, 5].tolist() == pytest.approx([0.9, 0.1])


def test_fuse_candidates_of_one_teacher_equals_deployed_postprocessing():
    generator = torch.Generator().manual_seed(0)
    boxes = torch.tensor([10, 10, 30, 30]) + 9 * torch.rand(30, 4, generator=generator)
    scores = 0.02 + torch.rand(30, 1, generator=generator)
    fused = fuse_candidates([torch.cat([boxes, torch.zeros_like(scores), scores], 1)[None]], 32)[0]
    _, transform = preprocess_frame(np.zeros((64, 64), np.uint8), InputSpec(height=64, width=64, channels=1))
    expected = Postprocessor(["a"])(torch.cat([boxes, scores], 1).numpy(), transform)
    assert 1 < len(expected) < 30
    np.testing.assert_allclose(fused[fused[:, 5] > 0, :4], expected.boxes, atol=1e-4)
    np.testing.assert_allclose(fused[fused[:, 5] > 0, 5], expected.scores)


@pytest.mark.parametrize(("flip_axes", "expected_left_edges"), [([], [0]), ([2], [0, 50])])
def test_soft_target_cache_mirrors_only_along_flip_axes(tmp_path, flip_axes, expected_left_edges):
    teacher = SimpleNamespace(predict_candidates=lambda *_: torch.tensor([[[0, 0, 10, 10, 0, 0.8]]]))
    cache = SoftTargetCache([teacher], CPU, tmp_path, flip_axes, 32)
    targets = cache.get_targets(0, torch.zeros(1, 40, 60, 1))[0]
    assert targets[targets[:, 5] > 0, :2].tolist() == [[left, 0] for left in expected_left_edges]


def test_soft_target_cache_keeps_every_defect_of_dense_image(tmp_path):
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(60)]
    # Ten cells detect each defect, with a score that decreases from one defect to the next.
    rows = torch.tensor([[[*box, 0, 0.9 - index / 100] for index, box in enumerate(boxes) for _ in range(10)]])
    teacher = SimpleNamespace(predict_candidates=lambda _, max_count: rows[:, :max_count])
    target_count = choose_soft_target_count([make_sample(boxes, "a" * len(boxes))])
    targets = SoftTargetCache([teacher], CPU, tmp_path, [], target_count).get_targets(0, torch.zeros(1, 10, 1200, 1))[0]
    np.testing.assert_allclose(targets[targets[:, 5] > 0, :4], boxes, atol=1e-3)


def test_soft_target_cache_recomputes_batches_for_another_process_count(tmp_path):
    teacher = SimpleNamespace(predict_candidates=lambda pixels, _: torch.ones(len(pixels), 1, 6))
    for world_size, batch_size in ((2, 4), (1, 8)):
        cache = SoftTargetCache([teacher], replace(CPU, world_size=world_size), tmp_path, [], 32)
        cache.open_epoch("strong-0")
        assert len(cache.get_targets(0, torch.zeros(batch_size, 8, 8, 1))) == batch_size
        cache.save_epoch()


@pytest.mark.parametrize(("image_count", "expected_epochs"), [(100, 100), (1440, 8), (50_000, 8)])
def test_choose_cached_epoch_count_gives_small_set_more_epochs(image_count, expected_epochs):
    assert choose_cached_epoch_count(image_count) == expected_epochs


@pytest.mark.parametrize("axes", [[], [1], [2], [1, 2]])
def test_flip_boxes_follows_flipped_pixels(axes):
    pixels = torch.zeros(1, 40, 60, 1)
    pixels[0, 5:15, 10:40] = 1
    rows, columns = pixels.flip(axes)[0, ..., 0].nonzero().T
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 3]
    assert flip_boxes(torch.tensor([[[10, 5, 40, 15, 3]]]), axes, (40, 60))[0, 0].tolist() == expected


@pytest.mark.parametrize("model", ["nano", "yolov7-tiny", "faster-rcnn"])
def test_teacher_returns_boxes_in_student_pixels_and_class_order(model):
    student = make_model((64, 96), channels=1, classes=("a", "b"))
    smaller = {"backbone": "resnet10t", "width": 16, "proposals": 16} if model == "faster-rcnn" else {}
    teacher_model = make_model((128, 192), channels=3, classes=("b", "a"), model=model, **smaller)
    pixels = make_random_pixels(student, 1)
    best = Teacher(teacher_model, student.config, (64, 96), CPU).predict_candidates(pixels, 8)[0, 0]

    enlarged = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2).float(), scale_factor=2, mode="bilinear")
    candidates = teacher_model.predict_candidates(enlarged.permute(0, 2, 3, 1).expand(-1, -1, -1, 3))[0].detach()
    row, class_index = divmod(int(candidates[:, 4:].argmax()), 2)
    expected = [*(candidates[row, :4] / 2), 1 - class_index, candidates[:, 4:].max()]
    torch.testing.assert_close(best, torch.tensor(expected), atol=1e-3, rtol=1e-4)


def test_assign_soft_targets_scales_the_hard_assignment_by_the_teacher_score():
    model = make_model((64, 96))
    head = model.head
    candidates = model.predict_candidates(make_random_pixels(model, 1)).detach()
    predictions = candidates[..., 4:], candidates[..., :4]
    soft_targets = torch.tensor([[[8, 8, 60, 50, 1, 0.5], [0, 0, 96, 64, 0, 0]]])
    hard = assign_task_aligned(*predictions, soft_targets[:, :1, :5], head.anchor_points[:, :2], head.strides)
    soft = assign_soft_targets(*predictions, soft_targets, head.anchor_points[:, :2], head.strides)
    assert hard.quality.any()
    torch.testing.assert_close(soft.class_scores[..., 1], 0.5 * hard.quality)
    assert not soft.class_scores[..., 0].any()
    assert (soft.boxes[soft.quality > 0] == soft_targets[0, 0, :4]).all()


@pytest.mark.parametrize(("weak_fraction", "batch_count"), [(0, 2), (0.125, 3), (0.25, 4)])
def test_train_runs_each_teacher_once_per_cached_batch_and_resumes_exactly(
    tmp_path, monkeypatch, weak_fraction, batch_count
):
    teachers = [tmp_path / "coarse.safetensors", tmp_path / "fine.safetensors"]
    for path, side in zip(teachers, (64, 96), strict=True):
        save_checkpoint(path, make_model((side, side), classes=CLASSES, width=16), {})
    calls = []
    monkeypatch.setattr(
        distillation, "fuse_candidates", lambda rows, count: calls.append(len(rows)) or fuse_candidates(rows, count)
    )
    monkeypatch.setattr(trainer, "_VALIDATION_INTERVAL_STEPS", 4)
    options = QUICK_TRAINING | {"teacher": teachers, "epochs": 4, "distillation": {"cached_epochs": 1}}
    options["augmentation"] = {"calm_share": weak_fraction}  # of 8 steps: none, half an epoch, or one epoch
    train(IMAGES, tmp_path / "uninterrupted", **options)
    assert calls == [4] * batch_count  # both teachers see each batch unchanged and flipped

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "write_training_log", interrupt)
        train(IMAGES, tmp_path / "resumed", **options)
    train(IMAGES, tmp_path / "resumed", **options)
    assert len(calls) == 2 * batch_count
    expected, actual = (
        load_checkpoint(tmp_path / name / "train/last.safetensors").network.state_dict()
        for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (CLASSES[:2], {}, "lacks the classes stain"),
        (CLASSES, {"model": "yolov7-tiny"}, "head yolo cannot learn from a teacher"),
    ],
)
def test_train_refuses_unsuitable_teacher(tmp_path, classes, options, message):
    save_checkpoint(tmp_path / "teacher.safetensors", make_model(classes=classes, width=16), {})
    with pytest.raises(FlawlineError, match=message):
        train(IMAGES, tmp_path / "run", teacher=tmp_path / "teacher.safetensors", **QUICK_TRAINING, **options)
    assert not (tmp_path / "run").exists()


def test_train_refuses_teacher_that_was_trained_on_val_images(tmp_path):
    shutil.copytree(V1_FIXTURE_DIRECTORY / "run/train", tmp_path / "teacher/train")
    split_file = tmp_path / "teacher/train/split.json"
    split_file.write_text(split_file.read_text().replace('"val"', '"train"'))
    with pytest.raises(FlawlineError, match="trained on 8 of the val images"):
        train(IMAGES, tmp_path / "run", teacher=tmp_path / "teacher", **QUICK_TRAINING)
