"""Several label formats in one directory, and several directories as one data set."""

from collections import Counter
from types import SimpleNamespace

import pytest

from flawline import FlawlineError, load_dataset
from flawline.artifacts.run_directory import RunDirectory
from flawline.data.run_dataset import SPLIT_FILE, StoredSplit, load_run_dataset, prepare_dataset, select_split
from flawline.data.settings import DatasetSettings
from tests.support.annotations import BOX, make_coco, make_mask, make_voc, write_files
from tests.support.factories import V1_FIXTURE_DIRECTORY

MASKED = {"images/a.jpg": None, "images/b.jpg": None, "masks/a.png": make_mask(BOX), "masks/b.png": make_mask()}


def get_labels(dataset):
    return {sample.name: sample.labels for sample in dataset.samples}


def make_voc_set(directory, count):
    files = {f"{directory}/{index}.png": None for index in range(count)}
    return files | {name.replace(".png", ".xml"): make_voc(BOX) for name in files}


@pytest.mark.parametrize("stem", ["c", "a"])
def test_load_dataset_merges_formats_for_different_images(stem, tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, MASKED | {f"calls/{stem}.png": None, f"calls/{stem}.xml": make_voc(BOX)})
    )
    assert get_labels(dataset) == {f"calls/{stem}.png": ("划痕",), "images/a.jpg": ("defect",), "images/b.jpg": ()}
    assert dataset.format == "masks + Pascal VOC"
    assert dataset.annotated_box_counts.total() == 2


def test_load_dataset_counts_agreeing_formats_once(tmp_path):
    files = {"a.png": None, "b.png": None, "a.xml": make_voc(BOX)}
    dataset = load_dataset(
        write_files(tmp_path, files | {"all.json": make_coco(["a.png", "b.png"], [(0, 1), (1, 1)], {1: "划痕"})})
    )
    assert get_labels(dataset) == {"a.png": ("划痕",), "b.png": ("划痕",)}
    assert dataset.annotated_box_counts.total() == 2


def test_load_dataset_rejects_formats_with_different_class_names(tmp_path):
    files = {"a.png": None, "b.png": None, "a.xml": make_voc(BOX), "a.txt": "0 .4 .4 .4 .4", "b.txt": "0 .4 .4 .4 .4"}
    with pytest.raises(FlawlineError, match="`format` voc or yolo"):
        load_dataset(write_files(tmp_path, files))


def test_marked_mask_overrides_empty_label(tmp_path):
    dataset = load_dataset(write_files(tmp_path, MASKED | {"xml/a.xml": make_voc()}))
    assert get_labels(dataset) == {"images/b.jpg": ()}
    assert [issue.kind for issue in dataset.issues if not issue.harmless] == ["conflicting labels"]


def test_load_dataset_joins_sources_with_equal_file_names(tmp_path):
    write_files(tmp_path / "one/set", MASKED)
    write_files(tmp_path / "two/set", {"images/a.jpg": None, "a.xml": make_voc(BOX)})
    sources = [tmp_path / "one/set", tmp_path / "two/set", tmp_path / "one/set"]
    dataset = load_dataset(sources, DatasetSettings(format="masks"))
    assert dataset.classes == ["defect", "划痕"]
    assert list(get_labels(dataset)) == ["set 1/images/a.jpg", "set 1/images/b.jpg", "set 2/images/a.jpg"]


def test_load_dataset_reads_shared_image_once_and_prefers_the_defect(tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "c.png"])
    files |= {
        "one.json": make_coco(["a.png"], [], {1: "x"}),
        "two.json": make_coco(["a.png", "b.png"], [(0, 1)], {1: "x"}),
    }
    write_files(tmp_path, files)
    dataset = load_dataset([tmp_path / "one.json", tmp_path / "two.json"])
    assert get_labels(dataset) == {"two.json/a.png": ("x",), "two.json/b.png": ()}
    assert dataset.image_count == 3
    assert [path.name for path in dataset.unlabelled_paths] == ["c.png"]


def test_prepare_dataset_splits_source_without_splits_beside_one_with_them(tmp_path):
    write_files(tmp_path, make_voc_set("old/train", 3) | make_voc_set("old/val", 2) | make_voc_set("new", 5))
    dataset = prepare_dataset([tmp_path / "old", tmp_path / "new"])
    counts = Counter((sample.name[:3], sample.split) for sample in dataset.samples)
    assert counts == {("old", "train"): 3, ("old", "val"): 2, ("new", "train"): 4, ("new", "val"): 1}


def test_prepare_dataset_takes_splits_from_source_names(tmp_path):
    write_files(tmp_path, make_voc_set("train", 3) | make_voc_set("val", 3))
    dataset = prepare_dataset([tmp_path / "train", tmp_path / "val"])
    assert all(sample.name.startswith(sample.split) for sample in dataset.samples)


def test_load_run_dataset_restores_every_source(tmp_path):
    write_files(tmp_path, make_voc_set("one", 5) | make_voc_set("two", 5))
    trained = prepare_dataset([tmp_path / "one", tmp_path / "two"])
    StoredSplit.from_dataset(trained).save(tmp_path / SPLIT_FILE)
    stored = RunDirectory(V1_FIXTURE_DIRECTORY / "run").require_training_record().result
    record = SimpleNamespace(result=stored | {"data": trained.serialize_sources(), "classes": trained.classes})
    run = SimpleNamespace(
        directory=tmp_path, train=SimpleNamespace(directory=tmp_path), require_training_record=lambda: record
    )
    assert load_run_dataset(run).compute_fingerprint() == trained.compute_fingerprint()
    with pytest.raises(FlawlineError, match="Repeat `data`"):
        load_run_dataset(run, tmp_path / "one")


@pytest.mark.parametrize("source", ["export.zip", ""])
def test_load_dataset_says_to_unpack_archive(source, tmp_path):
    write_files(tmp_path, {"export.zip": b"PK\x05\x06" + bytes(18)})
    with pytest.raises(FlawlineError, match=r"export\.zip is an archive.*npack it"):
        load_dataset(tmp_path / source)


def test_mask_labels_image_whose_voc_file_says_segmented(tmp_path):
    segmented = make_voc().replace("</annotation>", "<segmented>1</segmented></annotation>")
    assert get_labels(load_dataset(write_files(tmp_path, MASKED | {"xml/a.xml": segmented})))["images/a.jpg"] == (
        "defect",
    )


def test_select_split_scores_source_without_splits_in_full(tmp_path):
    write_files(tmp_path, make_voc_set("old/train", 2) | make_voc_set("old/val", 1) | make_voc_set("new", 2))
    _, samples = select_split(load_dataset([tmp_path / "old", tmp_path / "new"]), None, None)
    assert [sample.name for sample in samples] == ["old/val/0.png", "new/0.png", "new/1.png"]


@pytest.mark.parametrize(("centre_x", "expected_kinds"), [(0.41, []), (0.7, ["image labelled twice"])])
def test_load_dataset_reports_formats_with_different_corners(centre_x, expected_kinds, tmp_path):
    files = {"a.png": None, "a.xml": make_voc(BOX), "a.txt": f"0 {centre_x} .4 .4 .4"}
    dataset = load_dataset(write_files(tmp_path, files))
    assert [issue.kind for issue in dataset.issues if not issue.harmless] == expected_kinds


def test_load_dataset_names_each_format_of_several_sources_once(tmp_path):
    write_files(tmp_path / "one", MASKED | make_voc_set("parts", 1))
    write_files(tmp_path / "two", make_voc_set("parts", 1))
    assert load_dataset([tmp_path / "one", tmp_path / "two"]).format == "masks + Pascal VOC"
