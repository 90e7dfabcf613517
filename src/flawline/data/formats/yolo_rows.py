"""Interprets the numbers after the class id in a YOLO row: a box, a polygon or a pose, then a score or a track id.

One row is often ambiguous, so the interpretation also uses the other rows in its directory.
"""

from collections.abc import Sequence

from flawline.data.annotations import Corners
from flawline.data.formats.builder import UnsupportedRegionError
from flawline.data.formats.text_rows import MAX_NORMALIZED_VALUE

_TOLERANCE = 0.01  # as a fraction of the image size
_PARALLELOGRAM_TOLERANCE = 0.002
_VISIBILITY_FLAGS = (0, 1, 2)

Values = Sequence[float]


class RowInterpreter:
    """Converts rows to boxes, given all `rows` of one directory without their class ids.

    `keypoint_value_count` is the product of the data set's `kpt_shape`, or 0. `has_polygons` says that it declares
    `task: segment`.
    """

    def __init__(self, rows: list[Values], keypoint_value_count: int, has_polygons: bool) -> None:
        self._keypoint_value_count = keypoint_value_count
        long_rows = [row for row in rows if len(row) >= 6]
        is_undeclared = not has_polygons and not keypoint_value_count
        fifth_values = [row[4] for row in rows if len(row) == 5]
        self._is_fifth_value_known = all(map(_is_score, fifth_values)) or all(map(_is_track_id, fifth_values))
        even_rows = [row for row in long_rows if len(row) % 2 == 0]
        self._has_track_ids = any(row[-1] > 1 and _is_suffix(row[-2:]) for row in even_rows)
        self._are_all_tracked = self._has_track_ids and all(_is_suffix(row[-2:]) for row in even_rows)
        self._could_all_be_track_one = not has_polygons and all(row[-1] == 1 for row in even_rows)
        self._has_polygons = has_polygons or any(not _could_be_tracked_box(row) for row in long_rows)
        self._has_visibility_flags = is_undeclared and _have_visibility_flags(long_rows)
        untracked_rows = [row for row in map(self._remove_track_suffix, long_rows) if len(row) >= 6]
        self._could_be_poses = is_undeclared and _could_be_poses(untracked_rows)

    def bound_row(self, values: Values) -> Corners:
        """Return the box of the row `values`, in fractions of the image size."""
        count = len(values)
        if count == 4:
            return _convert_box(values)
        if self._keypoint_value_count:
            if count < 4 + self._keypoint_value_count or not _is_suffix(values[4 + self._keypoint_value_count :]):
                raise UnsupportedRegionError(f"has {count} values, which does not fit kpt_shape. Correct either.")
            return _convert_box(values)
        if count == 5:
            if not self._is_fifth_value_known:
                raise UnsupportedRegionError("has a sixth column that is not all scores or all track ids. Remove it.")
            return _convert_box(values)
        if self._has_visibility_flags:
            return _convert_box(values)
        values = self._remove_track_suffix(values)
        if len(values) == 4:
            return _convert_box(values)
        if len(values) == count and not self._has_polygons and _could_be_tracked_box(values):
            raise UnsupportedRegionError(
                "is either a triangle or a box with a score and a track id. Remove those two columns, or add "
                "`task: segment` to data.yaml."
            )
        if _could_be_several_boxes(values):
            raise UnsupportedRegionError("looks like several boxes. Put each on its own line.")
        if self._could_be_poses:
            raise UnsupportedRegionError(
                "is either a polygon or a box with key points. Add `task: segment` or `kpt_shape` to data.yaml."
            )
        corners = _bound_polygon(values)
        if len(values) == count and self._could_end_in_track_id(values) and corners != _bound_polygon(values[:-2]):
            raise UnsupportedRegionError("may end in a score and a track id. Remove them, or repeat the first vertex.")
        return corners

    def _remove_track_suffix(self, values: Values) -> Values:
        """Return `values` without a final score and track id. The ids 0 and 1 need evidence from the other rows."""
        if len(values) % 2 or not _is_suffix(values[-2:]):
            return values
        is_tracked_box = self._has_track_ids and _could_be_tracked_box(values)
        return values[:-2] if values[-1] > 1 or self._are_all_tracked or is_tracked_box else values

    def _could_end_in_track_id(self, values: Values) -> bool:
        """Return whether the last vertex of the polygon `values`, on the image's edge, can be a score and an id."""
        if len(values) % 2 or not _is_suffix(values[-2:]):
            return False
        if self._has_track_ids:
            return True
        is_rotated_box = len(values) == 10 and _is_parallelogram(values[:8])
        return values[-1] == 1 and (is_rotated_box or (len(values) >= 8 and self._could_all_be_track_one))


