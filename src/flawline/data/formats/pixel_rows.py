"""Pixel rows, as DeepPCB has them: one text file for each image, with a row `x1 y1 x2 y2 class` for each box."""

from pathlib import Path

from flawline.data.annotations import AnnotationSet, parse_number
from flawline.data.formats.builder import ImageAnnotationBuilder
from flawline.data.formats.text_rows import is_number, list_numeric_classes, read_rows, select_label_files
from flawline.imaging.images import is_image
from flawline.utils.progress import show_progress

_TESTED_IMAGE_SUFFIX = "_test"  # DeepPCB's 00041000.txt labels 00041000_test.jpg, not the template 00041000_temp.jpg


def read_pixel_rows(files: list[Path], is_only_format: bool) -> AnnotationSet:
    """Return the labels in those of `files` that hold pixel rows.

    Only the rows decide, so `is_only_format` has no effect.
    """
    labels = AnnotationSet()
    label_files = select_label_files(files, "pixel-rows")
    if not label_files:
        return labels
    image_stems = {file.stem.casefold() for file in files if is_image(file)}
    for file in show_progress(label_files, "Reading labels"):
        builder = ImageAnnotationBuilder(file)
        for location, fields in read_rows(file):
            words = fields[4:]
            if not words or any(map(is_number, words[1:])) or not all(map(is_number, fields[:4])):
                builder.add_unsupported(location, "is not `x1 y1 x2 y2 class`. Correct it.")
                continue
            corners = tuple(parse_number(field, file, location) for field in fields[:4])
            builder.add_box(" ".join(words), corners, location)
        stem = file.stem
        if stem.casefold() not in image_stems and (stem + _TESTED_IMAGE_SUFFIX).casefold() in image_stems:
            stem += _TESTED_IMAGE_SUFFIX
        builder.append_to(labels, [stem + file.suffix])
    labels.class_ids.update(list_numeric_classes(labels.images))
    return labels
