"""Validates one image's boxes. Each is kept or reported; a systematic error in the coordinates stops the run."""

import math

from flawline.data.annotations import BoxAnnotation, Corners, ImageAnnotation
from flawline.data.dataset import DatasetIssue
from flawline.utils.errors import FlawlineError

_OVERHANG_TOLERANCE = 0.51  # in pixels; a smaller overhang is a labelling tool's rounding
_MIN_STROKE_THICKNESS = 4.0  # pixels; the box thickness for a line or a point label
_FALLBACK_IMAGE_SIDE = 1000.0  # scales normalised coordinates when the image is missing
_MAX_REASONS_SHOWN = 3


def validate_boxes(
    labels: ImageAnnotation, size: tuple[int, int] | None, issues: list[DatasetIssue]
) -> list[BoxAnnotation]:
    """Return the usable boxes of `labels` in pixels, clipped to the image, and append the rest to `issues`.

    `size` is the image's width and height, or None if the image is missing.
    """
    file = str(labels.file)
    if labels.unsupported:
        reasons = " ".join(labels.unsupported[:_MAX_REASONS_SHOWN])
        message = f"{labels.image_names[0]} is left out: {reasons}"
        issues.append(DatasetIssue("unsupported label", file, message, len(labels.boxes)))
        return []
    if labels.size and size and labels.size != size:
        sizes = "{:g}×{:g}, but the image is {}×{}".format(*labels.size, *size)
        message = f"Labels for {labels.image_names[0]} were drawn at {sizes}. It is left out."
        issues.append(DatasetIssue("size mismatch", file, message, len(labels.boxes)))
        return []
    if size and labels.boxes and not labels.is_normalized and all(0 < max(box.corners) <= 1 for box in labels.boxes):
        location = labels.boxes[0].location
        raise FlawlineError(f"{file}, {location}: these look like fractions of the image's size. Multiply them by it.")

    fallback_side = _FALLBACK_IMAGE_SIDE if labels.is_normalized else math.inf
    width, height = size or labels.size or (fallback_side, fallback_side)
    limits = (width, height, width, height)
    kept: dict[tuple[str, Corners], BoxAnnotation] = {}
    for box in labels.boxes:
        corners = box.corners
        if labels.is_normalized:
            corners = tuple(value * limit for value, limit in zip(corners, limits, strict=True))
        if corners[2] < corners[0] or corners[3] < corners[1]:
            raise FlawlineError(f"{file}, {box.location}: the box's corners are swapped. Correct it.")
        padded = _pad_stroke(corners) if box.is_stroke else corners
        clipped = _clip_box(padded, limits)
        if clipped[0] == clipped[2] or clipped[1] == clipped[3]:
            kind = "empty box" if padded[0] == padded[2] or padded[1] == padded[3] else "box outside the image"
            issues.append(DatasetIssue(kind, file, f"{box.location} has no area inside the image.", 1))
        elif (box.label, clipped) in kept:
            issues.append(
                DatasetIssue("doubled box", file, f"{box.location} repeats {kept[box.label, clipped].location}.", 1)
            )
        else:
            if max(-corners[0], -corners[1], corners[2] - limits[0], corners[3] - limits[1]) > _OVERHANG_TOLERANCE:
                issues.append(DatasetIssue("overhanging box", file, f"{box.location} was clipped to the image."))
            if padded != corners:
                message = (
                    f"{box.location} has almost no thickness, and was widened to {_MIN_STROKE_THICKNESS:g} pixels."
                )
                issues.append(DatasetIssue("thin line", file, message, harmless=True))
            kept[box.label, clipped] = box._replace(corners=clipped)
    return list(kept.values())


def _clip_box(corners: Corners, limits: tuple[float, ...]) -> Corners:
    """Return `corners` with each coordinate clipped between 0 and its entry in `limits`."""
    return tuple(min(max(value, 0), limit) for value, limit in zip(corners, limits, strict=True))


def _pad_stroke(corners: Corners) -> Corners:
    """Return `corners` widened about their centre to `_MIN_STROKE_THICKNESS` in each direction."""
    x1, y1, x2, y2 = corners
    x_padding = max(_MIN_STROKE_THICKNESS - (x2 - x1), 0) / 2
    y_padding = max(_MIN_STROKE_THICKNESS - (y2 - y1), 0) / 2
    return x1 - x_padding, y1 - y_padding, x2 + x_padding, y2 + y_padding
