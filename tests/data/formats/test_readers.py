"""Each reader against the layouts that the labelling tools write."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from flawline import FlawlineError
from flawline.data.loader import load_dataset
from tests.support.annotation_writers import (
    CLASS_NAME,
    WRITERS,
    create_studio_rectangle,
    list_boxes,
    list_issue_kinds,
    load_files,
    write_coco,
    write_cvat,
    write_label_studio_minimal,
    write_labelme,
    write_labelme_xml,
    write_voc,
)
from tests.support.annotations import BOX, make_label_studio_task, make_mask, write_files

EXPECTED = {"a.png": [[*BOX, CLASS_NAME]]}
UNROTATED_BOX = [30, 0, 50, 40]  # becomes BOX after a quarter turn
YOLO_BOX = "0 0.4 0.4 0.4 0.4"
YOLO_RECTANGLE = "0 0.2 0.2 0.6 0.2 0.6 0.6 0.2 0.6"


def assert_read_cleanly(root, files, expected=EXPECTED):
    dataset = load_files(root, files)
    assert list_boxes(dataset) == expected
    assert not list_issue_kinds(dataset)
    return dataset


def assert_excluded(root, files, message):
    dataset = load_files(root, files)
    assert not dataset.samples
    (problem,) = [problem for problem in dataset.issues if not problem.harmless]
    assert message in problem.message


@pytest.mark.parametrize(
    "files",
    [
        write_coco([UNROTATED_BOX], {"segmentation": [], "attributes": {"occluded": False, "rotation": 90.0}}),
        write_voc([UNROTATED_BOX], {"attributes": {"attribute": {"name": "rotation", "value": 270.0}}}),
        write_labelme_xml([UNROTATED_BOX], {"attributes": "rotation=90.0, material=steel"}),
        write_voc([[1, 1, 2, 2]], {"robndbox": {"cx": 40, "cy": 20, "w": 20, "h": 40, "angle": 1.570796}}),
        {"a.txt": f"imagesource:camera\ngsd:null\n40 10 60 20 40 30 20 20 {CLASS_NAME} 0\n"},
    ],
)
def test_reader_applies_rotation(files, tmp_path):
    assert_read_cleanly(tmp_path, files)


@pytest.mark.parametrize(
    "files",
    [
        write_voc(
            [BOX],
            {"pose": "Unspecified", "truncated": 1, "difficult": 0, "occluded": 1, "extra": ""},
            {"folder": "x", "path": "C:/a.png", "source": {"database": "Unknown"}, "owner": {"name": "x"}},
        ),
        write_coco(
            [BOX],
            {"id": 3, "area": 800, "iscrowd": 0, "ignore": 0, "attributes": {"rotation": 0.0, "track_id": 2}},
            {"license": 1, "flickr_url": "", "date_captured": 0, "extra": {"name": "a.png"}, "path": "/x/a.png"},
        ),
        write_cvat([BOX], {"source": "manual", "occluded": 1, "z_order": 2, "group_id": 1}, {"id": 4, "job_id": 2}),
        write_labelme(
            [BOX],
            {"group_id": None, "description": "", "flags": {}, "mask": None, "score": 0.9, "line_color": [0, 9, 0]},
            {"version": "5.4.1", "flags": {}, "imageData": "AAAA", "fillColor": [255, 0, 0, 128], "checked": True},
        ),
    ],
)
def test_reader_reports_nothing_for_exporter_metadata(files, tmp_path):
    assert not assert_read_cleanly(tmp_path, files).issues


@pytest.mark.parametrize(("declared", "codec"), [("gb2312",) * 2, ("Shift_JIS",) * 2, ("utf8",) * 2, ("UTF-16",) * 2])
def test_voc_reader_uses_declared_encoding(declared, codec, tmp_path):
    text = f'<?xml version="1.0" encoding="{declared}"?>' + write_voc([BOX], {"name": "凹坑"})["a.xml"]
    assert_read_cleanly(tmp_path, {"a.xml": text.encode(codec)}, {"a.png": [[*BOX, "凹坑"]]})


def test_voc_reader_refuses_entities(tmp_path):
    text = '<!DOCTYPE annotation [<!ENTITY kind "pit">]>' + write_voc([BOX], {"name": "deep &kind;"})["a.xml"]
    with pytest.raises(FlawlineError, match="entity &kind;"):
        load_files(tmp_path, {"a.xml": text})


def test_voc_reader_ignores_tag_case(tmp_path):
    text = write_voc([BOX])["a.xml"].replace("object>", "Object>").replace("bndbox>", "BndBox>")
    assert_read_cleanly(tmp_path, {"a.xml": text})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": ""}, "is empty"),
        (write_voc([], image_extra={"segmented": 1}), "`format` masks"),
        (write_voc([BOX], {"robndbox": {"cx": 40, "cy": 20, "w": 20, "h": 40, "angle": 90}}), "radians"),
        (write_coco([BOX], {"bbox": [20, 10, 40, 20, 30]}), "no bbox of"),
        (write_coco([BOX], {"bbox_mode": 0}), "bbox_mode"),
        (write_coco([BOX], {"format": "xyxy"}), "'format' (xyxy)"),
        (write_coco([BOX], {"path": [[1, 2], [3, 4]]}), "'path'"),
        ({"all.json": write_coco([BOX])["all.json"][:-1] + ', "bbox_format": "xyxy"}'}, "'bbox_format'"),
        (write_coco([], image_extra={"defect_id": 3}), "tagged 3"),
        (write_coco([BOX], {"ignore": 1}), "marked to be ignored"),
        (write_coco([BOX], {"bbox": [], "segmentation": {"size": [50, 100], "counts": [7]}}), "do not fill"),
        (write_labelme([BOX], {"label": "__ignore__"}), "marked to be ignored"),
        (write_labelme([], image_extra={"tags": ["scratch"]}), "tagged scratch"),
        (write_label_studio_minimal([], image_extra={"defect": "scratch"}), "tagged scratch"),
        ({"all.json": json.dumps([make_label_studio_task("a.png", {"rle": [1], "brushlabels": ["x"]})])}, "truncated"),
        ({"a.txt": f"{YOLO_BOX} 1 0.7 0.7 0.1 0.1"}, "several boxes"),
        ({"a.txt": f"{YOLO_BOX} 1 0.7 0.7 0.1 0.1 0 0.1 0.1 0.1 0.1"}, "several boxes"),
        ({"a.txt": f"{YOLO_BOX} 0.87 1"}, "triangle"),
        ({"a.txt": f"{YOLO_BOX} 37.5"}, "sixth column"),
        ({"a.txt": f"{YOLO_RECTANGLE} 0.1 0.4 0.87 1"}, "may end in a score and a track id"),
        ({"a.txt": "0 0.7 0.7 0.2 0.2 0.6 0.6 0.8 0.8 0.3 5"}, "kpt_shape"),
        (write_labelme([BOX], {"shape_type": "ellipse", "points": [[20, 10], [60, 30]]}), "ellipse of 2 points"),
        ({"a.txt": "0 0.7 0.7 0.2 0.2 0.6 0.6 0.8 0.8"}, "kpt_shape"),
        ({"t.csv": "image,label,x1,y1,x2,y2\na.png,scratch,,,,\n"}, "tagged scratch"),
        ({"t.csv": "image,label,x1,y1,x2,y2\na.png,scratch,20,5,10,60,30\n"}, "more cells"),
        ({"t.csv": "ImageId,ClassId,EncodedPixels\na.png,1,4999 9\n"}, "outside the 100×50 image"),
    ],
)
def test_reader_excludes_image_and_names_cause(files, message, tmp_path):
    assert_excluded(tmp_path, files, message)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_coco_reader_decodes_run_lengths_without_bbox(is_compressed, tmp_path):
    segmentation = {"size": [50, 100], "counts": [1010, *[20, 30] * 39, 20, 2020]}
    if is_compressed:
        coco_mask = pytest.importorskip("pycocotools.mask")
        segmentation["counts"] = coco_mask.encode(np.asfortranarray(make_mask(BOX, value=1)))["counts"].decode()
    dataset = assert_read_cleanly(tmp_path, write_coco([BOX], {"bbox": [], "segmentation": segmentation, "iscrowd": 1}))
    assert list_issue_kinds(dataset, harmless=True) == ["crowd annotation"]


@pytest.mark.parametrize("captions", [[], [{"id": 1, "image_id": 1, "category_id": 0, "caption": "a plate"}]])
def test_coco_reader_skips_captions(captions, tmp_path):
    content = json.loads(write_coco([])["all.json"]) | {"annotations": captions, "categories": []}
    assert_read_cleanly(tmp_path, write_coco([BOX]) | {"captions_train.json": json.dumps(content)})


def test_coco_reader_names_missing_field(tmp_path):
    with pytest.raises(FlawlineError, match="category 7 has no class name"):
        load_files(tmp_path, {"all.json": write_coco([BOX])["all.json"].replace('"name"', '"title"')})
    with pytest.raises(FlawlineError, match="lacks the field 'file_name'"):
        load_files(tmp_path, {"all.json": write_coco([BOX])["all.json"].replace("file_name", "title")})


def test_tianchi_reader_skips_defect_configuration(tmp_path):
    configuration = json.dumps([{"defect_name": "gap", "pixel_value": 236}])
    assert_read_cleanly(tmp_path, write_voc([BOX]) | {"defects_config.json": configuration})


def test_labelme_reader_merges_group_of_one_class(tmp_path):
    content = json.loads(write_labelme([[20, 10, 30, 20], [50, 20, 60, 30]] * 2, {"group_id": 0})["a.json"])
    content["shapes"][2]["label"] = "pit"
    content["shapes"][3]["label"] = "__ignore__"
    expected = {"a.png": [[20, 10, 30, 20, "pit"], [*BOX, CLASS_NAME]]}
    assert_read_cleanly(tmp_path, {"a.json": json.dumps(content)}, expected)


def test_labelme_reader_includes_last_pixel_of_mask(tmp_path):
    files = write_labelme([[20, 10, 59, 10]], {"shape_type": "mask"})
    assert_read_cleanly(tmp_path, files, {"a.png": [[20, 10, 60, 11, CLASS_NAME]]})


def test_labelme_xml_reader_skips_deleted_objects(tmp_path):
    text = write_labelme_xml([[1, 1, 9, 9], BOX])["a.xml"].replace("<deleted>0", "<deleted>1", 1)
    assert assert_read_cleanly(tmp_path, {"a.xml": text}).format == "LabelMe XML"


def encode_brush(pixels):
    """Return Label Studio's bit stream for the RGBA `pixels`: a literal run for each painted pixel."""
    bits = f"{pixels.size:032b}{7:05b}" + f"{7:04b}" * 4
    for pixel in pixels.reshape(-1, 4):
        bits += f"000{3:08b}" + "".join(f"{value:08b}" for value in pixel) if pixel.any() else f"100{3:08b}{0:08b}"
    bits += "0" * (-len(bits) % 8)
    return [int(bits[index : index + 8], 2) for index in range(0, len(bits), 8)]


