"""Every reader returns the boxes that were written, and answers a damaged file with valid boxes or a message."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flawline import FlawlineError
from flawline.data.integrity import check_dataset
from flawline.data.loader import load_dataset
from flawline.data.statistics import DatasetStatistics
from tests.support.annotation_writers import CLASS_NAME, HEIGHT, WIDTH, WRITERS, list_boxes, load_files
from tests.support.annotations import make_mask, write_files
from tests.support.fuzz import MAX_EXAMPLES, corrupt_bytes, generate_mutations

pytestmark = pytest.mark.soak

BOXES = st.tuples(st.integers(0, 88), st.integers(0, 38), st.integers(2, 30), st.integers(2, 20)).map(
    lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3])
)
IMAGE_LIMITS = (WIDTH, HEIGHT) * 2


def load_and_check(files):
    with tempfile.TemporaryDirectory() as directory:
        dataset = check_dataset(load_files(Path(directory), files))
        json.dumps(DatasetStatistics(dataset, 2).to_json(), allow_nan=False)
        return dataset


def assert_valid_boxes(dataset):
    for sample in dataset.samples:
        assert ((sample.boxes[:, :2] >= 0) & (sample.boxes[:, 2:] <= (WIDTH, HEIGHT))).all()
        assert (sample.boxes[:, 2:] >= sample.boxes[:, :2]).all()
        assert all(label.strip().encode() for label in sample.labels)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "severstal"])  # run lengths cannot overhang
@settings(max_examples=MAX_EXAMPLES // 4)
@given(st.lists(BOXES, min_size=1, max_size=6))
def test_reader_clips_boxes_and_keeps_or_reports_each(name, boxes):
    dataset = load_and_check(WRITERS[name](boxes))
    (sample,) = dataset.samples
    expected = {tuple(np.minimum(box, IMAGE_LIMITS).tolist()) for box in boxes}
    assert {tuple(box) for box in sample.boxes.round(2).tolist()} == expected
    assert set(sample.labels) == {CLASS_NAME}
    assert len(sample.boxes) + sum(issue.boxes_dropped for issue in dataset.issues) == len(boxes)


@pytest.mark.parametrize("name", WRITERS)
def test_reader_gives_valid_boxes_or_names_the_path_for_damaged_bytes(name):
    files = WRITERS[name]([(20, 10, 60, 30), (5, 5, 9, 40)])
    accepted = []

    @settings(max_examples=MAX_EXAMPLES)
    @given(st.one_of(st.tuples(st.just(path), corrupt_bytes(text.encode())) for path, text in files.items()))
    @example(next((path, text.encode() + b"\n") for path, text in files.items()))
    def check_damage(damage):
        try:
            dataset = load_and_check(files | dict([damage]))
        except FlawlineError as error:
            assert tempfile.gettempdir() in str(error)
        else:
            assert_valid_boxes(dataset)
            accepted.extend(dataset.samples)

    check_damage()
    assert accepted


@pytest.mark.parametrize("name", WRITERS)
def test_reader_never_makes_a_good_part_from_a_mutated_value(name, tmp_path):
    files = WRITERS[name]([(20, 10, 23, 30)])
    assert list_boxes(load_files(tmp_path, files)) == {"a.png": [[20, 10, 23, 30, CLASS_NAME]]}
    accepted_count = 0
    for target, text in files.items():
        write_files(tmp_path, files)
        for mutation in generate_mutations(text):
            write_files(tmp_path, {target: mutation})
            try:
                dataset = load_dataset(tmp_path)
            except FlawlineError as error:
                assert str(tmp_path) in str(error), mutation
                continue
            assert_valid_boxes(dataset)
            accepted_count += len(dataset.samples)
            # Only a mutation that removes the region, and its class name with it, may leave a good part.
            if CLASS_NAME in mutation or json.dumps(CLASS_NAME) in mutation:
                is_emptied = '"annotations": []' in mutation or '"annotations": {}' in mutation
                assert is_emptied or all(sample.labels for sample in dataset.samples), mutation
    assert accepted_count


@settings(max_examples=MAX_EXAMPLES // 4)
@given(BOXES)
def test_mask_reader_gives_the_bounding_box(box):
    (sample,) = load_and_check({"masks/a.png": make_mask(box)}).samples
    assert sample.boxes.tolist() == [np.minimum(box, IMAGE_LIMITS).tolist()]
