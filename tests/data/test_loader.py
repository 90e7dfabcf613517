import json
import shutil
import unicodedata

import numpy as np
import pytest

from flawline import FlawlineError
from flawline.data.loader import load_dataset
from flawline.data.settings import DatasetSettings
from tests.support.annotations import (
    BOX,
    make_coco,
    make_cvat,
    make_label_studio_task,
    make_labelme,
    make_mask,
    make_voc,
    write_files,
)

IMAGES = {"images/a.png": None, "images/b.png": None, "images/c.png": None}
PERCENT = {"x": 20, "y": 20, "width": 40, "height": 40}
FORMATS = {
    "Pascal VOC": {"xml/a.xml": make_voc(BOX), "xml/b.xml": make_voc()},
    "YOLO": {"labels/a.txt": "0 0.4 0.4 0.4 0.4\n", "labels/b.txt": "", "data.yaml": "names:\n  0: 划痕\n"},
    "COCO": {"annotations/all.json": make_coco(["C:\\old\\a.png", "b.png"], [(0, 7)], {7: "划痕"})},
    "LabelMe": {"JSON/A.JSON": make_labelme(("rectangle", [[60, 10], [20, 30]])), "JSON/b.json": make_labelme()},
    "CVAT": {"annotations.xml": make_cvat(a='<box label="划痕" xtl="20.0" ytl="10" xbr="60" ybr="30"/>', b="")},
    "Label Studio": {
        "project-1.json": json.dumps(
            [
                make_label_studio_task("/data/upload/1/0a1b2c3d-a.png", PERCENT | {"rectanglelabels": ["划痕"]}),
                make_label_studio_task("/data/local-files/?d=line%201/b.png"),
                make_label_studio_task("s3://bucket/c.png", was_cancelled=True),
            ],
            indent=1,
        )
    },
}


@pytest.mark.parametrize(
    "transform_text",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: text.replace("  ", "\t"),
    ],
)
@pytest.mark.parametrize("name", FORMATS)
def test_load_dataset_recognises_format_and_separates_clean_from_unlabelled(name, transform_text, tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, IMAGES | {file: transform_text(text) for file, text in FORMATS[name].items()})
    )
    assert (dataset.format, dataset.classes) == (name, ["划痕"])
    assert [issue.kind for issue in dataset.issues if not issue.harmless] == ["image without label"]
    assert [(sample.name, sample.labels) for sample in dataset.samples] == [
        ("images/a.png", ("划痕",)),
        ("images/b.png", ()),
    ]
    np.testing.assert_allclose(dataset.samples[0].boxes, [BOX], atol=1e-4)
    assert [path.name for path in dataset.unlabelled_paths] == ["c.png"]


def test_load_dataset_accepts_label_file_as_source(tmp_path):
    write_files(tmp_path, IMAGES | FORMATS["COCO"] | {"xml/a.xml": make_voc(BOX, [1, 1, 5, 5])})
    with pytest.raises(FlawlineError, match=r"Pascal VOC .* and COCO"):
        load_dataset(tmp_path)
    assert len(load_dataset(tmp_path / "annotations/all.json").samples) == 2
    assert load_dataset(tmp_path, DatasetSettings(format="voc")).annotated_box_counts.total() == 2


def test_load_dataset_treats_good_directory_as_clean(tmp_path):
    dataset = load_dataset(write_files(tmp_path, {"a.png": None, "a.xml": make_voc(BOX), "Good/lot 1/b.png": None}))
    assert [sample.labels for sample in dataset.samples] == [(), ("划痕",)]


