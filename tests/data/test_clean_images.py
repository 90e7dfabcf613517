"""An image is a good part only on positive evidence."""

import pytest

from flawline import FlawlineError, load_dataset
from flawline.data.settings import DatasetSettings
from tests.support.annotations import BOX, make_mask, make_voc, write_files

DEFECT = {"parts/a.png": None, "parts/a.xml": make_voc(BOX)}


def list_good_parts(source, *clean):
    return [sample.name for sample in load_dataset(source, DatasetSettings(clean=clean)).samples if not sample.labels]


def make_masked(directory, *is_marked):
    files = {}
    for index, marked in enumerate(is_marked):
        stem = f"{directory}/{directory.replace('/', '_')}{index}"
        files |= {f"{stem}.jpg": None, f"{stem}.png": make_mask(BOX) if marked else make_mask()}
    return files


@pytest.mark.parametrize(
    "directory",
    ["N_OK", "N-OK", "N.OK", "nicht_ok", "pas_ok", "!ok", "no good", "maybe_ok", "NG/ok", "OK/NG", "不良品"],
)
def test_directory_name_that_only_contains_ok_is_not_good(directory, tmp_path):
    assert not list_good_parts(write_files(tmp_path, DEFECT | {f"{directory}/b.png": None}))


@pytest.mark.parametrize("directory", ["OK", "cam1_good", "GoodParts", "NoDefect_images", "train/good/lot 7"])
def test_directory_named_good_is_good(directory, tmp_path):
    assert list_good_parts(write_files(tmp_path, DEFECT | {f"{directory}/b.png": None})) == [f"{directory}/b.png"]


@pytest.mark.parametrize("directory", ["NG", "N_OK/images", "划痕", "n.i.O", "Fail", "abnormal", "NG_dent", "dent-NOK"])
def test_empty_label_in_defect_directory_is_not_good(directory, tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, DEFECT | {f"{directory}/b.png": None, f"{directory}/b.xml": make_voc()})
    )
    assert [sample.name for sample in dataset.samples] == ["parts/a.png"]
    assert "empty label" in [problem.kind for problem in dataset.issues]


def test_directory_that_holds_every_image_is_no_sign_of_defects(tmp_path):
    files = {"defects/a.png": None, "defects/a.xml": make_voc(BOX), "defects/b.png": None, "defects/b.xml": make_voc()}
    assert list_good_parts(write_files(tmp_path, files)) == ["defects/b.png"]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("good", ["MT_Free", "good", "Intakt"])
def test_empty_mask_in_class_directory_is_not_good(good, declared, tmp_path):
    files = make_masked(good, False) | make_masked("Dent", True, False) | make_masked("Stain", True, False, False)
    clean_directories = [good] if declared else []
    assert list_good_parts(write_files(tmp_path, files), *clean_directories) == [f"{good}/{good}0.jpg"]


def test_empty_mask_in_lot_directory_is_good(tmp_path):
    files = make_masked("left", True, False, False) | make_masked("right", True, False, False)
    assert len(list_good_parts(write_files(tmp_path, files))) == 4


def test_clean_directory_outside_gives_no_masks_or_defects(tmp_path):
    write_files(tmp_path / "set", DEFECT)
    write_files(
        tmp_path, make_masked("passed", False, True) | {"passed/NG/c.jpg": None, "passed/passed0.txt": "gain 3 dB"}
    )
    assert list_good_parts(tmp_path / "set", tmp_path / "passed") == ["clean 1/passed0.jpg"]


def test_clean_directory_of_masks_is_refused(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "masks/a.png": make_mask(BOX), "masks/b.png": make_mask()})
    with pytest.raises(FlawlineError, match="only masks"):
        list_good_parts(tmp_path, "masks")


@pytest.mark.parametrize("clean", [(), ("train/MT_Free", "val/MT_Free")])
def test_magnetic_tile_has_good_parts_only_in_mt_free(clean, real_data_directory):
    names = list_good_parts(real_data_directory / "magnetic-tile", *clean)
    assert len(names) == 700
    assert all("/MT_Free/" in name and name.endswith(".jpg") for name in names)


def test_empty_mask_in_numbered_class_directory_is_not_good(tmp_path):
    files = make_masked("Type_Free", False) | make_masked("Type1", True, True, False) | make_masked("Type2", True)
    assert list_good_parts(write_files(tmp_path, files)) == ["Type_Free/Type_Free0.jpg"]
