"""The seeded train and val split."""

import shutil
from collections import Counter

import numpy as np
from hypothesis import given, strategies

from flawline.data.dataset import Dataset, Sample
from flawline.data.loader import load_dataset
from flawline.data.settings import DatasetSettings
from flawline.data.splits import assign_missing_splits
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY
from tests.support.annotations import (
    BOX,
    make_voc,
    write_files,
)


@given(
    strategies.lists(strategies.tuples(strategies.integers(0, 9), strategies.sampled_from(["", *"abc"])), min_size=1)
)
def test_assign_missing_splits_keeps_lots_together_and_every_class_in_train(images):
    samples = [
        Sample(PACKAGED_MODELS_DIRECTORY / "a.png", f"coil{lot}_{n}", 9, 9, np.zeros((len(labels), 4)), tuple(labels))
        for n, (lot, labels) in enumerate(images)
    ]
    dataset = assign_missing_splits(
        Dataset(PACKAGED_MODELS_DIRECTORY, "", [], samples, settings=DatasetSettings(lot=r"coil(\d+)"))
    )
    train, val = ({sample.name[4] for sample in dataset.get_split(split)} for split in ("train", "val"))
    assert not train & val
    in_train, in_val = ({sample.labels for sample in dataset.get_split(split)} for split in ("train", "val"))
    assert in_train == {sample.labels for sample in samples}
    for absent in in_train - in_val:  # then each of its lots holds the last of some class
        for lot in {sample.name[4] for sample in samples if sample.labels == absent}:
            assert {sample.labels for sample in dataset.get_split("train") if sample.name[4] != lot} != in_train


def test_assign_missing_splits_divides_good_parts_beside_existing_splits(tmp_path):
    files = {
        f"{split}/a.{kind}": text
        for split in ("train", "val")
        for kind, text in (("png", None), ("xml", make_voc(BOX)))
    }
    dataset = assign_missing_splits(
        load_dataset(write_files(tmp_path, files | {f"good/{n}.png": None for n in range(5)}))
    )
    assert Counter(sample.split for sample in dataset.samples if not sample.labels) == {"train": 4, "val": 1}


def test_assign_missing_splits_covers_every_class_and_is_independent_of_location(synthetic_dataset, tmp_path):
    first, moved = (
        assign_missing_splits(load_dataset(path))
        for path in (synthetic_dataset, shutil.copytree(synthetic_dataset, tmp_path / "copy"))
    )
    assert first.compute_fingerprint() == moved.compute_fingerprint()
    assert {label for sample in first.get_split("val") for label in sample.labels} == set(first.classes)
    assert any(not sample.labels for sample in first.get_split("val"))
    assert 14 <= len(first.get_split("val")) <= 18
