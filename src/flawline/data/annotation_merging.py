"""Reads the labels of every format in one directory, and merges them by image."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from flawline.data.annotations import AnnotationSet, ImageAnnotation
from flawline.data.dataset import DatasetIssue
from flawline.data.discovery import DatasetFiles
from flawline.data.formats import FORMATS, MASKS, read_label_files
from flawline.data.formats.masks import read_masks
from flawline.data.image_matching import ImageIndex, get_image_stem, indicates_defect, match_annotations_to_images
from flawline.utils.errors import FlawlineError

_ROUNDING_TOLERANCE = 2.0  # pixels


@dataclass
class MergedAnnotations:
    """The merged labels of one directory.

    Attributes:
        by_image: The labels of each image that has any.
        formats: The format of each entry of `by_image`.
        orphan_annotations: Labels whose image was not found.
        by_format: The formats that contributed, and everything that was read in each.
        annotated_box_counts: Boxes by class, without those that repeat another format's.
        issues: What reading and merging found.
    """

    by_image: dict[Path, ImageAnnotation] = field(default_factory=dict)
    formats: dict[Path, str] = field(default_factory=dict)
    orphan_annotations: list[ImageAnnotation] = field(default_factory=list)
    by_format: dict[str, AnnotationSet] = field(default_factory=dict)
    annotated_box_counts: Counter[str] = field(default_factory=Counter)
    issues: list[DatasetIssue] = field(default_factory=list)


def read_annotations(
    scan: DatasetFiles, index: ImageIndex, format_name: str | None, expect_labels: bool
) -> MergedAnnotations:
    """Read the labels in `scan`, of the format `format_name` or else of all, and pair them with images in `index`.

    Unless the caller does `expect_labels`, or beside masks, text files count as labels only if they look like them.

    Raises:
        FlawlineError: Two formats label the same images differently.
    """
    annotations = MergedAnnotations()
    for name, labels in read_label_files(scan.label_files, format_name, expect_labels and not scan.masks).items():
        _merge_format(annotations, name, labels, index)

    def is_mask_needed(image_name: str) -> bool:
        """Return whether `image_name` lacks boxes. Pascal VOC and others keep masks too, but boxes take precedence."""
        entries = [annotations.by_image.get(image) for image in index.find_by_name(image_name)]
        return not entries or not all(entry and entry.boxes for entry in entries)

    # A label file given as the source selects its own images, and no others.
    selects_file = scan.source.is_file() and annotations.by_format
    if scan.masks and format_name in (None, MASKS) and not selects_file:
        _merge_format(annotations, MASKS, read_masks(scan.masks, scan.files, is_mask_needed), index)
    return annotations


def _merge_format(annotations: MergedAnnotations, name: str, labels: AnnotationSet, index: ImageIndex) -> None:
    """Add to `annotations` those `labels`, in the format `name`, whose images no earlier format covers."""
    issues = list(labels.issues)
    if not labels.images:
        annotations.issues += issues
        return
    paired, without_image = match_annotations_to_images(
        labels.images, index, issues, name == MASKS, annotations.by_image
    )
    if name == MASKS:
        for image, entry in paired.items():
            if entry.boxes and _refers_to_mask(annotations.by_image.get(image)):
                del annotations.by_image[image]
    shared = {image: entry for image, entry in paired.items() if image in annotations.by_image}
    added = {image: entry for image, entry in paired.items() if image not in shared}
    if name != MASKS:
        _check_agreement(annotations, name, shared, any(entry.boxes for entry in added.values()))
    for image, entry in shared.items():
        existing = annotations.by_image[image]
        if indicates_defect(entry) and not indicates_defect(existing):
            annotations.by_image[image] = replace(existing, has_conflicting_annotation=True)
            message = f"It marks {image.name}, for which {existing.file} lists no defect. The image is left out."
            annotations.issues.append(DatasetIssue("conflicting labels", str(entry.file), message))
        elif name != MASKS and _have_different_corners(existing, entry):
            message = f"{image} has other boxes in {existing.file}, which are used."
            annotations.issues.append(DatasetIssue("image labelled twice", str(entry.file), message))

    repeated = list(shared.values())
    if annotations.by_format and without_image:
        known = {get_image_stem(entry) for other in annotations.by_format.values() for entry in other.images}
        repeated += [entry for entry in without_image if get_image_stem(entry) in known]
        without_image = [entry for entry in without_image if get_image_stem(entry) not in known]
    if not added and not without_image:
        return
    annotations.by_image |= added
    annotations.formats |= dict.fromkeys(added, name)
    annotations.orphan_annotations += without_image
    annotations.by_format[name] = labels
    annotations.annotated_box_counts += _count_classes(labels.images) - _count_classes(repeated)
    annotations.issues += issues


def _refers_to_mask(entry: ImageAnnotation | None) -> bool:
    """Return whether `entry` is a Pascal VOC annotation whose only content is that the image is segmented."""
    return entry is not None and not entry.boxes and ["<segmented>" in text for text in entry.unsupported] == [True]


def _check_agreement(
    annotations: MergedAnnotations, name: str, shared: dict[Path, ImageAnnotation], adds_boxes: bool
) -> None:
    """Raise unless the format `name` labels the `shared` images as `annotations` does, as a converter's output would.

    Formats may spell the classes differently, unless the new one `adds_boxes` under its own spelling.
    """
    pairs = {
        image: (annotations.by_image[image], entry)
        for image, entry in shared.items()
        if not any(
            entry.unsupported or entry.has_conflicting_annotation for entry in (annotations.by_image[image], entry)
        )
    }
    old_counts = _count_classes(old for old, _ in pairs.values())
    new_counts = _count_classes(new for _, new in pairs.values())
    differing = [image for image, (old, new) in pairs.items() if len(old.boxes) != len(new.boxes)]
    if not differing and old_counts != new_counts:
        is_respelled = sorted(old_counts.values()) == sorted(new_counts.values())
        if adds_boxes or not is_respelled:
            differing = [image for image, (old, new) in pairs.items() if _count_classes([old]) != _count_classes([new])]
    if differing:
        image = differing[0]
        old, new = pairs[image]
        old_name = annotations.formats[image]
        raise FlawlineError(
            f"{FORMATS[old_name].title} ({_describe_entry(old)}) and {FORMATS[name].title} ({_describe_entry(new)}) "
            f"label {image} differently; {len(differing)} images differ. Choose with `format` {old_name} or {name}, "
            "or remove the outdated labels."
        )


def _have_different_corners(first: ImageAnnotation, second: ImageAnnotation) -> bool:
    """Return whether `first` and `second` have equally many boxes, which differ by more than a converter's rounding."""
    size = first.size or second.size
    if not first.boxes or len(first.boxes) != len(second.boxes):
        return False
    if size is None and (first.is_normalized or second.is_normalized):
        return False
    limits = np.tile(size or (np.inf, np.inf), 2)
    first_corners, second_corners = (
        np.sort(np.array([box.corners for box in entry.boxes]) * (limits if entry.is_normalized else 1), axis=0)
        for entry in (first, second)
    )
    return bool(np.abs(first_corners.clip(0, limits) - second_corners.clip(0, limits)).max() > _ROUNDING_TOLERANCE)


def _describe_entry(entry: ImageAnnotation) -> str:
    """Return the box count of each class in `entry`, and its file, as text."""
    boxes = ", ".join(f"{count} {label}" for label, count in _count_classes([entry]).items())
    return f"{boxes or 'no boxes'} in {entry.file}"


def _count_classes(entries: Iterable[ImageAnnotation]) -> Counter[str]:
    """Return the number of boxes of each class in `entries`."""
    return Counter(box.label for entry in entries for box in entry.boxes)
