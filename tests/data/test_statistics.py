"""What `check` prints, and in which order."""

import errno
import os

import pytest

from flawline import load_dataset
from flawline.cli.training import _uses_anchors
from flawline.data.integrity import check_dataset
from flawline.data.run_dataset import prepare_dataset
from flawline.data.statistics import DatasetStatistics
from tests.support.annotations import BOX, make_voc, write_files

THREE_DEFECTS = {
    f"{name}.{suffix}": content for name in "abc" for suffix, content in (("png", None), ("xml", make_voc(BOX)))
}


def format_statistics(directory, show_anchors=False):
    return str(DatasetStatistics(check_dataset(load_dataset(directory)), 2, show_anchors))


def test_statistics_leads_with_labels_without_images(tmp_path):
    text = format_statistics(
        write_files(tmp_path, THREE_DEFECTS | {f"lost{index}.xml": make_voc(BOX) for index in range(5)})
    )
    totals, first_issue, *_ = text.split("\n\n")
    assert "8 boxes: 3 kept, 5 dropped. 5 of 8 labels have no image." in totals
    assert "cannot be trained on" in first_issue
    assert ".xml" in first_issue
    assert "Fix: Put the images" in first_issue


def test_statistics_shows_conflicting_copies_before_plain_ones(frames, tmp_path):
    files = {f"{index}.png": frames[0] for index in range(5)}
    files |= {f"{index}.xml": make_voc(BOX, size=(0, 0)) for index in range(4)}
    text = format_statistics(write_files(tmp_path, files | {"4.xml": make_voc(BOX, [1, 1, 9, 9], size=(0, 0))}))
    assert text.index("labels disagree: 1") < text.index("Identical copies of another image: 3")


def test_statistics_shows_anchor_ratios_only_on_request(tmp_path):
    write_files(tmp_path, THREE_DEFECTS)
    assert "anchor ratios" not in format_statistics(tmp_path)
    assert "anchor ratios" in format_statistics(tmp_path, show_anchors=True)


@pytest.mark.parametrize(("recipe", "expected"), [('model = "flf-rcnn"', True), ('model = "nano"', False), ("", False)])
def test_check_detects_recipe_with_anchors(recipe, expected, tmp_path):
    assert _uses_anchors(write_files(tmp_path, {"recipe.toml": recipe}) / "recipe.toml") == expected


def test_find_rare_classes_is_reported_by_check_and_train(tmp_path, capsys):
    expected = "'划痕' is in only 3 distinct images"
    assert expected in format_statistics(write_files(tmp_path, THREE_DEFECTS))
    prepare_dataset(tmp_path)
    assert expected in capsys.readouterr().err


def test_statistics_reports_unreadable_directory_and_unsupported_image(tmp_path, monkeypatch):
    write_files(tmp_path, THREE_DEFECTS | {"locked/d.png": None, "e.heic": b"image"})
    scandir = os.scandir

    def deny_access(path):  # permissions do not bind root, which runs the tests in a container
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    text = format_statistics(tmp_path)
    assert "Directories that cannot be read: 1" in text
    assert "locked: Permission denied." in text
    assert "Images in an unsupported format: 1" in text


def test_statistics_reports_jpeg_that_lost_scan_data(tmp_path):
    write_files(tmp_path, THREE_DEFECTS | {"d.jpg": None, "d.xml": make_voc(BOX)})
    content = (tmp_path / "d.jpg").read_bytes()
    write_files(tmp_path, {"d.jpg": content[: len(content) // 2] + b"\xff\xd9"})
    assert "Damaged images: 1 (boxes dropped: 1)" in format_statistics(tmp_path)


def test_statistics_prints_class_name_with_markup_unchanged(tmp_path):
    name = "[bold]pit[/x] :smile: " + "long" * 40
    files = {"a.png": None, "a.xml": make_voc(BOX).replace("划痕", name)}
    assert f" 1  {name}: 40 (40 to 40) × 20 (20 to 20)\n" in format_statistics(write_files(tmp_path, files))


def test_check_names_option_in_fix(tmp_path, run_cli):
    data = write_files(tmp_path / "data", THREE_DEFECTS | {"unlabelled.png": None})
    assert "give it with `clean`" in format_statistics(data)
    assert "give it with --clean" in run_cli("check", data, "--report", tmp_path / "report.html").stdout