def _convert_box(values: Values) -> Corners:
    """Return the centre x, centre y, width and height that begin `values` as corners."""
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _bound_polygon(values: Values) -> Corners:
    """Return the bounding box of the polygon in `values`, which may end in a score or a track id."""
    end = len(values) - len(values) % 2
    if not _is_suffix(values[end:]):
        raise UnsupportedRegionError("ends in a value that is neither a score nor a track id. Remove it.")
    xs = values[:end:2]
    ys = values[1:end:2]
    if max(*xs, *ys) > MAX_NORMALIZED_VALUE or min(*xs, *ys) < 1 - MAX_NORMALIZED_VALUE:
        raise UnsupportedRegionError("has a value outside 0 to 1 that is not a track id. Correct it.")
    return min(xs), min(ys), max(xs), max(ys)


def _is_score(value: float) -> bool:
    """Return whether `value` can be a confidence."""
    return 0 <= value <= 1


def _is_track_id(value: float) -> bool:
    """Return whether `value` can be a track id."""
    return value.is_integer() and value >= -1  # -1 is an untracked box


def _is_suffix(values: Values) -> bool:
    """Return whether `values` are nothing, a score, a track id, or a score and a track id."""
    if len(values) == 2:
        return _is_score(values[0]) and _is_track_id(values[1])
    return len(values) < 2 and all(_is_score(value) or _is_track_id(value) for value in values)


def _starts_with_box(values: Values) -> bool:
    """Return whether the first four `values` are a box with an area inside the image."""
    x1, y1, x2, y2 = _convert_box(values)
    return -_TOLERANCE <= x1 < x2 <= 1 + _TOLERANCE and -_TOLERANCE <= y1 < y2 <= 1 + _TOLERANCE


def _could_be_tracked_box(values: Values) -> bool:
    """Return whether `values` can be a box with a score and a track id."""
    if len(values) != 6 or not _is_suffix(values[4:]):
        return False
    return values[5] > 1 or (values[5] != 0 and _starts_with_box(values))


def _could_be_several_boxes(values: Values) -> bool:
    """Return whether `values` can be several box rows joined on one line."""
    if len(values) % 5 != 4 or not all(class_id.is_integer() for class_id in values[4::5]):
        return False
    if _is_parallelogram(values[:8]):  # a rotated box with a vertex on the image's edge, and a score
        return False
    return all(0 < value < 1 for value in (*values[::5], *values[1::5])) and min(*values[2::5], *values[3::5]) > 0


def _is_parallelogram(values: Values) -> bool:
    """Return whether the four x, y pairs in `values` form a parallelogram."""
    return all(
        abs(values[axis] + values[axis + 4] - values[axis + 2] - values[axis + 6]) < _PARALLELOGRAM_TOLERANCE
        for axis in (0, 1)
    )


def _have_visibility_flags(rows: list[Values]) -> bool:
    """Return whether `rows` are boxes with (x, y, visibility) key points. No coordinate is 2, which means visible."""
    if len({len(row) for row in rows}) != 1:
        return False
    end = len(rows[0]) - (len(rows[0]) - 4) % 3
    flags = {flag for row in rows for flag in row[6:end:3]}
    if 2 not in flags or not flags.issubset(_VISIBILITY_FLAGS) or not all(_is_suffix(row[end:]) for row in rows):
        return False
    # A 2 in the last column may also be the track id of a polygon.
    return any(2 in row[6:-1:3] for row in rows) or all(map(_starts_with_box, rows))


def _could_be_poses(rows: list[Values]) -> bool:
    """Return whether all `rows` are as long as each other, and fit a box that contains its key points."""
    if len({len(row) for row in rows}) != 1 or not all(map(_starts_with_box, rows)):
        return False
    if len(rows[0]) in (8, 9) and all(map(_is_parallelogram, rows)):  # rotated boxes
        return False
    # A polygon's second vertex lies among the others. A box's width and height, read as a point, usually do not.
    if all(_contains_point(_convert_box(row), row[2], row[3]) for row in rows):
        return False
    return any(all(_contains_keypoints(row, stride) for row in rows) for stride in (2, 3))


def _contains_keypoints(values: Values, stride: int) -> bool:
    """Return whether the box in `values` contains each keypoint after it, of `stride` values, that is not at 0, 0."""
    box = _convert_box(values)
    keypoints = zip(values[4::stride], values[5::stride], strict=False)
    return all(x == y == 0 or _contains_point(box, x, y) for x, y in keypoints)


def _contains_point(box: Corners, x: float, y: float) -> bool:
    """Return whether `box` contains the point `x`, `y`, within `_TOLERANCE`."""
    return box[0] - _TOLERANCE <= x <= box[2] + _TOLERANCE and box[1] - _TOLERANCE <= y <= box[3] + _TOLERANCE