def test_load_dataset_keeps_roboflow_splits_with_repeated_names(tmp_path, monkeypatch):
    files = {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [no, '01']"}
    for class_id, directory in enumerate(("train", "valid")):
        files |= {f"{directory}/images/a.jpg": None, f"{directory}/labels/a.txt": f"{class_id} .2 .2 .6 .2 .6 .6"}
    for source in (write_files(tmp_path, files), tmp_path / "data.yaml"):
        assert [(sample.split, sample.labels) for sample in load_dataset(source).samples] == [
            ("train", ("no",)),
            ("val", ("01",)),
        ]
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name("moved")) / "train")
    assert not load_dataset("../data.yaml").issues
    write_files(tmp_path, {"data.yaml": "val: ../gone/pictures\nnames: [a, b]"})
    (issue,) = load_dataset(tmp_path).issues
    assert f"../gone/pictures nor any tail of it is in {tmp_path}" in issue.message


def test_load_dataset_accepts_coco_ids_that_differ_between_splits(tmp_path):
    files = {
        "annotations/instances_train2017.json": make_coco(["a.png"], [(0, 900000)], {1: "pit", 900000: "dent"}),
        "annotations/instances_val2017.json": make_coco(["b.png"], [(0, 1)], {1: "dent", 5: "pit"}),
    }
    samples = load_dataset(write_files(tmp_path, IMAGES | files)).samples
    assert [(sample.split, sample.labels) for sample in samples] == [("train", ("dent",)), ("val", ("dent",))]


def test_load_dataset_keeps_or_reports_every_box(tmp_path):
    files = {
        "a.xml": make_voc(BOX, BOX, [90, 5, 104, 20], [5, 5, 5, 9]),
        "b.xml": make_voc(BOX, size=(50, 100)),
        "c.xml": make_voc([200, 200, 300, 300]),
        "lost.xml": make_voc(BOX, filename="a.png"),
    }
    dataset = load_dataset(write_files(tmp_path, IMAGES | files))
    (kept,) = dataset.samples  # an image whose only box is unusable must not become a clean one
    assert kept.boxes.tolist() == [BOX, [90, 5, 100, 20]]
    assert dataset.annotated_box_counts.total() == 2 + sum(issue.boxes_dropped for issue in dataset.issues) == 7
    assert {"overhanging box", "size mismatch"} <= {issue.kind for issue in dataset.issues}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "0 .5 .5 .1 .1\n0 50 20 10 10"}, "a.txt, line 2.*pixels"),
        ({"a.txt": "0 nan .5 .1 .1"}, "a.txt, line 1"),
        ({"a.txt": "0 half .5 .1 .1"}, "not a number"),
        ({"a.json": make_labelme(("polygon", []))}, "a.json, shape 1 has no points"),
        ({"a.json": make_labelme(("circle", [[1, 1]]))}, "a.json is not complete LabelMe"),
        ({"a.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"masks/a.png": 255 - make_mask(BOX)}, "white defects .* black defects"),
        ({"a.txt": "3 .5 .5 .1 .1", "classes.txt": "pit"}, "class 3"),
        ({"a.xml": make_voc([60, 10, 20, 30])}, "a.xml, object 1.*swapped"),
        ({"a.xml": make_voc(BOX)[:-9]}, "a.xml is not valid"),
        ({"all.json": make_coco(["a.png"], [(0, 2)], {1: "pit"})}, "category_id 2"),
        ({"all.json": make_coco(["a.png"], [(0, 1)], {1: None})}, "category 1 has no class name"),
        ({"a.txt": "", "data.yaml": "nc: 1\nnames: a: b"}, "data.yaml is not valid.*line 2"),
        ({"all.json": '{"images":' + "[" * 100_000}, "all.json is nested deeper"),
        ({"a.xml": make_voc(BOX), "images/a.jpg": None}, "fits both"),
    ],
)
def test_load_dataset_rejects_invalid_label_with_its_location(files, message, tmp_path):
    with pytest.raises(FlawlineError, match=message):
        load_dataset(write_files(tmp_path, IMAGES | files))


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        (
            {"JPEGImages/a.jpg": None, "SegmentationClass/a.png": make_mask(BOX), "a.xml": make_voc(BOX)},
            "",
            [(None, "划痕")],
        ),
        ({"a.jpg": None, "a.txt": "0 .5 .5 .2 .2", "_darknet.labels": "pit", "notes.json": "{"}, "", [(None, "pit")]),
        ({"line_test_2024/a.jpg": None, "line_test_2024/a.xml": make_voc(BOX)}, "", [(None, "划痕")]),
        ({"train/a.jpg": None, "train/a.txt": "0 .5 .5 .2 .2", "test/a.txt": "1 .5 .5 .2 .2"}, "", [("train", "0")]),
        (
            {"cfg/data.yaml": "val: ../val\nnames: [pit]", "val/a.jpg": None, "val/a.txt": "0 .5 .5 .2 .2"},
            "cfg/data.yaml",
            [("val", "pit")],
        ),
        ({"a.jpg": None, "a.xml": make_voc(BOX), "train/stage.json": "{}", "train/b.jpg": None}, "", [(None, "划痕")]),
    ],
)
def test_load_dataset_ignores_unrelated_files(files, source, expected, tmp_path):
    assert [
        (sample.split, *sample.labels) for sample in load_dataset(write_files(tmp_path, files) / source).samples
    ] == expected


