"""What each kind of data set problem costs and how to fix it, and the order in which to show them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from flawline.data.dataset import DatasetIssue


class Severity(IntEnum):
    """Lower values are shown first."""

    BLOCKS_TRAINING = 0
    MAJOR = 1  # data is lost, or the model learns or is scored on something wrong
    MINOR = 2
    HANDLED = 3


class _Kind(NamedTuple):
    """`summary` takes the number of problems as `{count}`, in a position that needs no plural form."""

    severity: Severity
    summary: str
    consequence: str
    fix: str


_LEFT_OUT = "These images are left out of training and scoring."
_COPY_OF_VAL = "The copy in train is not used, so that scores are not inflated."
_ONE_SPLIT = "Copies stay in one split, so scores are not inflated."
_RENAME = "Merge it with `rename`, or drop it with `ignore`, in the [dataset] table of a recipe."
_KINDS = {
    "mixed bit depths": _Kind(
        Severity.BLOCKS_TRAINING, "8-bit and 16-bit images are mixed", "Training refuses them.", "Save all alike."
    ),
    "unreadable directory": _Kind(
        Severity.MAJOR,
        "Directories that cannot be read: {count}",
        "Their images and labels are missing from every count.",
        "Give your user permission to read them.",
    ),
    "unsupported image format": _Kind(
        Severity.MAJOR, "Images in an unsupported format: {count}", _LEFT_OUT, "Convert them to PNG or JPEG."
    ),
    "no class column": _Kind(
        Severity.MAJOR,
        "Tables without a class column: {count}",
        "All their boxes get the class `defect`.",
        "If a column holds the classes, name it `class`.",
    ),
    "ignored region": _Kind(
        Severity.MAJOR,
        "Images that have only a region to ignore: {count}",
        _LEFT_OUT,
        "Give the region a defect class, or delete it from a good part.",
    ),
    "label without image": _Kind(
        Severity.MAJOR,
        "Labels that have no image: {count}",
        "They cannot be trained on or scored.",
        "Put the images anywhere in the data set's directory, under the names that the labels give.",
    ),
    "image without label": _Kind(
        Severity.MAJOR,
        "Images that have no label: {count}",
        _LEFT_OUT,
        "Label them. If their directory holds only good parts, give it with `clean`.",
    ),
    "unsupported label": _Kind(
        Severity.MAJOR,
        "Labels with content that is not understood: {count}",
        _LEFT_OUT,
        "Correct what the message names, or export the labels as boxes or polygons.",
    ),
    "empty label": _Kind(
        Severity.MAJOR,
        "Empty labels among defective parts: {count}",
        "These images are left out, so that no defect is learnt as a good part.",
        "Mark the defects. Move true good parts to a directory named `good`.",
    ),
    "conflicting labels": _Kind(
        Severity.MAJOR,
        "Images that one format calls good and another defective: {count}",
        _LEFT_OUT,
        "Remove the outdated label, or choose with `format`.",
    ),
    "tag without shape": _Kind(
        Severity.MAJOR, "Images with a tag but no shape: {count}", _LEFT_OUT, "Draw the defects, or remove the tag."
    ),
    "only ignored pixels": _Kind(
        Severity.MAJOR,
        "Masks that mark only pixels to ignore: {count}",
        _LEFT_OUT,
        "Give the defects a class index, or clear the mask of a good part.",
    ),
    "unreadable mask": _Kind(Severity.MAJOR, "Masks that cannot be read: {count}", _LEFT_OUT, "Export them again."),
    "unreadable image": _Kind(Severity.MAJOR, "Images that cannot be read: {count}", _LEFT_OUT, "Copy them again."),
    "damaged image": _Kind(Severity.MAJOR, "Damaged images: {count}", _LEFT_OUT, "Copy them again, or remove them."),
    "size mismatch": _Kind(
        Severity.MAJOR,
        "Labels drawn at another image size: {count}",
        _LEFT_OUT,
        "Use the images that were labelled, or scale the labels.",
    ),
    "copy with other labels": _Kind(
        Severity.MAJOR,
        "Copies of one image whose labels disagree: {count}",
        "The model is trained or scored on two different labels for one image.",
        "Compare each pair, and correct or remove the wrong label.",
    ),
    "image labelled twice": _Kind(
        Severity.MAJOR,
        "Second label files for one image: {count}",
        "Only the first file's boxes are used.",
        "Remove the outdated file.",
    ),
    "defect among good parts": _Kind(
        Severity.MAJOR,
        "Labelled defects in a directory of good parts: {count}",
        "They do not count as good parts, but the directory's unlabelled images do.",
        "Move them out, and look through the rest of the directory.",
    ),
    "misspelt class": _Kind(
        Severity.MAJOR, "Class names that look misspelt: {count}", "One defect is learnt as two classes.", _RENAME
    ),
    "stray class": _Kind(
        Severity.MAJOR, "Classes with only a box or two: {count}", "They lower the mean scores.", _RENAME
    ),
    "too few examples": _Kind(
        Severity.MAJOR,
        "Classes with too few examples to learn: {count}",
        "The model will probably miss these defects, and their scores mean little.",
        "Label more images of them, or merge them into another class with `rename` in a recipe.",
    ),
    "box outside the image": _Kind(
        Severity.MAJOR, "Boxes outside their image: {count}", "They are dropped.", "Draw them again."
    ),
    "empty box": _Kind(Severity.MAJOR, "Boxes without area: {count}", "They are dropped.", "Draw them again."),
    "doubled box": _Kind(Severity.MINOR, "Boxes listed twice: {count}", "Each is used once.", "None is needed."),
    "overhanging box": _Kind(
        Severity.MINOR,
        "Boxes that overhang their image: {count}",
        "They are clipped.",
        "If they overhang far, check that the labels belong to these images.",
    ),
    "image in two splits": _Kind(
        Severity.MINOR, "Images listed in two splits: {count}", "Each is used in one.", "Remove it from one list."
    ),
    "duplicate across splits": _Kind(
        Severity.MINOR, "Identical images in different splits: {count}", _COPY_OF_VAL, "Remove one of each pair."
    ),
    "near-duplicate across splits": _Kind(
        Severity.MINOR, "Altered copies in different splits: {count}", _COPY_OF_VAL, "Remove one of each pair."
    ),
    "duplicate": _Kind(Severity.MINOR, "Identical copies of another image: {count}", _ONE_SPLIT, "None is needed."),
    "near-duplicate": _Kind(
        Severity.MINOR, "Resized, flipped or brightened copies of another image: {count}", _ONE_SPLIT, "None is needed."
    ),
    "look-alike images": _Kind(
        Severity.MINOR,
        "Large groups of similar images: {count}",
        "They are treated as one fixed scene, and may be in both train and val.",
        "If they show the same parts, keep those together with `lot` in a recipe.",
    ),
}


@dataclass(frozen=True)
class IssueGroup:
    """All problems of one kind. `consequence` and `fix` are empty where the messages include them."""

    severity: Severity
    summary: str
    consequence: str
    fix: str
    issues: list[DatasetIssue]


def group_issues(issues: Iterable[DatasetIssue], label_count: int) -> list[IssueGroup]:
    """Group `issues` by kind, the most severe and then the most frequent first.

    Args:
        issues: The problems of a data set.
        label_count: Its number of annotations, with or without an image.
    """
    by_kind = defaultdict(list)
    for issue in issues:
        by_kind[issue.kind, issue.harmless].append(issue)
    groups = []
    for (name, is_harmless), members in by_kind.items():
        default = _Kind(
            Severity.HANDLED if is_harmless else Severity.MAJOR, f"{name[:1].upper()}{name[1:]}: {{count}}", "", ""
        )
        kind = default if is_harmless else _KINDS.get(name, default)
        count = f"{len(members):,} of {label_count:,}" if name == "label without image" else f"{len(members):,}"
        summary = kind.summary.format(count=count)
        if dropped_count := sum(issue.boxes_dropped for issue in members):
            summary += f" (boxes dropped: {dropped_count:,})"
        groups.append(IssueGroup(kind.severity, summary, kind.consequence, kind.fix, members))
    return sorted(groups, key=lambda group: (group.severity, -len(group.issues)))
