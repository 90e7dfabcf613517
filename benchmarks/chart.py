"""Draws the README's chart: accuracy on NEU-DET against frames per second."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

SERIES = {
    "Flawline": {"label": "Flawline, on val", "color": "#0072b2"},
    "YOLO11n": {"label": "YOLO11n trained here, on val", "color": "#d55e00"},
    "Published": {"label": "Published: 640 px, COCO weights, on the test images", "color": "#d55e00", "mfc": "white"},
}


class Point(NamedTuple):
    """One model's latency in `ms`, and its mAP50 and mAP50-95 from 0 to 1."""

    series: str
    name: str
    ms: float
    map50: float
    map: float


def draw_chart(points: list[Point], path: Path) -> None:
    """Plot `points` and save the figure to `path`."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 2), (("map50", "mAP50"), ("map", "mAP50-95")), strict=True):
        for series, style in SERIES.items():
            positions = {
                point.name: (1000 / point.ms, 100 * getattr(point, metric))
                for point in points
                if point.series == series
            }
            if positions:
                axes.plot(*zip(*positions.values(), strict=True), "o", markersize=8, **style)
            for name, position in positions.items():
                label_offset = -15 if "minutes" in name else 8
                axes.annotate(
                    name, position, xytext=(0, label_offset), textcoords="offset points", ha="center", fontsize=9
                )
        axes.set(xscale="log", xlabel="frames a second, frame in to boxes out", ylabel=f"NEU-DET {title}")
        scores = [100 * getattr(point, metric) for point in points]
        axes.margins(x=0.15)
        axes.set_ylim(min(scores) - 5, max(scores) + 5)  # two points are noise, and must not look like more
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3, which="both")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