@pytest.mark.parametrize(
    "line",
    [
        "0\t0.4\t0.4\t0.4\t0.4",
        "0.0 4e-1 .4 .4 .4 ",
        "0 0,4 0,4 0,4 0,4",
        "0,0.4,0.4,0.4,0.4",
        "0; 0,4; 0,4; 0,4; 0,4",
        "0 .4 .4 .4 .4 0.93",
    ],
)
def test_load_dataset_accepts_yolo_row_variants(line, tmp_path):
    (sample,) = load_dataset(write_files(tmp_path, {"a.png": None, "a.txt": line})).samples
    assert (sample.labels, sample.boxes.round(3).tolist()) == (("0",), [BOX])


@pytest.mark.parametrize(
    ("label", "box"),
    [
        (make_labelme(("circle", [[50, 25], [53, 29]])), [45, 20, 55, 30]),
        (make_labelme(("polygon", [[20, 30], [40, 10], [60, 20]])), BOX),
        (make_labelme(("line", [[20, 10], [60, 10]])), [20, 8, 60, 12]),
        (make_labelme(("point", [[0, 10]])), [0, 8, 2, 12]),
        (make_cvat(a='<box label="x" xtl="40" ytl="20" xbr="60" ybr="30" rotation="90"/>'), [45, 15, 55, 35]),
        (make_cvat(a='<ellipse label="x" cx="40" cy="20" rx="20" ry="10"/>'), BOX),
        (make_cvat(a='<polyline label="x" points="20,10;60.0,30"/>'), BOX),
        (make_cvat(a='<mask label="x" rle="0, 800" left="20" top="10" width="40" height="20"/>'), BOX),
        (json.dumps([make_label_studio_task("a.png", PERCENT | {"rotation": 90, "labels": ["x"]})]), [0, 10, 20, 50]),
        (json.dumps([make_label_studio_task("a.png", {"points": [[20, 20], [60, 60]], "polygonlabels": ["x"]})]), BOX),
        (json.dumps([{"image": "a.png", "annotation_id": 1, "label": [PERCENT | {"rectanglelabels": ["x"]}]}]), BOX),
    ],
)
def test_load_dataset_converts_shape_to_bounding_box(label, box, tmp_path):
    (sample,) = load_dataset(
        write_files(tmp_path, {"a.png": None, "a.xml" if "<" in label else "a.json": label})
    ).samples
    np.testing.assert_allclose(sample.boxes, [box], atol=1e-4)


