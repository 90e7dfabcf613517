"""COCO metrics, against known values and pycocotools."""

from xml.etree import ElementTree

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from flawline.evaluate import coco_metrics
from flawline.evaluate.coco_metrics import compute_coco_metrics
from tests.support.factories import make_detections, make_sample

BOX = [0, 0, 10, 10]
DISJOINT_BOX = [50, 50, 60, 60]


def test_compute_coco_metrics_counts_false_positive_on_clean_image():
    samples = [make_sample([BOX], "a"), make_sample()]
    hit = make_detections([BOX], [0.5], [0])
    assert compute_coco_metrics(samples, [hit, make_detections()]).map50 == pytest.approx(1)
    scores = compute_coco_metrics(samples, [hit, make_detections([BOX], [0.9], [0])])
    assert (scores.map50, scores.per_class["a"].recall) == (pytest.approx(0.5), 0)


def test_compute_coco_metrics_scores_unknown_class_and_no_detections_zero():
    samples = [make_sample([BOX, DISJOINT_BOX], ["a", "new"])]
    assert compute_coco_metrics(samples, [make_detections([BOX], [0.5], [0])]).map == pytest.approx(0.5)
    assert compute_coco_metrics(samples, [make_detections()]).map50 == 0


def test_compute_coco_metrics_equals_pycocotools_for_packaged_model(real_data_directory, run_cli):
    root = real_data_directory / "neu-det"
    names = (root / "ImageSets/Main/val.txt").read_text().split()
    names.sort(key=lambda name: (name.rpartition("_")[0], int(name.rpartition("_")[2])))
    images = [root / f"IMAGES/{name}.jpg" for name in names]
    predicted = run_cli("predict", "neu-det", *images, "--threshold", 0.001, "--json").json_lines
    (result,) = run_cli("eval", "neu-det", root, "--split", "val", "--json").json_lines
    classes = sorted(result["per_class"])

    def make_annotation(image, label, x1, y1, x2, y2):
        size = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
        return {"image_id": image, "category_id": classes.index(label)} | size

    labels = [
        make_annotation(image, item.findtext("name"), *(float(side.text) for side in item.find("bndbox")))
        for image, name in enumerate(names)
        for item in ElementTree.parse(root / f"ANNOTATIONS/{name}.xml").findall("object")
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": image} for image in range(len(names))],
        "categories": [{"id": index} for index in range(len(classes))],
        "annotations": [label | {"id": index} for index, label in enumerate(labels, 1)],
    }
    ground_truth.createIndex()
    results = [
        make_annotation(image, detection["label"], *detection["box"]) | {"score": detection["score"]}
        for image, line in enumerate(predicted)
        for detection in line["detections"]
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    metrics = [result[key] for key in ("map", "map50", "map75", "map_small", "map_medium", "map_large", "mar")]
    assert metrics == pytest.approx(evaluation.stats[[0, 1, 2, 3, 4, 5, 8]], abs=1e-6)
    assert result["map50"] >= 0.75


def test_compute_coco_metrics_evaluates_only_images_with_boxes_of_each_class(monkeypatch):
    pair_counts = []

    def create_evaluator(labels, *arguments, **options):
        pair_counts.append(len(labels.dataset["images"]) * len(labels.dataset["categories"]))
        return evaluator_class(labels, *arguments, **options)

    evaluator_class = coco_metrics.COCOeval_faster
    monkeypatch.setattr(coco_metrics, "COCOeval_faster", create_evaluator)
    classes = [f"class {index}" for index in range(50)]
    samples = [make_sample([BOX], [name]) for name in classes]
    detections = [make_detections([BOX], [0.9], [index], classes) for index in range(50)]
    assert coco_metrics.compute_coco_metrics(samples, detections).map == pytest.approx(1)
    assert sum(pair_counts) == 50
