"""Lists the files of a data set, and sorts them into photographs, masks and label files."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from flawline.artifacts.run_directory import STAGE_FILE
from flawline.data.dataset import DatasetIssue
from flawline.data.formats.masks import find_masks
from flawline.imaging.images import is_image, is_unsupported_image, list_files
from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_bytes

_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_PREVIEW_DIRECTORY = re.compile(r".*(visuali[sz]ations?|viz)", re.IGNORECASE)


@dataclass(frozen=True)
class DatasetFiles:
    """The files of one data set.

    Attributes:
        source: The directory or label file that the user gave.
        root: The absolute directory that was searched.
        files: Every file under `root`.
        label_files: The files that the readers receive.
        images: The photographs.
        masks: The segmentation masks.
        issues: What could not be listed, or was skipped.
    """

    source: Path
    root: Path
    files: list[Path]
    label_files: list[Path]
    images: list[Path]
    masks: list[Path]
    issues: list[DatasetIssue]

    def get_relative_name(self, file: Path) -> str:
        """Return the path of `file` below the root, with forward slashes."""
        return "/".join(file.parts[len(self.root.parts) :])


def scan_source(source: Path) -> DatasetFiles:
    """List the data set at `source`, a directory or a label file."""
    if not source.exists():
        raise FlawlineError(f"{source} does not exist. Give a directory of labelled images, or a label file.")
    if source.is_file() and is_archive(source):
        raise FlawlineError(f"{source} is an archive. Unpack it first, and give the unpacked directory.")
    root = source.absolute() if source.is_dir() else source.absolute().parent
    files, issues = _list_data_files(root)
    if source.is_file() and not any(map(is_image, files)) and _has_images_in_parent(source):
        root = root.resolve().parent if root.name == ".." else root.parent
        files, issues = _list_data_files(root)
    masks = find_masks(files, root)
    mask_set = set(masks)
    images = [file for file in files if is_image(file) and file not in mask_set]
    label_files = files
    if not source.is_dir():
        text_files = [file for file in files if file.suffix.lower() == ".txt"] if _is_yaml(source) else []
        label_files = [source.absolute(), *text_files, *images]
    return DatasetFiles(source, root, files, label_files, images, masks, issues)


def count_by_directory(files: Iterable[Path]) -> dict[Path, int]:
    """Return how many of `files` lie in each directory. It avoids `Path.parent`, which is slow for every file."""
    return {Path(*parts): count for parts, count in Counter(file.parts[:-1] for file in files).items()}


def is_archive(file: Path) -> bool:
    """Return whether `file` has the suffix of a zip file or another archive."""
    return file.suffix.lower() in _ARCHIVE_SUFFIXES


def _list_data_files(root: Path) -> tuple[list[Path], list[DatasetIssue]]:
    """Return the files under `root` without runs and previews, and the problems met."""
    issues: list[DatasetIssue] = []

    def report_directory(error: OSError) -> None:
        """Record `error`, from a directory that cannot be listed, as an issue."""
        issues.append(DatasetIssue("unreadable directory", str(error.filename), f"{error.strerror}."))

    files = list_files(root, report_directory)
    for file in filter(is_unsupported_image, files):
        issues.append(DatasetIssue("unsupported image format", str(file), f"{file.suffix} files cannot be decoded."))
    if stage_directories := {file.parent for file in files if file.name == STAGE_FILE}:
        files = [file for file in files if stage_directories.isdisjoint(file.parents)]
    return _remove_previews(files, root, issues), issues


def _remove_previews(files: list[Path], root: Path, issues: list[DatasetIssue]) -> list[Path]:
    """Return `files` without the copies of images on which an exporter, such as LabelMe's, drew the labels."""
    depth = len(root.parts)
    in_previews = {
        file for file in files if len(file.parts) > depth + 1 and _PREVIEW_DIRECTORY.fullmatch(file.parts[-2])
    }
    if not in_previews:
        return files
    stems = {file.stem for file in files if is_image(file) and file not in in_previews}
    previews = {file for file in in_previews if is_image(file) and file.stem in stems}
    for directory in sorted({file.parent for file in previews}):
        message = "It holds previews of the labels, which are skipped."
        issues.append(DatasetIssue("label previews", str(directory), message, harmless=True))
    return [file for file in files if file not in previews]


def _is_yaml(file: Path) -> bool:
    """Return whether `file` has a YAML suffix."""
    return file.suffix.lower() in (".yaml", ".yml")


def _has_images_in_parent(label_file: Path) -> bool:
    """Return whether the images lie one level above `label_file`: for annotations/val.json, or a YAML file with `../`
    paths.
    """
    is_in_label_directory = label_file.absolute().parent.name.lower().startswith(("annot", "label"))
    return is_in_label_directory or (_is_yaml(label_file) and b".." in read_bytes(label_file))
