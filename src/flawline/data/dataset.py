"""The samples and issues of a data set, independent of its label format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flawline.artifacts.model_file import LabelIds, Task
from flawline.data.naming_conventions import is_good_directory_name
from flawline.data.settings import DatasetSettings
from flawline.utils.files import compute_hash, read_bytes
from flawline.utils.progress import show_progress


@dataclass(frozen=True, eq=False)
class Sample:
    """One labelled image. Unless it `is_defective`, it is a good part."""

    path: Path
    name: str  # the path within the data set, which survives a move
    width: int
    height: int
    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2 in pixels
    labels: tuple[str, ...]
    split: str | None = None
    cached_hash: str | None = None
    canonical_name: str | None = None  # the name that stands for this image and all its copies
    source_index: int = 0  # which of the data set's sources it came from
    has_unlocated_defect: bool = False  # its directory, such as NG/, marks it as defective, and no box says where

    @property
    def is_defective(self) -> bool:
        """Whether the image shows a defect, with or without a box."""
        return bool(self.labels) or self.has_unlocated_defect

    def get_content_hash(self) -> str:
        """Return the hash of the image file."""
        return self.cached_hash or compute_hash(read_bytes(self.path))


@dataclass(frozen=True)
class DatasetIssue:
    """Something irregular in `file`. `issue_kinds` gives each `kind` its consequence and fix."""

    kind: str
    file: str
    message: str
    boxes_dropped: int = 0
    harmless: bool = False  # the irregularity was handled without losing a label

    @classmethod
    def from_image_tags(cls, file: Path, image: str, tags: Sequence[str]) -> "DatasetIssue | None":
        """Return an issue of `file` for an `image` with `tags` and no shape, or None if the tags mean a good part."""
        if all(map(is_good_directory_name, tags)):
            return None
        return cls(
            "tag without shape", str(file), f"{image} is tagged {', '.join(tags)}, with no shape. It is left out."
        )


@dataclass(frozen=True)
class Dataset:
    """The usable `samples` and their `classes`, with the `issues` that explain what was left out."""

    source: Path
    format: str
    classes: list[str]
    samples: list[Sample]
    image_count: int = 0
    annotated_box_counts: Counter[str] = field(default_factory=Counter)  # boxes by class, as the label files list them
    unlabelled_paths: list[Path] = field(default_factory=list)
    issues: list[DatasetIssue] = field(default_factory=list)
    # Labels without an image. Each has its label file's path, and a size of 0 if that is unknown.
    orphan_samples: list[Sample] = field(default_factory=list)
    settings: DatasetSettings = field(default_factory=DatasetSettings)
    label_ids: LabelIds | None = None
    layout: str = ""
    other_sources: tuple[Path, ...] = ()  # those after `source`, where several were read as one
    # Images left out because their empty label lies among defective parts, by the index that each would have among
    # the samples. Only a run that was trained with them as good parts gives them a split.
    suspect_samples: dict[int, Sample] = field(default_factory=dict)
    task: Task = "detect"  # what its splits were assigned for

    @property
    def sources(self) -> tuple[Path, ...]:
        """Every directory or label file that was read."""
        return self.source, *self.other_sources

    @property
    def title(self) -> str:
        """The sources, as messages name them."""
        return " + ".join(map(str, self.sources))

    def serialize_sources(self) -> str | list[str]:
        """Return the absolute sources as a run stores them: one as a string, several as a list."""
        paths = [str(source.resolve()) for source in self.sources]
        return paths if self.other_sources else paths[0]

    def get_split(self, name: str) -> list[Sample]:
        """Return the samples of the split `name`: train, val or test."""
        return [sample for sample in self.samples if sample.split == name]

    def list_recorded_samples(self) -> list[Sample]:
        """Return `samples`, and those `suspect_samples` that a run's stored split and fingerprint include."""
        samples = list(self.samples)
        for index, sample in self.suspect_samples.items():
            if sample.split:
                samples.insert(index, sample)
        return samples

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with any label, split or image.

        It hashes file contents, because copying a data set changes its modification times.
        """
        records = [
            (sample.name, sample.split, sample.labels, sample.boxes.tolist(), sample.get_content_hash())
            + (("defective",) if sample.has_unlocated_defect else ())
            for sample in show_progress(self.list_recorded_samples(), "Reading images")
        ]
        return compute_hash(repr((self.classes, records)).encode())

    def format_summary(self) -> str:
        """Return the counts and the kinds of problem in one paragraph."""
        splits = Counter(sample.split for sample in self.samples if sample.split)
        clean_count = sum(not sample.is_defective for sample in self.samples)
        text = (
            f"{self.title}: {self.format}, {len(self.samples)} labelled images ({clean_count} clean), "
            f"{sum(len(sample.labels) for sample in self.samples)} boxes, {len(self.classes)} classes"
        )
        if not self.classes:
            text = f"{self.title}: {clean_count} good and {len(self.samples) - clean_count} defective images, no boxes"
        text += "".join(f", {count} {name}" for name, count in sorted(splits.items())) + "."
        if splits and (unused_count := len(self.samples) - splits.total()):
            text += f" {unused_count} labelled images are in no split."
        if self.unlabelled_paths:
            text += f" {len(self.unlabelled_paths)} images have no label and are left out."
        if issue_counts := Counter(issue.kind for issue in self.issues if not issue.harmless):
            kinds = ", ".join(f"{kind} ({count})" for kind, count in issue_counts.most_common())
            text += f" Problems, which `flawline check` lists: {kinds}."
        return text
