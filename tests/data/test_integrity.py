import cv2
import numpy as np
import pytest

from flawline import FlawlineError
from flawline.data.integrity import check_dataset
from flawline.data.loader import load_dataset
from flawline.data.run_dataset import prepare_dataset
from tests.support.annotations import BOX, make_voc, write_files


def add_labels(images):
    return images | {name.rpartition(".")[0] + ".xml": make_voc(BOX, size=(0, 0)) for name in images}


def list_issue_kinds(dataset):
    return [issue.kind for issue in dataset.issues if not issue.harmless]


def test_prepare_dataset_reports_copies_and_excludes_those_of_val(frames, tmp_path):
    images = {"train/a.png": frames[0], "train/other.png": frames[1], "val/unique.png": frames[2]}
    images |= {
        "train/same.png": frames[0],
        "train/small.png": cv2.resize(frames[0], (150, 150), interpolation=cv2.INTER_AREA),
        "val/rotated.jpg": cv2.convertScaleAbs(np.rot90(frames[0]).copy(), alpha=0.9, beta=20),
    }
    dataset = prepare_dataset(write_files(tmp_path, add_labels(images)))
    assert list_issue_kinds(dataset) == ["duplicate", "near-duplicate", "near-duplicate across splits"]
    assert [sample.name for sample in dataset.get_split("train")] == ["train/other.png"]
    assert len(dataset.get_split("val")) == 2


def test_check_dataset_distinguishes_frames_of_one_fixture(frames, tmp_path):
    images = {f"{n}.png": cv2.circle(frames[0].copy(), (30 + 20 * n, 90), 10, (0, 0, 0), -1) for n in range(6)}
    assert list_issue_kinds(check_dataset(load_dataset(write_files(tmp_path, add_labels(images))))) == []


def test_check_dataset_reports_damaged_images_with_box_counts(tmp_path):
    write_files(tmp_path, add_labels({"a.jpg": None, "cut.jpg": None, "junk.png": "text"}))
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    dataset = check_dataset(load_dataset(tmp_path))
    assert [sample.name for sample in dataset.samples] == ["a.jpg"]
    assert [(issue.kind, issue.boxes_dropped) for issue in dataset.issues if not issue.harmless] == [
        ("unreadable image", 1),
        ("damaged image", 1),
    ]


def test_prepare_dataset_rejects_mixed_bit_depths(frames, tmp_path):
    with pytest.raises(FlawlineError, match=r"a.png has 8 bits and b.png has 16"):
        prepare_dataset(write_files(tmp_path, add_labels({"a.png": frames[0], "b.png": frames[1].astype(np.uint16)})))


def test_load_dataset_validates_labels_without_images(tmp_path):
    dataset = load_dataset(write_files(tmp_path, {"a.xml": make_voc(BOX, BOX, [200, 0, 300, 9], [5, 5, 5, 9])}))
    assert list_issue_kinds(dataset) == ["doubled box", "box outside the image", "empty box", "label without image"]
    assert sum(issue.boxes_dropped for issue in dataset.issues) == 4


@pytest.mark.parametrize(
    ("name", "images", "boxes", "clean", "issue_kinds"),
    [
        ("neu-det", 1620, 3777, 0, {"stale image name", "difficult box", "doubled box", "duplicate"}),
        ("aluminium", 400, 1065, 0, {"Windows path", "thin line", "near-duplicate", "copy with other labels"}),
        ("aitex", 146, 98, 56, {"grey mask", "several masks", "image without label", "empty label"}),
        ("gc10-det", 15, 3542, 0, {"misspelt class", "stray class", "label without image"}),
        ("tianchi/fabric", 0, 4866, 0, {"non-ASCII class names", "label without image"}),
        ("tianchi/aluminium", 0, 504, 0, {"large ids", "label without image"}),
        ("fabric-yolo", 22, 29, 0, {"stale path"}),
        ("wagon-coco", 14, 62, 0, set()),
    ],
)
def test_check_counts_real_datasets(real_data_directory, name, images, boxes, clean, issue_kinds, run_cli, tmp_path):
    (result,) = run_cli("check", real_data_directory / name, "--json", "--report", tmp_path / "check.html").json_lines
    assert (result["images"], result["boxes"], result["clean"]) == (images, boxes, clean)
    assert result["boxes_kept"] + result["boxes_reported"] == boxes
    assert {issue["kind"] for issue in result["problems"]} == issue_kinds
