"""The HTML report of `flawline check`."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from flawline.data.dataset import Sample
from flawline.data.statistics import DatasetStatistics
from flawline.imaging.annotate import render_thumbnail
from flawline.imaging.images import read_image
from flawline.report.plots import plot_box_shapes
from flawline.utils.html import write_html_page
from flawline.utils.statistics import subsample_evenly

_CROPS_PER_CLASS = 6
_MAX_CLASSES = 40
_MAX_COPY_PAIRS = 6
_MAX_LISTED_ISSUES = 500

Figure = tuple[str, str]  # a base64 JPEG and its caption


def write_dataset_report(statistics: DatasetStatistics, path: Path) -> None:
    """Write the page for `statistics` to `path`, as one self-contained file."""
    samples = statistics.dataset.samples
    examples: dict[str, list[tuple[Sample, np.ndarray | None]]] = defaultdict(list)
    for sample in samples:
        for label, box in zip(sample.labels, sample.boxes, strict=True):
            examples[label].append((sample, box))
    groups = [
        (class_statistics.name, examples[class_statistics.name])
        for class_statistics in statistics.classes[:_MAX_CLASSES]
    ]
    groups.append(("Good parts", [(sample, None) for sample in samples if not sample.labels]))
    crops = [
        (title, [_render_figure(sample, box) for sample, box in subsample_evenly(members, _CROPS_PER_CLASS)])
        for title, members in groups
        if members
    ]
    shapes_plot = None
    if statistics.classes:
        ratios = statistics.anchor_statistics.ratios if statistics.show_anchors and statistics.anchor_statistics else ()
        shapes_plot = plot_box_shapes(
            np.concatenate([class_statistics.box_sizes for class_statistics in statistics.classes]), ratios
        )
    write_html_page(
        path,
        "report/templates/check.html.j2",
        name=" + ".join(source.resolve().name for source in statistics.dataset.sources),
        statistics=statistics,
        shapes_plot=shapes_plot,
        crops=crops,
        copies=_render_copies(statistics),
        max_listed=_MAX_LISTED_ISSUES,
    )


def _render_copies(statistics: DatasetStatistics) -> dict[str, list[Figure]]:
    """Return, for each kind of problem about copies in `statistics`, a few of the copies, each after its original."""
    by_name = {sample.name: sample for sample in statistics.dataset.samples}
    pairs = {
        str(sample.path): (by_name[sample.canonical_name], sample)
        for sample in statistics.dataset.samples
        if sample.canonical_name in by_name and sample.canonical_name != sample.name
    }
    figures = {}
    for group in statistics.major_issues + statistics.minor_issues:
        kind = group.issues[0].kind
        if "duplicate" in kind or "copy" in kind:
            shown_pairs = [pairs[issue.file] for issue in group.issues if issue.file in pairs][:_MAX_COPY_PAIRS]
            figures[kind] = [_render_figure(sample, None) for pair in shown_pairs for sample in pair]
    return figures


def _render_figure(sample: Sample, box: np.ndarray | None) -> Figure:
    """Return a crop of `sample` around `box`, or for None the full image with all its boxes."""
    caption = f"{sample.name} ({sample.split})" if sample.split else sample.name
    if box is None and sample.labels:
        caption += f": {', '.join(sorted(sample.labels))}"
    return render_thumbnail(read_image(sample.path), box, sample.boxes if box is None else box[None]), caption
