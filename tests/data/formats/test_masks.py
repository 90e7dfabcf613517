"""Segmentation masks as labelling tools and public data sets write them."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from flawline import FlawlineError, load_dataset
from tests.support.annotations import BOX, make_mask, make_voc, write_files

OTHER_BOX = [70, 35, 90, 45]
VOC_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, *[9, 9, 99] * 251, 224, 224, 192]
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nscratch:250,50,83::\npit:52,209,183::\n"


def encode_palette(indices, palette=VOC_PALETTE):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def paint(*regions, background=(0, 0, 0)):
    """Return a BGR mask from (box, RGB colour) pairs."""
    pixels = np.full((50, 100, 3), background[::-1], np.uint8)
    for (x1, y1, x2, y2), color in regions:
        pixels[y1:y2, x1:x2] = color[::-1]
    return pixels


def get_boxes(dataset):
    return {s.name: sorted(zip(s.labels, s.boxes.tolist(), strict=True)) for s in dataset.samples}


def get_kinds(dataset):
    return [problem.kind for problem in dataset.issues if not problem.harmless]


def test_palette_mask_is_read_by_index_with_255_ignored(tmp_path):
    indices = make_mask([17, 7, 63, 33], [0, 0, 5, 50])
    indices[10:30, 20:60] = 1
    indices[35:45, 70:90] = 40
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "masks/a.png": encode_palette(indices)}))
    assert get_boxes(dataset) == {"a.jpg": [("1", BOX), ("40", OTHER_BOX)]}


@pytest.mark.parametrize(
    ("indices", "palette"),
    [
        (make_mask(BOX), [value for value in range(256) for _ in range(3)]),
        (make_mask(BOX, value=1), [0, 0, 0, 255, 255, 255]),
        (1 - make_mask(BOX, value=1), [255, 255, 255, 0, 0, 0]),
        (1 - make_mask(BOX, value=1), [255, 0, 0, 0, 0, 0]),
    ],
)
def test_palette_from_an_image_optimizer_is_read_by_color(indices, palette, tmp_path):
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "masks/a.png": encode_palette(indices, palette)}))
    assert get_boxes(dataset) == {"a.jpg": [("defect", BOX)]}


@pytest.mark.parametrize("encode", [encode_palette, np.asarray])
def test_mask_with_only_ignored_pixels_is_neither_defect_nor_good(encode, tmp_path):
    outlined = make_mask([17, 7, 63, 33]) - make_mask(BOX, value=253)
    files = {"a.jpg": None, "b.jpg": None, "masks/a.png": encode(outlined), "masks/b.png": encode(make_mask(BOX))}
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_boxes(dataset) == {"a.jpg": [("2", BOX)]}
    assert get_kinds(dataset) == ["only ignored pixels"]


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace(",", ", ")])
@pytest.mark.parametrize("background", [(0, 0, 0), (0, 128, 0)])
def test_labelmap_names_colors(background, save, tmp_path):
    files = {
        "labelmap.txt": save(LABELMAP.replace("0,0,0", ",".join(map(str, background)))),
        "JPEGImages/a.jpg": None,
        "JPEGImages/b.jpg": None,
        "SegmentationClass/a.png": paint((BOX, (250, 50, 83)), (OTHER_BOX, (52, 209, 183)), background=background),
        "SegmentationClass/b.png": paint(background=background),
        "SegmentationObject/a.png": paint((BOX, (128, 0, 0)), (OTHER_BOX, (0, 128, 0))),
        "SegmentationObject/b.png": paint(),
    }
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_boxes(dataset) == {"JPEGImages/a.jpg": [("pit", OTHER_BOX), ("scratch", BOX)], "JPEGImages/b.jpg": []}
    assert dataset.classes == ["scratch", "pit"]
    assert not dataset.issues


@pytest.mark.parametrize("line", ["pit:1,2::", "pit:1,2,300::", "pit:250,50,83::"])
def test_labelmap_rejects_invalid_line(line, tmp_path):
    files = {"labelmap.txt": LABELMAP + line, "a.jpg": None, "masks/a.png": paint((BOX, (250, 50, 83)))}
    with pytest.raises(FlawlineError, match=r"labelmap\.txt"):
        load_dataset(write_files(tmp_path, files))


def test_labelme_voc_export_gives_names_and_instances(tmp_path):
    left = [0, 0, 40, 50]
    right = [40, 0, 80, 50]
    files = {
        "class_names.txt": "_background_\npit\nscratch",
        "JPEGImages/a.jpg": None,
        "SegmentationClass/a.png": encode_palette(make_mask(left, right, value=2)),
        "SegmentationObject/a.png": encode_palette(make_mask(left, value=1) + make_mask(right, value=2)),
        "SegmentationClassVisualization/a.jpg": None,
        "SegmentationObjectVisualization/a.jpg": None,
    }
    dataset = load_dataset(write_files(tmp_path, files))
    assert get_boxes(dataset) == {"JPEGImages/a.jpg": [("scratch", left), ("scratch", right)]}
    assert not get_kinds(dataset)


def test_label_previews_are_not_photographs(tmp_path):
    files = {"Annotations/a.xml": make_voc(BOX), "AnnotationsVisualization/a.jpg": None, "JPEGImages/a.jpg": None}
    dataset = load_dataset(write_files(tmp_path, files))
    assert list(get_boxes(dataset)) == ["JPEGImages/a.jpg"]
    assert dataset.image_count == 1


def test_mvtec_loco_layout_is_read(tmp_path):
    files = dict.fromkeys(["train/good/000.png", "test/logical_anomalies/000.png", "test/structural_anomalies/000.png"])
    files |= {
        "defects_config.json": '[{"defect_name": "gap", "pixel_value": 236, "saturation_threshold": 100}]',
        "ground_truth/logical_anomalies/000/000.png": make_mask(BOX, value=236),
        "ground_truth/logical_anomalies/000/001.png": make_mask(OTHER_BOX, value=237),
        "ground_truth/structural_anomalies/000/000.png": make_mask(BOX, value=255),
    }
    assert get_boxes(load_dataset(write_files(tmp_path, files))) == {
        "train/good/000.png": [],
        "test/logical_anomalies/000.png": [("logical_anomalies", BOX), ("logical_anomalies", OTHER_BOX)],
        "test/structural_anomalies/000.png": [("structural_anomalies", BOX)],
    }


def test_unreadable_mask_excludes_image_in_good_directory(tmp_path):
    files = {"bad/a.jpg": None, "good/b.jpg": None, "masks/a.png": make_mask(BOX), "masks/b.png": "cut off"}
    dataset = load_dataset(write_files(tmp_path, files))
    assert list(get_boxes(dataset)) == ["bad/a.jpg"]
    assert get_kinds(dataset) == ["unreadable mask"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    color=st.tuples(*[st.integers(0, 255)] * 3),
    index=st.integers(3, 254),
    encoding=st.sampled_from(["color", "palette", "gray"]),
    has_known_region=st.booleans(),
    side=st.integers(1, 9),
)
def test_unlisted_mask_value_never_gives_good_part_or_box(color, index, encoding, has_known_region, side):
    region = [70, 35, 70 + side, 35 + side]
    known = [BOX] if has_known_region else []
    if color in ((0, 0, 0), (250, 50, 83), (52, 209, 183), (224, 224, 192)):
        color = (1, 2, 3)
    indices = make_mask(*known, value=1) + make_mask(region, value=index)
    content = {
        "color": paint(*((box, (250, 50, 83)) for box in known), (region, color)),
        "palette": encode_palette(indices),
        "gray": indices,
    }[encoding]
    files = {"labelmap.txt": LABELMAP, "good/a.jpg": None, "SegmentationClass/a.png": content}
    with tempfile.TemporaryDirectory() as directory:
        dataset = load_dataset(write_files(Path(directory), files))
    assert not dataset.samples
    assert get_kinds(dataset) == ["unsupported label"]


@pytest.mark.parametrize(
    "colors",
    [
        [0, 0, 0, 128, 128, 128, 255, 255, 255],
        [255, 255, 255, 0, 0, 0, 255, 0, 0],
        [68, 1, 84, 33, 145, 140, 253, 231, 37],
    ],
)
def test_palette_mask_is_read_by_index_whatever_its_colors(colors, tmp_path):
    indices = make_mask([17, 7, 63, 33]) - make_mask(BOX, value=254) + make_mask(OTHER_BOX, value=2)
    files = {"a.jpg": None, "masks/a.png": encode_palette(indices, colors + [0] * 759)}
    assert get_boxes(load_dataset(write_files(tmp_path, files))) == {"a.jpg": [("1", BOX), ("2", OTHER_BOX)]}


def test_gray_mask_keeps_thin_class_inside_ignored_outline(tmp_path):
    files = {"a.jpg": None, "masks/a.png": make_mask([17, 7, 63, 15]) - make_mask([20, 10, 60, 12], value=253)}
    assert get_boxes(load_dataset(write_files(tmp_path, files))) == {"a.jpg": [("2", [20, 10, 60, 12])]}


def test_labelmap_color_takes_precedence_over_line_order(tmp_path):
    files = {"labelmap.txt": "background:0,0,0::\npit:2,2,2::\nscratch:1,1,1::\n", "a.jpg": None}
    dataset = load_dataset(write_files(tmp_path, files | {"masks/a.png": paint((BOX, (1, 1, 1)))}))
    assert get_boxes(dataset) == {"a.jpg": [("scratch", BOX)]}
