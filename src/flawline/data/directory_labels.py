"""Labels the images of a data set that has no label files, by the names of their directories."""

from collections.abc import Sequence
from pathlib import Path

from flawline.data.discovery import DatasetFiles, count_by_directory
from flawline.data.naming_conventions import (
    is_defect_directory_name,
    is_good_directory_name,
    parse_split_from_directory_name,
)

_LABEL_SUFFIXES = (".xml", ".json", ".txt")
_LABEL_DIRECTORY_PREFIXES = ("annot", "label")


def classify_directories(scan: DatasetFiles) -> dict[Path, bool]:
    """Return whether each image directory of `scan` holds defective parts, for those whose name says so."""
    directories = count_by_directory(scan.images)
    is_defective = {}
    for directory in directories:
        names = directory.parts[len(scan.root.parts) :]
        if any(map(is_defect_directory_name, names)):
            is_defective[directory] = True
        elif any(map(is_good_directory_name, names)):
            is_defective[directory] = False
    # In MVTec's layout, every sibling of test/good is named after a kind of defect.
    good_directories = [directory for directory, has_defects in is_defective.items() if not has_defects]
    has_good_train = any(parse_split_from_directory_name(path.parent.name) == "train" for path in good_directories)
    good_parents = {directory.parent for directory in good_directories}
    for directory in directories:
        is_evaluated = parse_split_from_directory_name(directory.parent.name) in ("val", "test")
        if is_evaluated and (has_good_train or directory.parent in good_parents):
            is_defective.setdefault(directory, True)
    # A root such as defects/ above OK/ and NG/ names the data set, so it counts only if no subdirectory does.
    root_name = scan.root.resolve().name
    if not is_defective and (is_defect_directory_name(root_name) or is_good_directory_name(root_name)):
        return dict.fromkeys(directories, is_defect_directory_name(root_name))
    return is_defective


def find_unread_labels(scan: DatasetFiles) -> Path | None:
    """Return a file or directory that probably labels the images of `scan`, although no reader accepted it."""
    stems = {image.stem for image in scan.images}
    for file in scan.files:
        suffix = file.suffix.lower()
        # One document can label every image. A text file of another name is a readme or a licence.
        if suffix in _LABEL_SUFFIXES and (suffix != ".txt" or file.stem in stems):
            return file
    root = scan.root.resolve()
    if "image" not in root.name.lower() and "image" not in root.parent.name.lower():
        return None
    dataset_root = root.parent if "image" in root.name.lower() else root.parent.parent
    siblings: Sequence[Path] = sorted(dataset_root.glob("*/"))
    return next((path for path in siblings if path.name.lower().startswith(_LABEL_DIRECTORY_PREFIXES)), None)
