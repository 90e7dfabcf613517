"""Summarizes a data set for `flawline check`: its problems first, then its counts."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flawline.data.class_names import find_rare_classes
from flawline.data.dataset import Dataset, DatasetIssue
from flawline.data.issue_kinds import IssueGroup, Severity, group_issues
from flawline.data.splits import assign_missing_splits
from flawline.data.task import assign_anomaly_splits, choose_task
from flawline.imaging.anchors import DEFAULT_ASPECT_RATIOS, compute_anchor_coverage, fit_aspect_ratios
from flawline.imaging.boxes import get_box_sizes
from flawline.utils.tables import format_table

_NO_SPLIT = "no split"
_MAX_EXAMPLES = 3
_MAX_IMAGE_SIZES = 3
_BAR_WIDTH = 40


@dataclass(frozen=True)
class ClassStatistics:
    """The boxes of one class: their number in each split, and their (n, 2) widths and heights in pixels."""

    name: str
    box_count_by_split: Counter[str]
    box_sizes: np.ndarray

    def describe_sizes(self) -> str:
        """Return the median width and height, each with its 5th and 95th percentile."""
        low, median, high = np.percentile(self.box_sizes, [5, 50, 95], axis=0)
        return " × ".join(f"{median[axis]:.0f} ({low[axis]:.0f} to {high[axis]:.0f})" for axis in (0, 1))


class DatasetStatistics:
    """The counts and problems of a data set. Labels without images count too, so they can be checked alone.

    Args:
        dataset: The result of `check_dataset`.
        ratio_count: The number of anchor ratios to fit.
        show_anchors: Whether the text and the page show those ratios. The JSON always has them.
    """

    def __init__(self, dataset: Dataset, ratio_count: int, show_anchors: bool = False) -> None:
        self.dataset = dataset
        self.show_anchors = show_anchors
        self._ratio_count = ratio_count
        annotated = [*dataset.samples, *dataset.orphan_samples]
        boxes_by_class = defaultdict(list)
        for sample in annotated:
            for label, size in zip(sample.labels, get_box_sizes(sample.boxes).tolist(), strict=True):
                boxes_by_class[label].append((sample.split or _NO_SPLIT, size))
        self.classes = [
            ClassStatistics(name, Counter(split for split, _ in boxes), np.array([size for _, size in boxes]))
            for name, boxes in sorted(boxes_by_class.items(), key=lambda item: -len(item[1]))
        ]
        self.image_counts = Counter(sample.split or _NO_SPLIT for sample in dataset.samples)
        self.good_counts = Counter(sample.split or _NO_SPLIT for sample in dataset.samples if not sample.is_defective)
        used_splits = {split for count in self.classes for split in count.box_count_by_split} | self.image_counts.keys()
        self.splits = [split for split in ("train", "val", "test", _NO_SPLIT) if split in used_splits]
        self._image_sizes = Counter(f"{sample.width}×{sample.height}" for sample in annotated if sample.width)
        self._task = choose_task(dataset)
        assign_splits = assign_anomaly_splits if self._task == "anomaly" else assign_missing_splits
        self._training_counts = Counter(sample.split for sample in assign_splits(dataset).samples)
        self._kept_count = sum(len(sample.labels) for sample in dataset.samples)
        self._dropped_count = sum(issue.boxes_dropped for issue in dataset.issues)
        self._warnings = find_rare_classes(dataset)
        self._label_count = dataset.image_count - len(dataset.unlabelled_paths) + len(dataset.orphan_samples)
        groups = group_issues(dataset.issues + self._warnings, self._label_count)
        self.major_issues = [group for group in groups if group.severity <= Severity.MAJOR]
        self.minor_issues = [group for group in groups if group.severity > Severity.MAJOR]

    @cached_property
    def anchor_statistics(self) -> "AnchorStatistics | None":
        """The anchor ratios that fit the boxes, or None without boxes."""
        return AnchorStatistics.from_dataset(self.dataset, self._ratio_count)

    @property
    def box_count_title(self) -> str:
        """The heading of the table of classes."""
        return "Boxes, including those without an image" if self.dataset.orphan_samples else "Boxes"

    def to_json(self) -> dict[str, Any]:
        """Return the value that `check --json` prints."""
        dataset = self.dataset
        groups = group_issues(dataset.issues, self._label_count)
        return {
            "format": dataset.format,
            "task": self._task,
            "images": dataset.image_count,
            "boxes": dataset.annotated_box_counts.total(),
            "boxes_kept": self._kept_count,
            "boxes_reported": self._dropped_count,
            "classes": dict(sorted(dataset.annotated_box_counts.items())),
            "clean": self.good_counts.total(),
            "unlabelled": len(dataset.unlabelled_paths),
            "splits": {
                split: {
                    "images": self.image_counts[split],
                    "boxes": {count.name: count.box_count_by_split[split] for count in self.classes},
                }
                for split in self.splits
            },
            "problems": [vars(issue) for group in groups for issue in group.issues],
            "warnings": [vars(warning) for warning in self._warnings],
            "anchor_ratios": self.anchor_statistics.ratios if self.anchor_statistics else [],
            "anchor_coverage": self.anchor_statistics and self.anchor_statistics.compute_coverage(),
        }

    def describe_totals(self) -> list[str]:
        """Return the lines that say how much of the data set can be used."""
        dataset = self.dataset
        good_count = self.good_counts.total()
        excluded_count = dataset.image_count - len(dataset.samples) - len(dataset.unlabelled_paths)
        box_count = dataset.annotated_box_counts.total()
        boxes = f"{box_count:,} boxes: {self._kept_count:,} kept, {self._dropped_count:,} dropped."
        if dataset.orphan_samples:
            boxes += f" {len(dataset.orphan_samples):,} of {self._label_count:,} labels have no image."
        model = " an anomaly model" if self._task == "anomaly" else ""
        return [
            f"{dataset.title}: {dataset.format}.",
            f"{dataset.image_count:,} images: {len(dataset.samples) - good_count:,} with defects, "
            f"{good_count:,} good parts, {len(dataset.unlabelled_paths):,} unlabelled, "
            f"{excluded_count:,} left out for a problem.",
            boxes,
            f"Training would learn{model} from {self._training_counts['train']:,} images, "
            f"and score {self._training_counts['val']:,}.",
        ]

    def describe_files(self) -> list[str]:
        """Return the lines on the directory layout and the image sizes."""
        lines = [f"{self.dataset.layout}."]
        if self._image_sizes:
            common = ", ".join(f"{size} ({count:,})" for size, count in self._image_sizes.most_common(_MAX_IMAGE_SIZES))
            others = ", and others" if len(self._image_sizes) > _MAX_IMAGE_SIZES else ""
            lines.append(f"Image sizes: {common}{others}.")
        return lines

    def describe_issue(self, issue: DatasetIssue) -> str:
        """Return `issue` as one line, with paths as the user gave them."""
        is_about_source = issue.file == str(self.dataset.source)
        text = issue.message
        if not is_about_source and issue.file not in text:
            text = f"{issue.file}: {text}"
        if self._working_directory_prefix:
            text = text.replace(self._working_directory_prefix, "")
        return text

    @cached_property
    def _working_directory_prefix(self) -> str:
        """The prefix that loading added to a relative source, or an empty string."""
        if self.dataset.source.is_absolute() or not Path.cwd().name:
            return ""
        return f"{Path.cwd()}/"

    def __str__(self) -> str:
        lines = [*self.describe_totals(), ""]
        if not self.major_issues:
            lines += ["No problem needs your attention.", ""]
        for group in self.major_issues:
            lines += [*self._format_major_issue(group), ""]
        if self.minor_issues:
            lines.append("Minor, and handled:")
            for group in self.minor_issues:
                lines.append(f"  {group.summary}. {group.consequence}".rstrip())
                lines.append(f"    {self.describe_issue(group.issues[0])}")
            lines.append("")
        lines += [*self._format_counts(), "", *self.describe_files()]
        if self.show_anchors:
            lines += ["", str(self.anchor_statistics or "No boxes to fit anchors to.")]
        return "\n".join(lines)

    def _format_major_issue(self, group: IssueGroup) -> list[str]:
        """Return the lines for `group`: its summary, a few examples and the fix."""
        lines = [f"Problem: {group.summary}. {group.consequence}".rstrip()]
        lines += [f"    {self.describe_issue(issue)}" for issue in group.issues[:_MAX_EXAMPLES]]
        if len(group.issues) > _MAX_EXAMPLES:
            lines.append(f"    and {len(group.issues) - _MAX_EXAMPLES:,} more")
        return [*lines, f"  Fix: {group.fix}"] if group.fix else lines

    def _format_counts(self) -> list[str]:
        """Return the table of images and the table of boxes, each with a column for each split."""

        def list_cells(counts: Counter[str]) -> list[str]:
            """Return the entry of `counts` for each split."""
            return [str(counts[split]) for split in self.splits]

        image_rows = [
            [*list_cells(self.image_counts - self.good_counts), "with defects"],
            [*list_cells(self.good_counts), "good parts"],
        ]
        box_rows = [
            [*list_cells(statistics.box_count_by_split), f"{statistics.name}: {statistics.describe_sizes()}"]
            for statistics in self.classes
        ]
        return [
            "Images",
            format_table([*self.splits, "kind"], image_rows),
            "",
            self.box_count_title,
            format_table([*self.splits, "class: median width × height in pixels (5% to 95%)"], box_rows),
        ]


@dataclass(frozen=True, eq=False)
class AnchorStatistics:
    """The anchor `ratios` (height / width) that fit `box_sizes`, the (n, 2) widths and heights in pixels."""

    box_sizes: np.ndarray
    ratios: tuple[float, ...]

    @classmethod
    def from_dataset(cls, dataset: Dataset, count: int) -> "AnchorStatistics | None":
        """Fit `count` ratios to the training boxes of `dataset`, or return None if it has no boxes.

        Without a train split it uses all boxes, including those without an image.
        """
        samples = [sample for sample in dataset.get_split("train") if sample.labels]
        if not samples:
            samples = dataset.samples + dataset.orphan_samples
        box_sizes = get_box_sizes(np.concatenate([np.empty((0, 4)), *(sample.boxes for sample in samples)]))
        return cls(box_sizes, fit_aspect_ratios(box_sizes, count)) if len(box_sizes) else None

    def compute_coverage(self) -> dict[str, float]:
        """Return the fraction of the boxes that the fitted ratios cover, and that the default ones do."""
        return {
            "fitted": compute_anchor_coverage(self.box_sizes, self.ratios),
            "stock": compute_anchor_coverage(self.box_sizes, DEFAULT_ASPECT_RATIOS),
        }

    def __str__(self) -> str:
        """Return a histogram with a row for each doubling, and the fitted ratios beside their rows."""
        octaves = np.log2(self.box_sizes[:, 1] / self.box_sizes[:, 0]).round().astype(int)
        counts = np.bincount(octaves - octaves.min())
        rows = []
        for octave, count in enumerate(counts, octaves.min()):
            marks = " ".join(f"< {ratio:.3g}" for ratio in self.ratios if round(np.log2(ratio)) == octave)
            bar = "#" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
            rows.append([f"{2.0**octave:.3g}", str(count), f"{bar} {marks}"])
        coverage = self.compute_coverage()
        default_ratios = ", ".join(f"{ratio:g}" for ratio in DEFAULT_ASPECT_RATIOS)
        lines = [
            "Boxes by height / width, and the anchor ratios that AAB-AM fits:",
            format_table(["ratio", "boxes", ""], rows),
            f"These cover {coverage['fitted']:.1%} of the boxes; {default_ratios} cover {coverage['stock']:.1%}.",
        ]
        return "\n".join(lines)
