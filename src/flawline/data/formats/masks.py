"""Segmentation masks: tells them from photographs, and reads them as boxes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flawline.data.annotations import AnnotationSet, ImageAnnotation
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.mask_classes import ClassMap, find_class_maps
from flawline.data.formats.mask_pixels import (
    DEFAULT_CLASS,
    IGNORE_INDEX,
    compute_boxes,
    compute_instance_boxes,
    extract_regions,
    read_mask,
)
from flawline.data.naming_conventions import (
    is_defect_directory_name,
    is_good_directory_name,
    parse_split_from_directory_name,
)
from flawline.imaging.images import is_image
from flawline.utils.errors import FlawlineError
from flawline.utils.progress import show_progress
from flawline.utils.statistics import subsample_evenly

_MASK_WORDS = r"masks?|labels?|gts?|ground[ _-]?truths?|seg|segmentations?(class|object)?(png)?|annot(ation)?s?"
_MASK_DIRECTORY = re.compile(rf"(.*[ _-])?({_MASK_WORDS})([ _-].*)?", re.IGNORECASE)
_MASK_AFFIX = re.compile(rf"[ _.-]({_MASK_WORDS})[ _-]?\d*$|^({_MASK_WORDS})[ _-]", re.IGNORECASE)
_VOC_MASK_DIRECTORY = re.compile(r"Segmentation(Class|Object)(PNG)?")
_PROBE_COUNT = 4
_DOMINANT_VALUE_COUNT = 8
_MIN_DOMINANT_FRACTION = 0.9


class _FileGroup(NamedTuple):
    """Image files that are either all masks or all photographs."""

    directory: Path
    suffix: str
    has_mask_affix: bool


def find_masks(files: list[Path], root: Path) -> list[Path]:
    """Return the masks among `files`, which lie under `root`.

    A group of files is a candidate if it is named like masks or shares names with other images. Its pixels decide.
    """
    groups = defaultdict(list)
    groups_by_stem = defaultdict(set)
    documents = {file.with_suffix("") for file in files if file.suffix.lower() in (".xml", ".json", ".txt")}
    images = list(filter(is_image, files))
    stems = [image.with_suffix("") for image in images] if documents else images
    stem_counts = Counter(stems)
    for image, stem in zip(images, stems, strict=True):
        if stem in documents and stem_counts[stem] == 1:
            continue  # an image with its own label file is a photograph, however dark
        group = _FileGroup(image.parent, image.suffix.lower(), bool(_MASK_AFFIX.search(image.stem)))
        groups[group].append(image)
        groups_by_stem[image.stem.casefold()].add(group)
    directories = {group: group.directory.relative_to(root).parts for group in groups}
    certain = {group for group in groups if any(map(_VOC_MASK_DIRECTORY.fullmatch, directories[group]))}
    named = {
        group for group in groups if group.has_mask_affix or any(map(_MASK_DIRECTORY.fullmatch, directories[group]))
    }
    sharing_stems = {group for sharing in groups_by_stem.values() if len(sharing) > 1 for group in sharing}
    mask_like = certain | {group for group in (named | sharing_stems) - certain if _has_mask_pixels(groups[group])}
    with_photographs = {group for sharing in groups_by_stem.values() if sharing - mask_like for group in sharing}
    mask_groups = mask_like & (named | with_photographs)
    return [image for group, members in groups.items() if group in mask_groups for image in members]


def _has_mask_pixels(files: list[Path]) -> bool:
    """Return whether a few exact values, black or white among them, cover nearly all of a sample of `files`."""
    has_background = False
    for file in subsample_evenly(files, _PROBE_COUNT):
        try:
            values = read_mask(file).values
        except FlawlineError:
            continue
        counts = np.bincount(values.ravel())
        if np.sort(counts)[-_DOMINANT_VALUE_COUNT:].sum() <= _MIN_DOMINANT_FRACTION * values.size:
            return False
        if counts[0] or counts[255:].any():
            has_background = True
        elif np.count_nonzero(counts) > _DOMINANT_VALUE_COUNT:
            return False
    return has_background


def read_masks(masks: list[Path], files: list[Path], is_needed: Callable[[str], bool]) -> AnnotationSet:
    """Read `masks` as one annotation each.

    Args:
        masks: The mask files.
        files: Every file of the data set, for the photographs' names and the class maps.
        is_needed: Tells from an image's name whether its masks must be decoded.
    """
    labels = AnnotationSet()
    mask_set = set(masks)
    image_stems = {file.stem for file in files if is_image(file) and file not in mask_set}
    instance_masks = {file: path for file in masks if (path := _get_instance_mask_path(file)) in mask_set}
    used_for_instances = set(instance_masks.values())
    class_masks = [file for file in masks if file not in used_for_instances]
    names = {file: _get_image_name(file, image_stems) for file in class_masks}
    needed = [file for file in class_masks if is_needed(names[file])]
    class_maps = find_class_maps({file.parent for file in needed}, files)
    directory_classes = find_directory_classes({file.parent for file in class_masks}, image_stems)

    reader = _MaskReader(labels.issues)
    for file in show_progress(needed, "Reading masks"):
        class_map = class_maps.get(file.parent)
        class_name = None if class_map else directory_classes.get(file.parent)
        labels.images.append(reader.read(file, names[file], class_map, class_name, instance_masks.get(file)))
    if reader.mostly_white_count > len(needed) / 2:
        raise FlawlineError(
            f"Most masks beside {needed[0]} are mostly white. They read as white defects that fill the image, and as "
            "black defects on white. Save them with white defects on black."
        )
    if reader.uses_ignore_value:
        labels.images[:] = [
            reader.exclude_ignored(replace(entry, boxes=[])) if entry.file in reader.binary_files else entry
            for entry in labels.images
        ]

    for (directory, name), count in Counter((file.parent, names[file]) for file in needed).items():
        if count > 1:
            message = f"{name} has {count} masks. All of them count."
            labels.issues.append(DatasetIssue("several masks", str(directory), message, harmless=True))
    if class_maps:
        for class_map in class_maps.values():
            labels.class_ids.update(dict.fromkeys(class_map.by_index.values()))
    elif {box.label for entry in labels.images for box in entry.boxes} <= {"1", DEFAULT_CLASS}:
        for entry in labels.images:
            entry.boxes[:] = [box._replace(label=DEFAULT_CLASS) for box in entry.boxes]
    else:
        origin = "directories" if directory_classes else "pixel values"
        message = f"The classes are the masks' {origin}. A recipe can rename or merge them."
        labels.issues.append(DatasetIssue("classes from masks", str(masks[0].parent), message, harmless=True))
    return labels


class _MaskReader:
    """Reads masks one at a time, and collects what can only be judged over the whole set."""

    def __init__(self, issues: list[DatasetIssue]) -> None:
        self._issues = issues
        self.mostly_white_count = 0
        self.uses_ignore_value = False
        self.binary_files: set[Path] = set()  # masks whose only non-zero value is 255

    def read(
        self, file: Path, image_name: str, class_map: ClassMap | None, class_name: str | None, instances: Path | None
    ) -> ImageAnnotation:
        """Return the annotation in the mask `file` for the image `image_name`.

        Args:
            file: The mask.
            image_name: The name of its image.
            class_map: The names of its indices or colours.
            class_name: The class of all its regions, if its directory gives one.
            instances: The mask that separates its objects.
        """
        try:
            mask = read_mask(file)
            instance_ids = read_mask(instances).get_keys() if instances else None
        except FlawlineError as error:
            self._issues.append(DatasetIssue("unreadable mask", str(file), str(error)))
            return ImageAnnotation(file, [image_name], [], has_conflicting_annotation=True)
        if "SegmentationObject" in file.parent.name:  # without a class mask, its values are objects and not classes
            class_map = None
            class_name = DEFAULT_CLASS
            instance_ids = mask.get_keys()
        regions = extract_regions(mask, class_map)
        if regions.gray_threshold is not None:
            message = f"It has grey levels. Those above {regions.gray_threshold}, and solid areas of any, are defects."
            self._issues.append(DatasetIssue("grey mask", str(file), message, harmless=True))
        if mask.palette is None and mask.bgr is None:
            self.uses_ignore_value |= regions.has_ignored_pixels
            if (region := regions.by_class.get(DEFAULT_CLASS)) is not None:
                self.mostly_white_count += region.mean() > 0.5
                if not class_name and (mask.values[region] == IGNORE_INDEX).all():
                    self.binary_files.add(file)

        if instance_ids is not None and instance_ids.shape != mask.values.shape:
            instance_ids = None
        boxes = []
        for label, region in regions.by_class.items():
            if instance_ids is None:
                boxes += compute_boxes(region, class_name or label)
            else:
                boxes += compute_instance_boxes(region, class_name or label, instance_ids, instances or file)
        unsupported = tuple(
            f"The mask has {value}, which {class_map.file.name if class_map else 'no class map'} does not list."
            for value in regions.unknown_values[:1]
        )
        entry = ImageAnnotation(file, [image_name], boxes, mask.values.shape[::-1], unsupported=unsupported)
        return self.exclude_ignored(entry) if regions.has_ignored_pixels and not (boxes or unsupported) else entry

    def exclude_ignored(self, entry: ImageAnnotation) -> ImageAnnotation:
        """Report a mask that marks nothing but ignored pixels: they may hide a defect."""
        message = f"It marks only pixels to ignore ({IGNORE_INDEX}), so its image is not known to be a good part."
        self._issues.append(DatasetIssue("only ignored pixels", str(entry.file), message))
        return replace(entry, has_conflicting_annotation=True)


def _get_instance_mask_path(file: Path) -> Path | None:
    """Return where the Pascal VOC layout keeps the instance mask of the class mask `file`."""
    directories = [name.replace("SegmentationClass", "SegmentationObject") for name in file.parent.parts]
    path = Path(*directories, file.name)
    return None if path == file else path


def _get_image_name(file: Path, image_stems: set[str]) -> str:
    """Return the stem of the image that the mask `file` labels, given the existing `image_stems`."""
    if file.parent.name in image_stems and file.stem.isdecimal():  # MVTec LOCO has a directory for each image
        return file.parent.name
    if file.stem in image_stems and _VOC_MASK_DIRECTORY.fullmatch(file.parent.name):
        return file.stem
    return _MASK_AFFIX.sub("", file.stem)


def find_directory_classes(directories: set[Path], image_stems: set[str]) -> dict[Path, str]:
    """Return the class of each of the mask `directories`, in layouts such as ground_truth/scratch or MT_Crack/Imgs.

    A directory named after one of `image_stems` holds the masks of that image, and is no class.
    """
    if len(directories) < 2:
        return {}
    depth = len(Path(os.path.commonpath(list(directories))).parts)
    classes = {}
    for directory in directories:
        if names := [name for name in directory.parts[depth:] if _is_class_name(name) and name not in image_stems]:
            classes[directory] = names[-1]
    return classes if len(set(classes.values())) > 1 else {}


def _is_class_name(name: str) -> bool:
    """Return whether the directory `name` can be a class. A trailing number counts lots, as in kos01."""
    is_generic = re.fullmatch(rf"{_MASK_WORDS}|mask.*|im(age|g)s?|.*\d", name, re.IGNORECASE)
    return not (
        is_generic
        or parse_split_from_directory_name(name)
        or is_good_directory_name(name)
        or is_defect_directory_name(name)
    )
