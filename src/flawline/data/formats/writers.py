"""Writes detections as label files for a person to correct."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from flawline.artifacts.model_file import ModelInfo
from flawline.data.coco_document import CocoBox, build_coco_document
from flawline.data.formats.voc import CORNER_TAGS
from flawline.imaging.detections import Detections
from flawline.imaging.images import read_image_size
from flawline.utils.errors import FlawlineError, check_choice
from flawline.utils.files import write_atomically

_CREDIT = "Model-labelled by Flawline"


class _Image(NamedTuple):
    """One image, with its size in pixels and its detections."""

    name: Path  # relative to the common parent directory of all images
    width: int
    height: int
    detections: Detections


_Files = Iterator[tuple[Path | str, str]]  # each file's relative path and text


def _create_element(tag: str, content: object) -> ElementTree.Element:
    """Return an XML element whose `content` is either text or a list of (tag, content) children."""
    element = ElementTree.Element(tag)
    if isinstance(content, list):
        element.extend(_create_element(*child) for child in content)
    else:
        element.text = str(content)
    return element


def _round_box(box: list[float], width: int, height: int) -> tuple[int, int, int, int]:
    """Return `box` in whole pixels, which many tools require, with an area inside a `width` by `height` image."""
    x1, y1, x2, y2 = map(round, box)
    return min(x1, width - 1), min(y1, height - 1), min(max(x2, x1 + 1), width), min(max(y2, y1 + 1), height)


def _format_voc(images: Sequence[_Image], _: dict[str, int]) -> _Files:
    """Yield one Pascal VOC file for each of `images`."""
    for name, width, height, detections in images:
        children: list[tuple[str, object]] = [
            ("filename", name.name),
            ("source", [("annotation", _CREDIT)]),
            ("size", [("width", width), ("height", height), ("depth", 3)]),
        ]
        for label, box in zip(detections.labels, detections.boxes.tolist(), strict=True):
            corners = list(zip(CORNER_TAGS, _round_box(box, width, height), strict=True))
            children.append(("object", [("name", label), ("difficult", 0), ("bndbox", corners)]))
        root = _create_element("annotation", children)
        ElementTree.indent(root)
        yield name.with_suffix(".xml"), ElementTree.tostring(root, "unicode") + "\n"


def _format_yolo(images: Sequence[_Image], class_ids: dict[str, int]) -> _Files:
    """Yield one YOLO file for each of `images`, and the class lists for `class_ids`."""
    for name, width, height, detections in images:
        boxes = detections.boxes / ((width, height) * 2)
        lines = [
            f"{class_ids[label]} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
            for label, (x1, y1, x2, y2) in zip(detections.labels, boxes, strict=True)
        ]
        yield name.with_suffix(".txt"), "".join(lines)
    names = {class_id: name for name, class_id in class_ids.items()}
    yield "data.yaml", f"# {_CREDIT}\n" + yaml.safe_dump({"names": names}, allow_unicode=True)
    if sorted(names) == list(range(len(names))):
        yield "classes.txt", "".join(f"{names[class_id]}\n" for class_id in sorted(names))


def _format_coco(images: Sequence[_Image], class_ids: dict[str, int]) -> _Files:
    """Yield one COCO file for all `images`, with the category ids `class_ids`."""
    image_fields = {}
    boxes = []
    for image_id, (name, width, height, detections) in enumerate(images, 1):
        image_fields[image_id] = {"file_name": name.as_posix(), "width": width, "height": height}
        for record in detections.to_records():
            x1, y1, x2, y2 = record["box"]
            xywh = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            boxes.append(CocoBox(image_id, class_ids[record["label"]], xywh, record["score"]))
    document = build_coco_document(image_fields, boxes, class_ids)
    yield "annotations.json", json.dumps({"info": {"description": _CREDIT}, **document})


WRITERS: dict[str, Callable[[Sequence[_Image], dict[str, int]], _Files]] = {
    "voc": _format_voc,
    "yolo": _format_yolo,
    "coco": _format_coco,
}


class PrelabelWriter:
    """Collects detections and writes them as label files.

    Args:
        output_directory: Must be new or empty, so that no existing label is overwritten.
        format_name: A key of `WRITERS`, or None for the format that the model was trained on.
        images: Every image that `add` may receive.
        info: The model's metadata, for its classes and their ids.
        option: The name, in backticks, of the caller's parameter that gave `output_directory`, for messages.
    """

    def __init__(
        self,
        output_directory: Path,
        format_name: str | None,
        images: Sequence[Path],
        info: ModelInfo,
        option: str = "`labels`",
    ) -> None:
        training_format = info.label_ids.format if info.label_ids else None
        self._format = format_name or (training_format if training_format in WRITERS else "voc")
        check_choice("`format`", self._format, WRITERS)
        if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
            raise FlawlineError(
                f"{option} {output_directory} is not an empty directory. Choose a new one, so that nothing is lost."
            )
        self._output_directory = output_directory
        self._images: dict[Path, _Image] = {}
        self._image_root = os.path.commonpath([image.absolute().parent for image in images])
        if self._format != "coco":
            self._check_unique_stems(images)
        self._class_ids = dict(info.label_ids.ids) if info.label_ids and training_format == self._format else {}
        if len(set(self._class_ids.values())) < len(self._class_ids):  # the splits numbered the classes differently
            self._class_ids = {}
        first_id = 1 if self._format == "coco" else 0
        for name in info.classes:
            self._class_ids.setdefault(name, 1 + max(self._class_ids.values(), default=first_id - 1))

    def add(self, image: Path, detections: Detections) -> None:
        """Record the `detections` of the file `image`."""
        self._images[image] = _Image(self._get_relative_path(image), *read_image_size(image), detections)

    def write(self) -> str:
        """Write the label files, and return a one-line summary."""
        for name, text in WRITERS[self._format](list(self._images.values()), self._class_ids):
            write_atomically(self._output_directory / name, text)
        return f"{self._format.upper()} pre-labels for {len(self._images)} images are in {self._output_directory}."

    def _check_unique_stems(self, images: Sequence[Path]) -> None:
        """Raise if two of `images` differ only in their suffix."""
        by_stem: dict[Path, Path] = {}
        for image in images:
            other = by_stem.setdefault(self._get_relative_path(image).with_suffix(""), image)
            if other != image:
                raise FlawlineError(f"{other} and {image} would share a label file. Rename one, or use `format` coco.")

    def _get_relative_path(self, image: Path) -> Path:
        """Return the path of `image` below the common parent directory, without `..` components."""
        parts = image.absolute().relative_to(self._image_root).parts
        return Path(*(part for part in parts if part != ".."))