def test_load_dataset_excludes_tagged_image_without_shape(tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, IMAGES | {"all.xml": make_cvat(a='<tag label="dent"/>', b='<tag label="OK"/>')})
    )
    assert [sample.name for sample in dataset.samples] == ["images/b.png"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"a.jpg": None, "a.png": make_mask(BOX), "b.jpg": None, "b.png": make_mask()},
            {"a.jpg": ["defect"], "b.jpg": []},
        ),
        ({"kos1/Part0.jpg": None, "kos1/Part0_label.bmp": make_mask(BOX, value=1)}, {"kos1/Part0.jpg": ["defect"]}),
        ({"a.png": None, "a_GT.png": make_mask([20, 10, 38, 30], [44, 10, 60, 30])}, {"a.png": ["defect"]}),
        (
            {"img/a.png": None, "any/a.png": np.dstack([make_mask(), make_mask(), make_mask(BOX, value=128)])},
            {"img/a.png": ["defect"]},
        ),
        ({"a.jpg": None, "gt/a.png": make_mask(BOX, value=3)}, {"a.jpg": ["3"]}),
        (
            dict.fromkeys(["test/cut/0.png", "test/hole/0.png", "train/good/0.png"])
            | {f"ground_truth/{name}/0_mask.png": make_mask(BOX) for name in ("cut", "hole")},
            {"test/cut/0.png": ["cut"], "test/hole/0.png": ["hole"], "train/good/0.png": []},
        ),
    ],
)
def test_load_dataset_reads_mask_layouts_of_public_datasets(files, expected, tmp_path):
    dataset = load_dataset(write_files(tmp_path, files))
    assert {sample.name: list(sample.labels) for sample in dataset.samples} == expected
    assert all(sample.boxes.tolist() == [BOX] for sample in dataset.samples if sample.labels)
    assert dataset.image_count == len(expected)


@pytest.mark.parametrize(
    ("masks", "labels"),
    [
        ({"masks/a.png": make_mask([0, 0, 9, 9]) + make_mask(BOX, value=85)}, ["defect"] * 2),
        ({"masks/a.png": make_mask([18, 8, 62, 32]) - make_mask(BOX, value=253)}, ["2"]),
        ({"masks/a.png": np.dstack([make_mask(), make_mask(), make_mask(), make_mask(BOX)])}, ["defect"]),
        ({"masks/a.jpg": make_mask([16, 8, 64, 32], value=2)}, ["defect"]),
        (
            {"masks/1_crack/a.png": make_mask(BOX), "masks/missing_label/a.png": make_mask(BOX)},
            ["1_crack", "missing_label"],
        ),
        (
            {"masks/a/000.png": make_mask(BOX), "masks/a/001.png": make_mask([0, 0, 9, 9]), "masks/b.png": "cut"},
            ["defect"] * 2,
        ),
    ],
)
def test_load_dataset_keeps_every_region_of_mask(masks, labels, tmp_path):
    assert [sorted(sample.labels) for sample in load_dataset(write_files(tmp_path, IMAGES | masks)).samples] == [labels]


def test_load_dataset_uses_class_list_of_each_yolo_directory(tmp_path):
    files = {"one/classes.txt": "pit\ndent", "two/data.yaml": "path: ds\nval: A\nnames: [dent, pit]"}
    for directory in ("one", "two/ds/A"):
        files |= {f"{directory}/a.png": None, f"{directory}/a.txt": "0 .5 .5 .2 .2"}
    assert [(sample.split, *sample.labels) for sample in load_dataset(write_files(tmp_path, files)).samples] == [
        (None, "pit"),
        ("val", "dent"),
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"one/b.png": None, "two/b.xml": make_voc(), "two/a.png": None, "two/a.xml": make_voc(BOX)},
        {"one/b.png": None, "two/b.xml": make_voc(), "one/a.png": None, "one/a.xml": make_voc(BOX)},
        {"b.png": None, "gone.xml": make_voc(filename="b.png"), "a.png": None, "a.xml": make_voc(BOX)},
        {"clean/NG/b.png": None, "clean/NG/a.png": None, "clean/NG/a.xml": make_voc(BOX)},
        IMAGES
        | {
            "a.json": make_labelme(("line", [[1, 1], [9, 9]])),
            "b.json": make_labelme()[:-1] + ', "flags": {"x": true}}',
        },
        IMAGES
        | {"train.json": make_coco(["a.png"], [(0, 1)], {1: "x"}), "test.json": make_coco(["b.png"], [], {1: "x"})},
        IMAGES | {"labels/a.txt": "0 .5 .5 .2 .2", "labels/b.txt": "", "predict/b.txt": "0 .5 .5 .2 .2"},
        IMAGES | {"a.xml": make_voc(BOX), "b.xml": "", "b.txt": "", "c.txt": "exposure 12 ms"},
    ],
)
def test_load_dataset_never_treats_ambiguous_image_as_clean(files, tmp_path):
    assert [
        (sample.path.name, len(sample.labels)) for sample in load_dataset(write_files(tmp_path, files)).samples
    ] == [("a.png", 1)]


