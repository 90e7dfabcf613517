"""The geometry of Label Studio's regions, whose coordinates are percentages of the image size."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flawline.data.annotations import (
    Corners,
    Point,
    bound_points,
    bound_rotated_shape,
    parse_image_size,
    parse_number,
    parse_points,
)
from flawline.data.formats.builder import UnsupportedRegionError
from flawline.data.formats.encoded_masks import bound_bitmask, bound_brush_rle

_FREE_FORM_FIELDS = ("points", "vertices", "rle", "imageDataURL")
GEOMETRY_FIELDS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", *_FREE_FORM_FIELDS)
_CURVE_SAMPLE_COUNT = 65
_IMPLIED_CONTROL_FRACTION = 0.3  # the editor's control point for a straight vertex, along the segment


def get_image_size(region: dict[str, Any], file: Path) -> tuple[float, float] | None:
    """Return the image's width and height in pixels, if `region` of `file` states them."""
    return parse_image_size(region.get("original_width"), region.get("original_height"), file)


def bound_region(region: dict[str, Any], file: Path, location: str) -> tuple[Corners, bool]:
    """Return the bounding box of `region` in fractions of the image size, and whether it is a line or a point.

    `file` and `location` identify the label in messages.
    """
    size = get_image_size(region, file)
    degrees = parse_number(region.get("rotation") or 0, file, location)
    if degrees and not region.keys().isdisjoint(_FREE_FORM_FIELDS):
        raise UnsupportedRegionError("has a rotation, but is not a rectangle or an ellipse. Draw it again.")
    if size is None and (degrees or "rle" in region):
        raise UnsupportedRegionError("needs original_width and original_height. Export it again.")
    if "imageDataURL" in region:
        return bound_bitmask(region["imageDataURL"]), False
    width, height = size or (1.0, 1.0)
    is_stroke = False
    if "rle" in region:
        x1, y1, x2, y2 = bound_brush_rle(region["rle"], int(width), int(height))
    elif "vertices" in region or "points" in region:
        is_stroke = "vertices" in region and not region.get("closed")
        points = _trace_vector(region, file, location) if "vertices" in region else region["points"]
        x1, y1, x2, y2 = bound_points(
            (x * width / 100, y * height / 100) for x, y in parse_points(points, file, location)
        )
    elif "x" in region:
        is_stroke = "height" not in region and "radiusX" not in region
        x1, y1, x2, y2 = _bound_anchored_shape(region, (width / 100, height / 100), degrees, file, location)
    else:
        raise UnsupportedRegionError("is a kind of region that is not read. Draw it as a rectangle or a polygon.")
    return (x1 / width, y1 / height, x2 / width, y2 / height), is_stroke


def _bound_anchored_shape(region: dict[str, Any], scale: Point, degrees: float, file: Path, location: str) -> Corners:
    """Return the box in pixels of `region`: a rectangle, an ellipse or a key point, rotated by `degrees`.

    `scale` is the pixels in one percent. `file` and `location` identify the label in messages.
    """

    def parse_pair(x_field: str, y_field: str) -> Point:
        """Return the region's `x_field` and `y_field` as a scaled point."""
        x, y = parse_points([(region[x_field], region[y_field])], file, location)[0]
        return x * scale[0], y * scale[1]

    x, y = parse_pair("x", "y")
    if "radiusX" in region:
        return bound_rotated_shape((x, y), parse_pair("radiusX", "radiusY"), degrees, ellipse=True)
    if "height" not in region:
        return x, y, x, y
    # A rectangle rotates clockwise about its first corner.
    width, height = parse_pair("width", "height")
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return bound_points((x + u * cos - v * sin, y + u * sin + v * cos) for u in (0, width) for v in (0, height))


def _trace_vector(region: dict[str, Any], file: Path, location: str) -> list[Any]:
    """Return the vertices of a vector `region`, and points along its cubic Bézier segments, in percent.

    `file` and `location` identify the label in messages.
    """

    def parse_vertex(vertex: dict[str, Any]) -> np.ndarray:
        """Return the x and y of `vertex` as an array."""
        return np.array(parse_points([(vertex["x"], vertex["y"])], file, location)[0])

    vertices = region["vertices"]
    points = [parse_vertex(vertex) for vertex in vertices]
    by_id = {vertex["id"]: vertex for vertex in vertices if vertex.get("id")}
    segments = [(by_id.get(vertex.get("prevPointId")), vertex) for vertex in vertices]
    if not any(start for start, _ in segments):
        segments = list(pairwise(vertices))
    if region.get("closed") and vertices:
        segments.append((vertices[-1], vertices[0]))
    t = np.linspace(0, 1, _CURVE_SAMPLE_COUNT)[:, None]
    for start, end in segments:
        if start is None or not (start.get("isBezier") or end.get("isBezier")):
            continue
        first = parse_vertex(start)
        last = parse_vertex(end)
        step = _IMPLIED_CONTROL_FRACTION * (last - first)
        second = parse_vertex(start["controlPoint2"]) if start.get("isBezier") else first + step
        third = parse_vertex(end["controlPoint1"]) if end.get("isBezier") else last - step
        curve = (1 - t) ** 3 * first + 3 * (1 - t) ** 2 * t * second + 3 * (1 - t) * t**2 * third + t**3 * last
        points += [curve.min(axis=0), curve.max(axis=0)]
    return points
