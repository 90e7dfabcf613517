"""Decides which images are good parts. That takes positive evidence, and any sign of a defect overrides it."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from flawline.data.annotation_merging import MergedAnnotations
from flawline.data.discovery import DatasetFiles, count_by_directory
from flawline.data.formats import MASKS
from flawline.data.formats.masks import find_directory_classes
from flawline.data.image_matching import indicates_defect
from flawline.data.naming_conventions import has_reject_word, is_defect_directory_name, is_good_directory_name

# Public mask data sets call their good parts MT_Free and the like. It only confirms what an empty mask says.
_DEFECT_FREE_NAME = re.compile(r"(.*[\W_])?free", re.IGNORECASE)


class CleanImageEvidence:
    """The evidence for and against each image of one directory tree being a good part.

    Args:
        scan: The files.
        annotations: Their labels.
        clean_directories: Directories that the user declared to hold good parts, inside or outside `scan`.

    Attributes:
        is_in_good_directory: The images in a declared directory, or in one named like `good`.
    """

    def __init__(self, scan: DatasetFiles, annotations: MergedAnnotations, clean_directories: list[Path]) -> None:
        self._scan = scan
        self._annotations = annotations
        # Masks take their classes from directories, which may as well be lots. `_find_defect_classes` judges those.
        self._class_names = {
            box.label.casefold()
            for image, entry in annotations.by_image.items()
            for box in entry.boxes
            if annotations.formats[image] != MASKS and not box.label.isdecimal()
        }
        defective = [image for image, entry in annotations.by_image.items() if indicates_defect(entry)]
        self._image_counts = self._count_by_ancestor(scan.images)
        self._defect_counts = self._count_by_ancestor(defective)

        directories = count_by_directory(scan.images)
        self._defect_directories = {path: self._find_defect_directory(path) for path in directories}
        named_good = {path for path in directories if self._is_named_good(path)}
        good = named_good | {path for path in directories if _is_declared_good(path, clean_directories)}
        self.is_in_good_directory = {image for image in scan.images if image.parent in good} if good else set()
        self._has_good_directory = bool(good or clean_directories) or any(
            _DEFECT_FREE_NAME.fullmatch(path.name)
            for directory in directories
            for path in self._list_ancestors(directory)
        )

        masked = {image: entry for image, entry in annotations.by_image.items() if annotations.formats[image] == MASKS}
        self._mask_counts = Counter(image.parent for image in masked)
        self._marked_counts = Counter(image.parent for image, entry in masked.items() if entry.boxes)
        self._mask_classes = find_directory_classes(
            {entry.file.parent for entry in masked.values()}, {image.stem for image in masked}
        )
        self._defect_classes = self._find_defect_classes(masked, bool(named_good))

    def find_defect_sign(self, image: Path) -> str | None:
        """Return the name of the directory that suggests a defect in `image`, whose label is empty, or None."""
        if image in self.is_in_good_directory:
            return None
        if directory := self._defect_directories[image.parent]:
            return directory.name
        if self._annotations.formats[image] != MASKS:
            return None
        if class_name := self._mask_classes.get(self._annotations.by_image[image].file.parent):
            return class_name if class_name in self._defect_classes else None
        is_mostly_marked = 2 * self._marked_counts[image.parent] >= self._mask_counts[image.parent]
        if is_mostly_marked and (self._has_good_directory or is_defect_directory_name(image.parent.name)):
            return image.parent.name
        return None

    def _list_ancestors(self, directory: Path) -> list[Path]:
        """Return `directory` and its parents below the root, innermost first."""
        return [directory, *directory.parents][: len(directory.parts) - len(self._scan.root.parts)]

    def _count_by_ancestor(self, images: Iterable[Path]) -> Counter[Path]:
        """Return how many of `images` lie below each directory."""
        counts: Counter[Path] = Counter()
        for directory, count in count_by_directory(images).items():
            counts.update(dict.fromkeys(self._list_ancestors(directory), count))
        return counts

    def _find_defect_directory(self, directory: Path) -> Path | None:
        """Return the ancestor of `directory` that is named after defects or a class.

        A directory that holds every image names the data set, and says nothing about one image. So does a class
        name above a directory of good parts, as in scratch/good.
        """
        is_below_good_name = False
        for path in self._list_ancestors(directory):
            is_below_good_name |= is_good_directory_name(path.name)
            names_class = path.name.casefold() in self._class_names or has_reject_word(path.name)
            is_class = names_class and not is_below_good_name
            if (is_class or is_defect_directory_name(path.name)) and self._image_counts[path] < len(self._scan.images):
                return path
        return None

    def _is_named_good(self, directory: Path) -> bool:
        """Return whether the name of `directory`, or of an ancestor, marks good parts, and its labels agree."""
        if self._defect_directories[directory]:
            return False
        for path in self._list_ancestors(directory):
            if is_defect_directory_name(path.name):
                return False
            if is_good_directory_name(path.name):
                if "clean" in path.name.lower():  # beside any labelled defect, it means "tidied"
                    return not self._defect_counts[path]
                return 2 * self._defect_counts[path] < self._image_counts[path]
        return False

    def _find_defect_classes(self, images: Iterable[Path], has_named_good: bool) -> set[str]:
        """Return the class directories, among those of the masks of `images`, that hold defective parts."""
        totals: Counter[str] = Counter()
        marked: Counter[str] = Counter()
        for entry in map(self._annotations.by_image.__getitem__, images):
            if class_name := self._mask_classes.get(entry.file.parent):
                totals[class_name] += 1
                marked[class_name] += bool(entry.boxes)
        defect_free = {name for name in totals if _DEFECT_FREE_NAME.fullmatch(name) and 2 * marked[name] < totals[name]}
        if defect_free or has_named_good:
            return totals.keys() - defect_free
        # Directories that all hold a few defects among many good parts are lots or cameras, not classes.
        if all(0 < 2 * marked[name] < totals[name] for name in totals):
            return set()
        return {name for name in totals if marked[name]}


def _is_declared_good(directory: Path, clean_directories: list[Path]) -> bool:
    """Return whether `directory` is in one of `clean_directories`, with no directory like `NG` between the two."""
    return any(
        inner.is_relative_to(outer) and not any(map(is_defect_directory_name, inner.relative_to(outer).parts))
        for clean in clean_directories
        for inner, outer in ((directory, clean), (directory.resolve(), clean.resolve()))
    )
