"""Decodes one segmentation mask into a region for each class, and regions into boxes."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from flawline.data.annotations import BoxAnnotation
from flawline.data.formats.mask_classes import BACKGROUND, IGNORE, ClassMap
from flawline.imaging.images import read_image
from flawline.utils.errors import FlawlineError
from flawline.utils.limits import MAX_CLASSES, check_box_count

DEFAULT_CLASS = "defect"
IGNORE_INDEX = 255
_MAX_GRAY_CLASS_INDEX = 32  # a greyscale mask with no brighter value holds class indices
_MERGE_DISTANCE = 8  # pixels; components that are no farther apart form one box


@dataclass(frozen=True)
class MaskImage:
    """A decoded mask.

    Attributes:
        values: (height, width) palette indices if there is a `palette`, else brightness or alpha.
        palette: (256,) colours as 0xRRGGBB.
        bgr: (height, width, 3) pixels of a colour mask without a palette.
        is_lossless: Whether the file format preserves exact values.
    """

    values: np.ndarray
    palette: np.ndarray | None = None
    bgr: np.ndarray | None = None
    is_lossless: bool = True

    def get_keys(self) -> np.ndarray:
        """Return (height, width) integers that differ wherever the index or the colour differs."""
        return self.values if self.bgr is None else _pack_colors(self.bgr[..., ::-1])


@dataclass
class Regions:
    """What a mask marks.

    Attributes:
        by_class: A boolean (height, width) array for each class.
        has_ignored_pixels: Whether the mask has pixels with the ignore value.
        unknown_values: Descriptions of the indices or colours that the class map does not list.
        gray_threshold: The level above which pixels count, if the mask had to be thresholded.
    """

    by_class: dict[str, np.ndarray] = field(default_factory=dict)
    has_ignored_pixels: bool = False
    unknown_values: list[str] = field(default_factory=list)
    gray_threshold: int | None = None


def read_mask(file: Path) -> MaskImage:
    """Decode `file`, keeping the indices of a palette image."""
    pixels = read_image(file)
    if pixels.dtype not in (np.uint8, np.uint16):
        raise FlawlineError(f"{file} has {pixels.dtype} pixels. Save the mask with 8 or 16 bits, unsigned.")
    is_lossless = file.suffix.lower() not in (".jpg", ".jpeg", ".jpe", ".jfif")
    if pixels.ndim == 2 and file.suffix.lower() == ".png":  # OpenCV gives every palette PNG three channels
        return MaskImage(pixels)
    alpha = None
    try:
        with Image.open(file) as image:
            if image.mode == "P" and (indexed := _read_palette_mask(ImageOps.exif_transpose(image))):
                return indexed
            if image.has_transparency_data:
                alpha = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]
    except (OSError, ValueError, SyntaxError) as error:
        raise FlawlineError(f"{file} is cut off or damaged. Replace or remove it.") from error
    if pixels.ndim == 2:
        return MaskImage(pixels, is_lossless=is_lossless)
    channels = cv2.split(pixels)
    brightness = np.maximum.reduce(channels)
    is_gray = np.array_equal(brightness, np.minimum.reduce(channels))
    if alpha is not None and alpha.min() == 0 and alpha.shape == brightness.shape:
        return MaskImage(alpha, bgr=None if is_gray else pixels * (alpha > 0)[..., None])
    return MaskImage(brightness, bgr=None if is_gray else pixels, is_lossless=is_lossless)


def _read_palette_mask(image: Image.Image) -> MaskImage | None:
    """Return the indices of the palette `image`, or None if the palette only compresses an ordinary image.

    Image optimizers write such palettes, in an order of their own: with the black background at any index, or all
    grey. A grey palette numbers classes only if it has several, each clearly brighter than the background.
    """
    rgb = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
    palette = np.pad(_pack_colors(rgb), (0, 256 - len(rgb)))
    indices = np.asarray(image)
    pixel_counts = np.bincount(indices.ravel(), minlength=len(palette))[:IGNORE_INDEX]
    if palette[0] != 0 and pixel_counts[palette[:IGNORE_INDEX] == 0].sum() > pixel_counts[0]:
        return None
    if palette.any() and (rgb == rgb[:, :1]).all():
        levels = palette[[1, *np.flatnonzero(pixel_counts[1:]) + 1]] & 255
        if len(rgb) <= 2 or palette[0] != 0 or levels.min() <= _MAX_GRAY_CLASS_INDEX:
            return None
    return MaskImage(indices, palette)


def _pack_colors(rgb: np.ndarray) -> np.ndarray:
    """Convert the colours `rgb` (..., 3) to (...) integers 0xRRGGBB."""
    channels = rgb.astype(np.int32)
    return channels[..., 0] << 16 | channels[..., 1] << 8 | channels[..., 2]


def extract_regions(mask: MaskImage, class_map: ClassMap | None) -> Regions:
    """Return the regions of `mask`, named by `class_map`, else by class index, else `DEFAULT_CLASS`."""
    if class_map and mask.bgr is not None and class_map.by_color:
        return _extract_by_color(mask.get_keys(), class_map)
    values = (np.flatnonzero(np.bincount(mask.values.ravel())[1:]) + 1).tolist()
    if mask.palette is not None:
        return _extract_by_index(mask, values, class_map)
    if not values:
        return Regions()
    if class_map and mask.bgr is None and all(0x010101 * value in class_map.by_color for value in values):
        return _extract_by_color(0x010101 * mask.values.astype(np.int32), class_map)
    if _holds_class_indices(mask, values):
        return _extract_by_index(mask, values, class_map)
    names = set(class_map.by_index.values()) - {BACKGROUND, IGNORE} if class_map else set()
    if class_map and len(names) > 1:
        if mask.bgr is None:
            return _extract_by_index(mask, values, class_map)
        return Regions(unknown_values=["colours instead of indices"])
    name = names.pop() if names else DEFAULT_CLASS
    if len(values) == 1 and values[0] > _MAX_GRAY_CLASS_INDEX:
        return Regions({name: mask.values > 0})
    threshold = values[-1] // 2
    uniform = cv2.dilate(_find_uniform_pixels(mask).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    return Regions({name: (mask.values > threshold) | uniform}, gray_threshold=threshold)


def _holds_class_indices(mask: MaskImage, values: list[int]) -> bool:
    """Return whether the non-zero `values` of `mask` are class indices, perhaps beside the ignore value."""
    bright_values = [value for value in values if value > _MAX_GRAY_CLASS_INDEX]
    if not mask.is_lossless or len(bright_values) == len(values):
        return False
    if bright_values == [IGNORE_INDEX]:
        # The faint pixels of a smoothed edge touch the background. A class is solid, or lies inside an ignored outline.
        is_interior = cv2.erode(mask.values, np.ones((3, 3), np.uint8)) > 0
        is_faint = (mask.values > 0) & (mask.values <= _MAX_GRAY_CLASS_INDEX)
        return bool(is_faint[_find_uniform_pixels(mask)].any() or is_interior[is_faint].all())
    return not bright_values


def _find_uniform_pixels(mask: MaskImage) -> np.ndarray:
    """Return which non-zero pixels of `mask` equal all their neighbours, unlike the pixels of a smoothed edge."""
    kernel = np.ones((3, 3), np.uint8)
    is_uniform = cv2.erode(mask.values, kernel) == cv2.dilate(mask.values, kernel)
    return is_uniform & (mask.values > 0) & mask.is_lossless


def _extract_by_index(mask: MaskImage, indices: list[int], class_map: ClassMap | None) -> Regions:
    """Return the regions of the pixel values `indices` in `mask`, named by `class_map` or else by value."""
    regions = Regions()
    for index in indices:
        name: str | None = str(index)
        if index == IGNORE_INDEX:
            name = IGNORE
        elif class_map:
            color = int(mask.palette[index]) if mask.palette is not None else 0
            name = (class_map.by_color.get(color) if color else None) or class_map.by_index.get(index)
        _add_region(regions, name, mask.values == index, f"the index {index}")
    return regions


def _extract_by_color(colors: np.ndarray, class_map: ClassMap) -> Regions:
    """Return the regions of `colors`, an array of 0xRRGGBB values, named by `class_map`."""
    regions = Regions()
    for color in np.unique(colors)[:MAX_CLASSES].tolist():
        description = f"the colour {color >> 16},{color >> 8 & 255},{color & 255}"
        _add_region(regions, class_map.by_color.get(color), colors == color, description)
        if regions.unknown_values:
            break
    return regions


def _add_region(regions: Regions, name: str | None, pixels: np.ndarray, description: str) -> None:
    """Add the boolean `pixels` to `regions` as the class `name`. If that is None, record `description` as unknown."""
    if name is None:
        regions.unknown_values.append(description)
    elif name == IGNORE:
        regions.has_ignored_pixels = True
    elif name != BACKGROUND:
        regions.by_class[name] = regions.by_class.get(name, False) | pixels


def compute_boxes(region: np.ndarray, label: str) -> list[BoxAnnotation]:
    """Return a box of class `label` for each group of nearby connected components in the boolean (height, width)
    `region`.
    """
    # Padding lets a component at the image border grow by the same margin on every side.
    margin = _MERGE_DISTANCE // 2
    dilated = cv2.dilate(np.pad(region, margin).view(np.uint8), np.ones((2 * margin + 1,) * 2, np.uint8))
    components = cv2.connectedComponentsWithStats(dilated)[2][1:, :4].tolist()
    return [
        _make_box(label, x, y, width - _MERGE_DISTANCE, height - _MERGE_DISTANCE) for x, y, width, height in components
    ]


def compute_instance_boxes(region: np.ndarray, label: str, instances: np.ndarray, file: Path) -> list[BoxAnnotation]:
    """Return a box of class `label` for each non-zero id in `instances` (height, width), read from `file`, within
    `region`.
    """
    instance_ids = np.unique(instances[region])
    check_box_count(len(instance_ids), file)
    boxes = []
    for instance_id in instance_ids.tolist():
        pixels = region & (instances == instance_id)
        if instance_id:
            boxes.append(_make_box(label, *cv2.boundingRect(pixels.view(np.uint8))))
        else:
            boxes += compute_boxes(pixels, label)
    return boxes


def _make_box(label: str, x: int, y: int, width: int, height: int) -> BoxAnnotation:
    """Return a box of the class `label` with the top left corner `x`, `y` and the size `width`, `height` in pixels."""
    return BoxAnnotation(label, (x, y, x + width, y + height), f"the region at {x}, {y}")
