"""Finds the image that each annotation refers to, whatever the directories are called."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from flawline.data.annotations import ImageAnnotation
from flawline.data.dataset import DatasetIssue
from flawline.data.naming_conventions import is_good_directory_name, parse_split_from_directory_name
from flawline.imaging.images import IMAGE_SUFFIXES
from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_bytes

_SUFFIXES = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})?(\.(xml|txt|json))?$")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it in every export format
_MAX_LINEAR_CANDIDATES = 16

Directories = tuple[str, ...]


class ImageIndex:
    """Looks up `images`, which lie under `root`, by name."""

    def __init__(self, root: Path, images: list[Path]) -> None:
        self._root_depth = len(root.parts)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_upload_name: dict[str, list[Path]] = defaultdict(list)
        self._by_word: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for image in images:
            stem = _normalize(image.stem)
            self._by_stem[stem].append(image)
            self._by_upload_name[re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))].append(image)
            for word in _extract_words(self.get_directories(image)):
                self._by_word[stem, word].append(image)

    def find_by_name(self, name: str) -> list[Path]:
        """Return the images that `name`, a file name or stale path with or without a suffix, can refer to."""
        file_name = _split_path(name)[-1]
        stem = _SUFFIXES.sub("", file_name, count=1)
        for candidate in (stem, file_name.rpartition(".")[0] if stem != file_name else stem):
            if candidate in self._by_stem:
                return self._by_stem[candidate]
        return self._by_upload_name.get(_UPLOAD_PREFIX.sub("", stem), []) if _UPLOAD_PREFIX.match(stem) else []

    def find_closest(self, name: str, label_file: Path, split: str | None) -> list[Path]:
        """Return the images called `name` whose paths agree best with `name`, `label_file` and `split`."""
        images = self.find_by_name(name)
        if len(images) < 2:
            return images
        *stated_directories, file_name = _split_path(name)
        label_directories = self.get_directories(label_file)
        if len(images) > _MAX_LINEAR_CANDIDATES:  # many lots that all number from 1 would take quadratic time
            words = _extract_words((*stated_directories[-1:], *label_directories))
            keys = ((_normalize(images[0].stem), word) for word in words)
            images = min((self._by_word[key] for key in keys if key in self._by_word), key=len, default=images)

        def score_image(image: Path) -> tuple[int, ...]:
            """Return a sort key that grows with the agreement of `image` with the annotation."""
            suffix_length, shared_directories, shared_words = _compute_similarity(
                self.get_directories(image), tuple(stated_directories), label_directories
            )
            is_in_split = split is not None and self.get_split(image) == split
            is_sibling = image.parent == label_file.parent
            has_same_name = _normalize(image.name) == file_name
            return suffix_length, is_in_split, shared_directories, is_sibling, shared_words, has_same_name

        scores = list(map(score_image, images))
        best_score = max(scores)
        return [image for image, score in zip(images, scores, strict=True) if score == best_score]

    def find_image(self, entry: ImageAnnotation, name: str, labelled: Container[Path]) -> Path | None:
        """Return the image that `entry` calls `name`. In a tie, images that are not yet `labelled` are preferred."""
        images = self.find_closest(name, entry.file, entry.split or self.get_split(entry.file))
        # A val file may list images under train, but an unrelated image of that name must not become a good part.
        if split := self.get_split(entry.file) or (None if indicates_defect(entry) else entry.split):
            images = [image for image in images if self.get_split(image) in (split, None)]
        if len(images) > 1:
            images = [image for image in images if image not in labelled] or images
            good = [image for image in images if any(map(is_good_directory_name, self.get_directories(image)))]
            preferred = [image for image in images if image not in good] if indicates_defect(entry) else good[:1]
            images = preferred or images
        if other := next((image for image in images[1:] if read_bytes(image) != read_bytes(images[0])), None):
            raise FlawlineError(f"{entry.file} fits both {images[0]} and {other}. Rename or remove one of them.")
        return images[0] if images else None

    def get_split(self, file: Path) -> str | None:
        """Return the split that the directories of `file` denote."""
        return _get_directory_split(file.parts[self._root_depth : -1])

    def get_directories(self, file: Path) -> Directories:
        """Return the normalized names of the directories between the root and `file`."""
        return tuple(map(_normalize, file.parts[self._root_depth : -1]))


class _Match(NamedTuple):
    """The image found for one annotation.

    Attributes:
        image: The image, or None.
        is_by_first_name: Whether the annotation's most trusted name found it.
        origin: The directories that the annotation states, and those of its file.
        similarity: How well the image's directories agree with `origin`.
    """

    image: Path | None
    is_by_first_name: bool
    origin: tuple[Directories, Directories]
    similarity: tuple[int, ...]


def indicates_defect(entry: ImageAnnotation) -> bool:
    """Return whether `entry` has boxes, or anything else that rules out a good part."""
    return bool(entry.boxes or entry.has_conflicting_annotation or entry.unsupported)


def get_image_stem(entry: ImageAnnotation) -> str:
    """Return the normalized stem of the image that `entry` names."""
    return _SUFFIXES.sub("", _split_path(entry.image_names[0])[-1], count=1)


def match_annotations_to_images(
    entries: list[ImageAnnotation],
    index: ImageIndex,
    issues: list[DatasetIssue],
    combine: bool,
    labelled: Container[Path],
) -> tuple[dict[Path, ImageAnnotation], list[ImageAnnotation]]:
    """Return the annotation of each image, and the annotations that have no image.

    Args:
        entries: The annotations of one format.
        index: The images.
        issues: Receives stale names, and images that two files label.
        combine: Whether several files for one image add up, as masks do.
        labelled: The images that another format has labelled.
    """
    matches = [_match_image(entry, index, labelled) for entry in entries]
    # An annotation that agrees less with its image than its neighbours do has found an unrelated image of that name.
    best_similarity: dict[object, tuple[int, ...]] = {}
    for match in matches:
        for key in (match.origin, match.image and match.image.parts[:-1]):
            best_similarity[key] = max(match.similarity, best_similarity.get(key, ()))
    entry_counts = Counter(match.origin[1] for match in matches)

    def get_priority(item: tuple[_Match, ImageAnnotation]) -> tuple[object, ...]:
        """Return a sort key that grows with the reliability of the match in `item`."""
        match, entry = item
        return match.is_by_first_name, match.similarity, entry_counts[match.origin[1]], bool(entry.boxes)

    paired: dict[Path, ImageAnnotation] = {}
    rank_by_image: dict[Path, tuple[bool, tuple[int, ...]]] = {}
    without_image = []
    for match, entry in sorted(zip(matches, entries, strict=True), key=get_priority, reverse=True):
        image = match.image
        rank = (match.is_by_first_name, match.similarity)
        if (
            image is None
            or match.similarity < best_similarity[match.origin]
            or (not indicates_defect(entry) and match.similarity < best_similarity[image.parts[:-1]])
        ):
            without_image.append(entry)
        elif image not in paired:
            paired[image] = entry
            rank_by_image[image] = rank
            issues += _report_stale_name(entry, image)
        elif rank_by_image[image] > rank:
            without_image.append(entry)
        elif combine or entry.file == paired[image].file:
            paired[image] = _combine_entries(paired[image], entry)
        else:
            first = paired[image]
            message = f"{image} already has labels from {first.file}."
            issues.append(DatasetIssue("image labelled twice", str(entry.file), message, len(entry.boxes)))
            is_conflicting = first.has_conflicting_annotation or indicates_defect(entry)
            paired[image] = replace(first, split=first.split or entry.split, has_conflicting_annotation=is_conflicting)
    return paired, without_image


def _combine_entries(first: ImageAnnotation, second: ImageAnnotation) -> ImageAnnotation:
    """Return `first` with the boxes and flags of `second` added."""
    return replace(
        first,
        boxes=first.boxes + second.boxes,
        size=first.size or second.size,
        has_conflicting_annotation=first.has_conflicting_annotation or second.has_conflicting_annotation,
        unsupported=first.unsupported + second.unsupported,
    )


def _match_image(entry: ImageAnnotation, index: ImageIndex, labelled: Container[Path]) -> _Match:
    """Return the image in `index` for `entry`, preferring one that is not yet `labelled`."""
    origin = _split_path(entry.image_names[0])[:-1], index.get_directories(entry.file)
    # A second name may be stale, so it never makes an image a good part.
    names = entry.image_names if indicates_defect(entry) else entry.image_names[:1]
    for position, name in enumerate(names):
        if image := index.find_image(entry, name, labelled):
            return _Match(image, position == 0, origin, _compute_similarity(index.get_directories(image), *origin)[:2])
    return _Match(None, False, origin, ())


def _report_stale_name(entry: ImageAnnotation, image: Path) -> list[DatasetIssue]:
    """Return an issue if `entry` names `image` by an outdated name or a Windows path."""
    stated_name = entry.image_names[-1]
    if len(entry.image_names) > 1 and stated_name and _split_path(stated_name)[-1] != _normalize(image.name):
        kind = "stale image name"
    elif "\\" in stated_name:
        kind = "Windows path"
    else:
        return []
    return [
        DatasetIssue(kind, str(entry.file), f"It names {stated_name}, and is paired with {image.name}.", harmless=True)
    ]


def _split_path(name: str) -> tuple[str, ...]:
    """Return the normalized components of the Windows or POSIX path `name`."""
    return tuple(_normalize(name).replace("\\", "/").split("/"))


def _normalize(name: str) -> str:
    """Return `name` composed and case-folded: macOS decomposes accents and Hangul, and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(4096)
def _compute_similarity(image: Directories, stated: Directories, label: Directories) -> tuple[int, int, int]:
    """Return the common suffix length of `image` and `stated`, and the directories and words shared with `label`."""
    pairs = list(zip(image[::-1], stated[::-1], strict=False))
    suffix_length = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
    return suffix_length, len(set(image) & set(label)), len(_extract_words(image) & _extract_words(label))


@lru_cache(4096)
def _get_directory_split(directories: Directories) -> str | None:
    """Return the split that the innermost of `directories` with a split name denotes."""
    return next(filter(None, map(parse_split_from_directory_name, reversed(directories))), None)


@lru_cache(4096)
def _extract_words(directories: Directories) -> frozenset[str]:
    """Return the runs of letters and of digits in `directories`."""
    return frozenset(re.findall(r"[^\W\d_]+|\d+", " ".join(directories)))
