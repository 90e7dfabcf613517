"""Properties of every reader: what it does not understand never gives a good part or a silently different box."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline import FlawlineError
from tests.support.annotation_writers import (
    CLASS_NAME,
    NAMED_FIELD_WRITERS,
    WRITERS,
    list_boxes,
    list_issue_kinds,
    load_files,
    write_yolo,
)

seeded = settings(max_examples=12, derandomize=True, database=None, deadline=None)
BOXES = st.tuples(st.integers(10, 50), st.integers(5, 20), st.integers(5, 30), st.integers(5, 20)).map(
    lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3])
)
INVENTED_NAMES = st.text("bcdfgkmpqz", min_size=5, max_size=8)
NAMES = INVENTED_NAMES | st.sampled_from(["angle", "theta", "skew", "offset_x", "scale", "rbox", "transform"])
NUMBERS = st.integers(1, 359) | st.integers(-3000, -1).map(lambda value: value / 100)
# After a YOLO box, numbers between 0 and 1 are a valid polygon.
NON_COORDINATES = NUMBERS.filter(lambda value: abs(value) > 1.5)
VALUES = NUMBERS | st.fixed_dictionaries({"u": NUMBERS, "v": NUMBERS})


def load_temporary(files):
    with tempfile.TemporaryDirectory() as directory:
        return load_files(Path(directory), files)


def assert_excluded(dataset, cause):
    assert not dataset.samples
    assert any(cause in problem.message for problem in dataset.issues if not problem.harmless)


@pytest.mark.parametrize("name", NAMED_FIELD_WRITERS)
@seeded
@given(BOXES, NAMES, VALUES)
def test_reader_excludes_image_with_unknown_numeric_region_field(name, box, field, value):
    if isinstance(value, dict) and name in ("cvat", "csv", "severstal"):  # these hold only text
        value = list(value.values())
    assert_excluded(load_temporary(WRITERS[name]([box], {field: value})), field)


@pytest.mark.parametrize("name", NAMED_FIELD_WRITERS)
@seeded
@given(BOXES, INVENTED_NAMES)
def test_reader_keeps_box_and_reports_unknown_text_field(name, box, field):
    dataset = load_temporary(WRITERS[name]([box], {field: "steel"}))
    assert list_boxes(dataset) == {"a.png": [[*box, CLASS_NAME]]}
    assert [field in problem.message for problem in dataset.issues] == [True]


@pytest.mark.parametrize("name", [name for name in NAMED_FIELD_WRITERS if name != "tianchi"])  # it has no good parts
@seeded
@given(NAMES, VALUES | st.sampled_from(["scratch", "NG", "N_OK"]))
def test_reader_never_makes_a_good_part_from_unknown_image_field(name, field, value):
    assert list_boxes(load_temporary(WRITERS[name]([]))) == {"a.png": []}
    dataset = load_temporary(WRITERS[name]([], image_extra={field: value}))
    assert not dataset.samples
    assert {"unsupported label", "tag without shape"} & set(list_issue_kinds(dataset))


@pytest.mark.parametrize(
    ("name", "known", "replacement"),
    [
        ("voc", "bndbox", "{}"),
        ("voc", "object", "{}"),
        ("labelme-xml", "polygon", "{}"),
        ("labelme-xml", "bounding_box", "{}"),
        ("cvat", "<box", "<{}"),
        ("coco", "bbox", "{}"),
        ("labelme", "rectangle", "{}"),
        ("label-studio", "rectanglelabels", "{}labels"),
        ("label-studio", '"value"', '"type": "{}", "value"'),
        ("label-studio-min", '"x"', '"{}"'),
        ("tianchi", "bbox", "{}"),
    ],
)
@seeded
@given(BOXES, INVENTED_NAMES)
def test_reader_excludes_image_with_unknown_region_type(name, known, replacement, box, kind):
    files = {path: text.replace(known, replacement.format(kind)) for path, text in WRITERS[name]([box]).items()}
    dataset = load_temporary(files)
    assert not dataset.samples
    assert "unsupported label" in list_issue_kinds(dataset)


@pytest.mark.parametrize("name", ["dota", "pixel-rows"])
@seeded
@given(BOXES, st.lists(NUMBERS, min_size=1, max_size=4))
def test_text_reader_excludes_image_with_extra_columns(name, box, suffix):
    assert_excluded(load_temporary(WRITERS[name]([box], suffix)), "line 1")


@settings(seeded, max_examples=60)
@given(BOXES, st.lists(NON_COORDINATES, min_size=1, max_size=5) | st.tuples(st.floats(0.25, 1), st.integers(1, 9)))
def test_yolo_reader_never_changes_box_for_extra_columns(box, suffix):
    try:
        dataset = load_temporary(write_yolo([box], suffix))
    except FlawlineError as error:
        assert "line 1" in str(error)
        return
    if dataset.samples:
        assert list_boxes(dataset) == {"a.png": [[*box, CLASS_NAME]]}
    else:
        assert_excluded(dataset, "line 1")


@pytest.mark.parametrize("name", ["voc", "coco", "labelme"])
def test_reader_excludes_unsupported_image_from_good_directory(name, tmp_path):
    files = WRITERS[name]([], image_extra={"regions": {"x": 3, "y": 4}})
    files = {f"good/{path}": text for path, text in files.items()} | {f"good/{stem}.png": None for stem in "abc"}
    assert list_boxes(load_files(tmp_path, files)) == {"good/b.png": [], "good/c.png": []}
