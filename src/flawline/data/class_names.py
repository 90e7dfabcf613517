"""Class names: a recipe's changes to them, and those that look like mistakes."""

import difflib
import re
from collections import Counter
from dataclasses import replace

from flawline.data.annotations import AnnotationSet, ImageAnnotation
from flawline.data.dataset import Dataset, DatasetIssue
from flawline.data.settings import DatasetSettings
from flawline.utils.errors import check_choice

_MIN_SIMILARITY = 0.85
_MAX_COMPARED_CLASSES = 500  # classes; each is compared with every other
_MAX_STRAY_BOXES = 2
_MAX_STRAY_FRACTION = 0.005
MIN_CLASS_IMAGES = 10  # with fewer, a fifth for val is one image or none


def check_recipe_classes(dataset: Dataset) -> None:
    """Raise if `rename` or `ignore` names a class that `dataset` lacks, since a typo would silently do nothing."""
    for table, names in (("rename", dataset.settings.rename), ("ignore", dataset.settings.ignore)):
        for name in names:
            check_choice(f"In the recipe's {table}, the class", name, sorted(dataset.annotated_box_counts))


def remap_classes(entry: ImageAnnotation, settings: DatasetSettings, issues: list[DatasetIssue]) -> ImageAnnotation:
    """Apply the `rename` and `ignore` of `settings` to `entry`, and report dropped boxes in `issues`."""
    if not settings.rename and not settings.ignore:
        return entry
    kept = [box for box in entry.boxes if box.label not in settings.ignore]
    if dropped := len(entry.boxes) - len(kept):
        consequence = "" if kept else " It has no others, and is left out."
        message = f"{entry.image_names[0]} has {dropped} boxes that the recipe ignores.{consequence}"
        issues.append(DatasetIssue("ignored class", str(entry.file), message, dropped, harmless=True))
    return replace(entry, boxes=[box._replace(label=settings.rename.get(box.label, box.label)) for box in kept])


def rename_class_ids(labels: AnnotationSet, settings: DatasetSettings) -> dict[str, int | None]:
    """Return the class ids of `labels` under the names in `settings`. Merged classes keep the first one's id."""
    ids: dict[str, int | None] = {}
    for name, class_id in labels.class_ids.items():
        ids.setdefault(settings.rename.get(name, name), class_id)
    return ids


def find_rare_classes(dataset: Dataset) -> list[DatasetIssue]:
    """Return a warning for each class of `dataset` that fewer than `MIN_CLASS_IMAGES` distinct images show.

    Copies count once.
    """
    pairs = {(label, sample.canonical_name or sample.name) for sample in dataset.samples for label in sample.labels}
    counts = Counter(label for label, _ in pairs)
    return [
        DatasetIssue(
            "too few examples",
            str(dataset.source),
            f"'{name}' is in only {count} {'image' if count == 1 else 'distinct images'}; "
            f"a class needs at least {MIN_CLASS_IMAGES}.",
        )
        for name, count in sorted(counts.items(), key=lambda item: item[::-1])
        if count < MIN_CLASS_IMAGES
    ]


def find_suspect_names(dataset: Dataset) -> list[DatasetIssue]:
    """Return the class names of `dataset` that look misspelt, or that label almost no boxes."""
    counts = Counter(label for sample in (*dataset.samples, *dataset.orphan_samples) for label in sample.labels)
    names = [name for name, _ in counts.most_common()]
    source = str(dataset.source)
    issues = []
    for index, name in enumerate(names):
        more_frequent = names[:index] if index < _MAX_COMPARED_CLASSES else []
        if intended := next((other for other in more_frequent if are_names_similar(name, other)), None):
            message = f"'{name}' ({counts[name]} boxes) looks like '{intended}' ({counts[intended]})."
            issues.append(DatasetIssue("misspelt class", source, message))
        elif counts[name] <= min(_MAX_STRAY_BOXES, _MAX_STRAY_FRACTION * counts.total()):
            message = f"'{name}' has only {counts[name]} of {counts.total()} boxes."
            issues.append(DatasetIssue("stray class", source, message))
    if non_ascii := [name for name in names if not name.isascii()]:
        message = f"{len(non_ascii)} class names, such as '{non_ascii[0]}', are not ASCII. They are kept as written."
        issues.append(DatasetIssue("non-ASCII class names", source, message, harmless=True))
    return issues


def are_names_similar(first: str, second: str) -> bool:
    """Return whether the class names `first` and `second` look like two spellings of one class.

    Names that differ in a number or in a lone letter, as type_a and type_b do, differ on purpose.
    """
    first_key, second_key = (re.sub(r"[\W_]", "", name.casefold()) for name in (first, second))
    if first_key == second_key:
        return bool(first_key)
    distinguishers = [re.findall(r"\d+|(?<=[ _-])\w$", name.casefold()) for name in (first, second)]
    if distinguishers[0] != distinguishers[1] or min(len(first_key), len(second_key)) < 3:
        return False
    allows_extra_letter = min(len(first_key), len(second_key)) > 3 or "s" in (first_key[-1], second_key[-1])
    if len(first_key) > 3 and sorted(first_key) == sorted(second_key):
        return True
    return allows_extra_letter and difflib.SequenceMatcher(None, first_key, second_key).ratio() >= _MIN_SIMILARITY
