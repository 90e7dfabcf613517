"""The stored split of a run."""

import shutil

import numpy as np
import pytest

from flawline.artifacts.run_directory import RunDirectory
from flawline.data.clean_images import CleanImageEvidence
from flawline.data.loader import load_dataset
from flawline.data.run_dataset import SPLIT_FILE, StoredSplit, prepare_dataset
from flawline.data.splits import assign_missing_splits
from flawline.imaging.images import write_image
from tests.support.annotations import (
    BOX,
    make_voc,
    write_files,
)


def test_stored_split_identifies_images_by_content(synthetic_dataset, tmp_path):
    original = assign_missing_splits(load_dataset(synthetic_dataset))
    copy = shutil.copytree(synthetic_dataset, tmp_path / "inside/copy")
    write_image(copy / "synthetic_0000.png", np.zeros((88, 88), np.uint8))
    restored = StoredSplit.from_dataset(original).apply(load_dataset(tmp_path))
    assert [sample.split for sample in restored.samples] == [None] + [sample.split for sample in original.samples[1:]]


@pytest.mark.parametrize("is_completed", [True, False])
def test_prepare_dataset_recognises_run_trained_with_suspect_empty_label(is_completed, tmp_path, monkeypatch):
    files = {"NG/0.png": None, "NG/0.xml": make_voc(), "good/a.png": None}
    for index in range(1, 6):
        files |= {f"NG/{index}.png": None, f"NG/{index}.xml": make_voc(BOX)}
    source = write_files(tmp_path / "data", files)
    with monkeypatch.context() as patch:  # the first release took every empty label for a good part
        patch.setattr(CleanImageEvidence, "find_defect_sign", lambda *_: None)
        trained = prepare_dataset(source)
    inputs = {"data": trained.compute_fingerprint()}
    run = RunDirectory(tmp_path / "run")
    run.train.begin(inputs)
    StoredSplit.from_dataset(trained).save(run.train.partial_directory / SPLIT_FILE)
    if is_completed:
        run.train.commit(inputs, {})

    restored = prepare_dataset(source, run=run)
    assert restored.compute_fingerprint() == inputs["data"]
    assert StoredSplit.from_dataset(restored) == StoredSplit.from_dataset(trained)
    assert {sample.name for sample in trained.samples} - {sample.name for sample in restored.samples} == {"NG/0.png"}
    assert prepare_dataset(source).compute_fingerprint() != inputs["data"]
    write_files(source, {"NG/1.xml": make_voc([1, 1, 9, 9])})
    assert prepare_dataset(source, run=run).compute_fingerprint() == prepare_dataset(source).compute_fingerprint()