def encode_bitmask(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


PAINTED_PIXELS = np.dstack([make_mask(), make_mask(), make_mask(), make_mask(BOX)])
CURVE = [
    {"id": "p", "x": 20, "y": 60, "isBezier": True, "controlPoint2": {"x": 20, "y": 20 / 3}},
    {"id": "q", "prevPointId": "p", "x": 60, "y": 60, "isBezier": True, "controlPoint1": {"x": 60, "y": 20 / 3}},
]


@pytest.mark.parametrize(
    "value",
    [
        {"vertices": [{"x": 20, "y": 20}, {"x": 60, "y": 60}], "closed": False, "vectorlabels": [CLASS_NAME]},
        {"vertices": CURVE, "closed": False, "vectorlabels": [CLASS_NAME]},
        {"format": "rle", "rle": encode_brush(PAINTED_PIXELS), "brushlabels": [CLASS_NAME]},
        {"imageDataURL": encode_bitmask(PAINTED_PIXELS), "bitmasklabels": [CLASS_NAME]},
    ],
)
def test_label_studio_reader_bounds_region(value, tmp_path):
    assert_read_cleanly(tmp_path, {"all.json": json.dumps([make_label_studio_task("a.png", value)])})


def test_label_studio_reader_keeps_hash_in_cloud_name(tmp_path):
    task = make_label_studio_task("s3://bucket/lot #4/a.png", create_studio_rectangle(BOX))
    assert_read_cleanly(tmp_path, {"all.json": json.dumps([task])})


def test_label_studio_reader_selects_one_annotator_in_minimal_export(tmp_path):
    newest_first = [[], [BOX], [[21, 11, 61, 31]]]
    records = [json.loads(write_label_studio_minimal(boxes)["all.json"])[0] for boxes in newest_first]
    dataset = assert_read_cleanly(tmp_path, {"all.json": json.dumps(records)})
    assert list_issue_kinds(dataset, harmless=True) == ["several annotations"]


def test_label_studio_reader_prefers_region_to_later_good_choice(tmp_path):
    task = make_label_studio_task("a.png", create_studio_rectangle(BOX))
    task["annotations"].append({"result": [{"type": "choices", "value": {"choices": ["OK"]}}]})
    assert_read_cleanly(tmp_path, {"all.json": json.dumps([task])})


@pytest.mark.parametrize(
    ("row", "configuration"),
    [
        (f"{YOLO_BOX} 5", ""),
        (f"{YOLO_BOX} 0.87 5", ""),
        (f"{YOLO_RECTANGLE} 0.87", ""),
        (f"{YOLO_RECTANGLE} 12", ""),
        (f"{YOLO_RECTANGLE} 0.87 12", ""),
        (f"{YOLO_BOX} 0.3 0.3 2 0 0 0", ""),
        (f"{YOLO_BOX} 0.3 0.3 2 0 0 0 0.87", ""),
        (f"{YOLO_BOX} 0.3 0.3 2 0 0 0 0.87 1", ""),
        (f"{YOLO_BOX} 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]"),
        (f"{YOLO_BOX} 0.1 0.1 0.7 0.87 3", "kpt_shape: [1, 3]"),
    ],
)
def test_yolo_reader_skips_scores_track_ids_and_keypoints(row, configuration, tmp_path):
    files = {"labels/a.txt": row, "labels/classes.txt": CLASS_NAME, "data.yaml": f"names: [x]\n{configuration}"}
    assert_read_cleanly(tmp_path, files)


def test_yolo_reader_resolves_track_id_one_from_other_rows(tmp_path):
    files = {"a.txt": f"{YOLO_BOX} 0.87 1\n0 0.8 0.8 0.2 0.2 0.5 2"}
    assert_read_cleanly(tmp_path, files, {"a.png": [[*BOX, "0"], [70, 35, 90, 45, "0"]]})


@pytest.mark.parametrize("track_id", [0, 1])
@pytest.mark.parametrize("shape", [YOLO_BOX, YOLO_RECTANGLE, f"{YOLO_RECTANGLE} 0.2 0.4"])
def test_yolo_reader_resolves_low_track_id_after_any_shape(shape, track_id, tmp_path):
    files = {"a.txt": f"{shape} 0.87 {track_id}", "b.txt": f"{shape} 0.5 2", "b.png": None}
    assert_read_cleanly(tmp_path, files, {"a.png": [[*BOX, "0"]], "b.png": [[*BOX, "0"]]})


def test_yolo_reader_keeps_last_vertex_on_bottom_edge(tmp_path):
    files = {"a.txt": f"{YOLO_RECTANGLE} 0.2 0.7 0.4 1\n{YOLO_RECTANGLE}"}
    assert_read_cleanly(tmp_path, files, {"a.png": [[*BOX, "0"], [20, 10, 60, 50, "0"]]})


def test_labelme_reader_bounds_rotated_ellipse(tmp_path):
    shape = {"shape_type": "ellipse", "points": [[60, 10], [60, 30], [20, 30], [20, 10]], "direction": 1.5708}
    assert_read_cleanly(tmp_path, write_labelme([BOX], shape))


def test_labelme_reader_keeps_shapes_with_empty_group_id_separate(tmp_path):
    files = write_labelme([BOX, [70, 35, 90, 45]], {"group_id": ""})
    assert_read_cleanly(tmp_path, files, {"a.png": [[*BOX, CLASS_NAME], [70, 35, 90, 45, CLASS_NAME]]})


def test_pixel_row_reader_pairs_tested_image(tmp_path):
    files = {"41/7_test.jpg": None, "41/7_temp.jpg": None, "41_not/7.txt": "20 10 60 30 3\r\n"}
    assert list_boxes(load_dataset(write_files(tmp_path, files))) == {"41/7_test.jpg": [[*BOX, "3"]]}


def test_yolo_reader_advises_on_pixels_after_class(tmp_path):
    with pytest.raises(FlawlineError, match=r"look like pixels.*CSV"):
        load_files(tmp_path, {"a.txt": "1 20 10 60 30"})


@pytest.mark.parametrize(
    "table",
    [
        ",filename,width,height,class,xmin,ymin,xmax,ymax\n3,a.png,100,50,{},20,10,60,30\n",
        "Image Name,Label,X,Y,Width,Height\na.png,{},20,10,40,20\n",
        "image_id,name,x_center,y_center,w,h\na,{},0.4,0.4,0.4,0.4\n",
        "file,width,height,x0,y0,x1,y1,label\na.png,100,50,20,10,60,30,{}\n",
        "fname,class,xmin,ymin,xmax,ymax,width,height\na.png,{},20,10,60,30,40,20\n",
        "photo,class,xmin,ymin,xmax,ymax,w,h\na.png,{},20,10,60,30,41,21\n",
        "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,{},40,10,60,20,40,30,20,20\n",
        "sep=;\nimage;label;x1;y1;x2;y2\na.png;{};20,0;10,00;60;30\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n{},20,10,40,20,a.png,100,50",
    ],
)
def test_csv_reader_recognises_header(table, tmp_path):
    assert_read_cleanly(tmp_path, {"boxes.csv": table.format(CLASS_NAME), "log.csv": "Größe;Zeit\n".encode("cp1252")})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('image,x1,y1,x2,y2\na.png,20,10,"1,060",30\n', "line 2: 1,060 could have a thousands separator"),
        ('image,x1,y1,x2,y2,label\na.png,1,1,5,5,"pit\nb.png,1,1,5,5,pit\n', "not valid CSV"),
        ("image,class,x,y,w,h\na.png,pit,0.4,0.4,0.4,0.4\n", "x_center and y_center, or xmin and ymin"),
        ("image,x1,y1,x2,y2\na.png,20,10,60,30\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_csv_reader_refuses_ambiguous_table(table, message, tmp_path):
    with pytest.raises(FlawlineError, match=message):
        load_files(tmp_path, {"boxes.csv": table})


def test_csv_reader_reads_float_class_id_as_integer(tmp_path):
    files = {"boxes.csv": "image,class,x1,y1,x2,y2\na.png,3.0,20,10,60,30\n"}
    assert_read_cleanly(tmp_path, files, {"a.png": [[*BOX, "3"]]})


def test_csv_reader_reports_missing_class_column(tmp_path):
    dataset = load_files(tmp_path, {"boxes.csv": "image,Fehlerart,x1,y1,x2,y2\na.png,Riss,20,10,60,30\n"})
    assert list_boxes(dataset) == {"a.png": [[*BOX, "defect"]]}
    assert list_issue_kinds(dataset) == ["no class column"]


def test_severstal_reader_splits_components_and_finds_good_parts(tmp_path):
    files = {
        "train.csv": "ImageId_ClassId,EncodedPixels\na.png_1,\na.png_2,1 5 51 5 4996 5\nb.png_1,\nb.png_2,\n",
        "sample_submission.csv": "ImageId,EncodedPixels,ClassId\nc.png,1 5000,0\n",
    }
    dataset = load_files(tmp_path, files | {"b.png": None, "c.png": None})
    assert list_boxes(dataset) == {"a.png": [[0, 0, 2, 5, "2"], [99, 45, 100, 50, "2"]], "b.png": []}


def test_severstal_reader_finds_no_good_part_in_table_without_runs(tmp_path):
    files = write_voc([BOX]) | {"b.png": None, "test.csv": "ImageId,ClassId,EncodedPixels\nb.png,1,\n"}
    dataset = load_files(tmp_path, files)
    assert list_boxes(dataset) == EXPECTED
    assert "labels withheld" in list_issue_kinds(dataset)


SPREADSHEET_VARIANTS = {
    "semicolons": lambda text, separator: text.replace(separator, ";"),
    "commas": lambda text, separator: text.replace(separator, ","),
    "tabs": lambda text, separator: text.replace(separator, "\t"),
    "decimal commas": lambda text, separator: text.replace(separator, ";").replace(";60", ";60,0"),
    "byte-order mark and CRLF": lambda text, _: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text, separator: "\n" + text.replace("\n", f"\n\n{separator * 4}\n"),
    "title rows": lambda text, _: "Inspection of line 2\n\n" + text,
}


@pytest.mark.parametrize("variant", SPREADSHEET_VARIANTS)
@pytest.mark.parametrize("name", ["csv", "severstal", "dota", "pixel-rows"])
def test_reader_accepts_spreadsheet_variant(name, variant, tmp_path):
    ((path, text),) = WRITERS[name]([BOX]).items()
    assert_read_cleanly(tmp_path, {path: SPREADSHEET_VARIANTS[variant](text, "," if path.endswith(".csv") else " ")})