def test_load_dataset_does_not_match_orphan_label_to_another_lot(tmp_path):
    dataset = load_dataset(
        write_files(tmp_path, {"one/2.xml": make_voc([1, 1, 9, 9]), "two/2.png": None, "two/2.xml": make_voc(BOX)})
    )
    assert (dataset.samples[0].boxes.tolist(), len(dataset.orphan_samples)) == ([BOX], 1)


def test_load_dataset_does_not_take_photograph_in_masks_directory_for_mask(tmp_path):
    assert (
        len(load_dataset(write_files(tmp_path, {"masks/a_mask.png": None, "a_mask.xml": make_voc(BOX)})).samples) == 1
    )


@pytest.mark.parametrize(("images", "labels"), [("{}/Pics", "{}/XML"), ("{}_images", "{}_Labels"), ("im/{}", "an/{}")])
def test_load_dataset_matches_repeated_names_by_lot(images, labels, tmp_path):
    files = {}
    for lot in range(1, 20):
        files |= {f"{images.format(lot)}/1.png": None, f"{labels.format(lot)}/1.png.xml": make_voc([0, 0, lot, 9])}
    assert [sample.boxes[0, 2] for sample in load_dataset(write_files(tmp_path, files)).samples] == list(range(1, 20))


def test_load_dataset_matches_decomposed_unicode_names(tmp_path):
    files = {
        unicodedata.normalize("NFD", "긁힘 é.png"): None,
        "all.json": make_coco(["긁힘 é.png"], [(0, 1)], {1: "x"}),
    }
    assert len(load_dataset(write_files(tmp_path, files)).samples) == 1


def test_load_dataset_treats_only_named_or_declared_directories_as_clean(tmp_path):
    directories = ["OK 2", "no-defects", "良品", "not_ok", "normal_maps", "line"]
    files = {f"data/{directory}/{n}.png": None for n, directory in enumerate(directories)} | {"elsewhere/z.png": None}
    files |= {"data/clean/a.png": None, "data/clean/a.xml": make_voc(BOX), "data/clean/forgotten.png": None}
    write_files(tmp_path, files)

    def list_clean_directories(*declared):
        samples = load_dataset(tmp_path / "data", DatasetSettings(clean=declared)).samples
        return {sample.path.parent.name for sample in samples if not sample.labels}

    assert list_clean_directories() == set(directories[:3])
    assert list_clean_directories("line", tmp_path / "elsewhere") == {*directories[:3], "line", "elsewhere"}


def test_load_dataset_renames_merges_and_ignores_classes(tmp_path):
    labels = make_coco(["a.png", "b.png", "c.png"], [(0, 1), (1, 2), (1, 3), (2, 3)], {1: "pit", 2: "pti", 3: "d"})
    settings = DatasetSettings(rename={"pit": "hole", "pti": "hole"}, ignore=["d"])
    dataset = load_dataset(write_files(tmp_path, IMAGES | {"all.json": labels}), settings)
    assert [sample.labels for sample in dataset.samples] == [("hole",), ("hole",)]
    assert (dataset.label_ids.ids["hole"], sum(issue.boxes_dropped for issue in dataset.issues)) == (1, 2)
