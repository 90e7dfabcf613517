"""The table of label formats, and the dispatch of a data set's files to their readers."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flawline.data.annotations import AnnotationSet, translate_schema_errors
from flawline.data.formats import (
    coco,
    csv_boxes,
    cvat,
    dota,
    label_studio,
    labelme,
    labelme_xml,
    pixel_rows,
    severstal,
    tianchi,
    voc,
    yolo,
)
from flawline.data.formats.documents import parse_document
from flawline.utils.limits import translate_recursion_error
from flawline.utils.progress import show_progress

MASKS = "masks"


class AnnotationFormat(NamedTuple):
    """A label format and its reader.

    Attributes:
        title: The name shown to users.
        suffix: The suffix of the documents that `read_document` receives.
        read_document: Takes a file and its parsed content. Returns None for a document of another format.
        read_files: Takes all files, and whether this is the only format that they can hold.
    """

    title: str
    suffix: str | None = None
    read_document: Callable[[Path, Any], AnnotationSet | None] | None = None
    read_files: Callable[[list[Path], bool], AnnotationSet] | None = None


# Where two formats label one image alike, the earlier one is used.
FORMATS = {
    "voc": AnnotationFormat("Pascal VOC", ".xml", voc.read_voc),
    "coco": AnnotationFormat("COCO", ".json", coco.read_coco),
    "yolo": AnnotationFormat("YOLO", read_files=yolo.read_yolo),
    "labelme": AnnotationFormat("LabelMe", ".json", labelme.read_labelme),
    "cvat": AnnotationFormat("CVAT", ".xml", cvat.read_cvat),
    "label-studio": AnnotationFormat("Label Studio", ".json", label_studio.read_label_studio),
    "tianchi": AnnotationFormat("Tianchi", ".json", tianchi.read_tianchi),
    "labelme-xml": AnnotationFormat("LabelMe XML", ".xml", labelme_xml.read_labelme_xml),
    "dota": AnnotationFormat("DOTA", read_files=dota.read_dota),
    "pixel-rows": AnnotationFormat("pixel rows", read_files=pixel_rows.read_pixel_rows),
    "csv": AnnotationFormat("CSV", read_files=csv_boxes.read_csv_boxes),
    "severstal": AnnotationFormat("Severstal", read_files=severstal.read_severstal),
    MASKS: AnnotationFormat("masks"),
}


def read_label_files(files: list[Path], format_name: str | None, expect_labels: bool) -> dict[str, AnnotationSet]:
    """Return the labels in `files` by format, in the order of `FORMATS`. Masks are read separately.

    Args:
        files: The files that the readers may open, and the images.
        format_name: The only format to read, or None for all.
        expect_labels: Whether `files` must hold labels, so that text files are taken for YOLO if nothing else fits.
    """
    names = [format_name] if format_name else list(FORMATS)
    labels_by_format = _read_documents(files, names)
    # YOLO comes last, because alone it takes every text file that is named after an image.
    for name in sorted(names, key=lambda name: name == "yolo"):
        if read_files := FORMATS[name].read_files:
            has_others = any(labels.images for labels in labels_by_format.values())
            labels_by_format[name] = read_files(files, bool(format_name) or (expect_labels and not has_others))
    return {
        name: labels_by_format[name]
        for name in names
        if name in labels_by_format and (labels_by_format[name].images or labels_by_format[name].issues)
    }


def _read_documents(files: list[Path], names: list[str]) -> dict[str, AnnotationSet]:
    """Parse each JSON or XML file in `files` once, and offer it to the readers of the formats `names`."""
    labels_by_format: dict[str, AnnotationSet] = defaultdict(AnnotationSet)
    readers = defaultdict(list)
    for name in names:
        if read_document := FORMATS[name].read_document:
            readers[FORMATS[name].suffix].append((name, read_document))
    for file in show_progress([file for file in files if file.suffix.lower() in readers], "Reading labels"):
        if (content := parse_document(file)) is None:
            continue
        with translate_recursion_error(file):
            for name, read_document in readers[file.suffix.lower()]:
                with translate_schema_errors(file, FORMATS[name].title):
                    if labels := read_document(file, content):
                        labels_by_format[name].extend(labels)
    return labels_by_format
