"""How the Label Studio reader joins results into regions, and selects among annotations."""

import json

import pytest

from tests.support.annotation_writers import CLASS_NAME, create_studio_rectangle, list_boxes, load_files
from tests.support.annotations import BOX, make_label_studio_task

OTHER_BOX = [70, 35, 90, 45]


def load_tasks(root, *tasks):
    return load_files(root, {"all.json": json.dumps(tasks)})


@pytest.mark.parametrize("region_id", [None, "r1"])
def test_label_studio_reader_keeps_different_shapes_with_one_id(region_id, tmp_path):
    task = make_label_studio_task("a.png", create_studio_rectangle(BOX), create_studio_rectangle(OTHER_BOX))
    for result in task["annotations"][0]["result"]:
        result["id"] = region_id
    assert list_boxes(load_tasks(tmp_path, task)) == {"a.png": [[*BOX, CLASS_NAME], [*OTHER_BOX, CLASS_NAME]]}


def test_label_studio_reader_selects_one_of_two_tasks_for_one_image(tmp_path):
    tasks = [make_label_studio_task("a.png", create_studio_rectangle(box)) for box in ([21, 11, 61, 31], BOX)]
    assert list_boxes(load_tasks(tmp_path, *tasks)) == {"a.png": [[*BOX, CLASS_NAME]]}


def test_label_studio_reader_excludes_empty_ground_truth_beside_defect(tmp_path):
    task = make_label_studio_task("a.png", create_studio_rectangle(BOX))
    task["annotations"].append({"result": [], "ground_truth": True})
    dataset = load_tasks(tmp_path, task)
    assert not dataset.samples
    assert any("ground truth marks no defect" in issue.message for issue in dataset.issues)
