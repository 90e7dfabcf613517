"""Bounding boxes of the masks that label files embed as run lengths or as images."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from flawline.data.annotations import Corners
from flawline.data.formats.builder import UnsupportedRegionError
from flawline.utils.limits import MAX_PIXELS

_EMPTY_BOX = (0.0, 0.0, 0.0, 0.0)
_RGBA_CHANNELS = 4


def bound_coco_rle(segmentation: dict[str, Any]) -> Corners:
    """Return the bounding box in pixels of COCO's run-length `segmentation`, compressed or not."""
    from faster_coco_eval.core import mask as coco_mask  # slow to import, and few data sets need it

    height, width = map(int, segmentation["size"])
    _check_mask_size(width, height)
    counts = segmentation["counts"]
    if isinstance(counts, list):
        if sum(counts) != width * height or min(counts) < 0:
            raise UnsupportedRegionError(f"has run lengths that do not fill {width}×{height}. Export it again.")
        encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    elif isinstance(counts, str) and counts and all("0" <= character <= "o" for character in counts):
        encoded = {"size": [height, width], "counts": counts}
    else:
        raise UnsupportedRegionError("has run lengths in an unknown encoding. Export it again.")
    x, y, box_width, box_height = coco_mask.toBbox(encoded).tolist()
    if x + box_width > width or y + box_height > height:
        raise UnsupportedRegionError(f"has run lengths that exceed {width}×{height}. Export it again.")
    return x, y, x + box_width, y + box_height


def bound_brush_rle(rle: list[int], width: int, height: int) -> Corners:
    """Return the bounding box in pixels of a Label Studio brush region on an image of `width` by `height`.

    `rle` holds the bytes of a bit stream that encodes RGBA values. Its header has the value count (32 bits), the bits
    in a value (5) and four sizes of run-length field (4 each). Each run has a repeat flag (1), the index of its
    length field's size (2), its length, and then one repeated value or one value for each position.
    """
    _check_mask_size(width, height)
    stream = io.StringIO("".join(f"{byte:08b}" for byte in bytes(list(rle))))

    def read_integer(bit_count: int) -> int:
        """Read an unsigned integer of `bit_count` bits from the stream."""
        bits = stream.read(bit_count)
        if len(bits) < bit_count:
            raise UnsupportedRegionError("is a brush region whose run lengths are truncated. Export it again.")
        return int(bits, 2)

    value_count = read_integer(32)
    if value_count != width * height * _RGBA_CHANNELS:
        raise UnsupportedRegionError(f"is a brush region of another size than {width}×{height}. Export it again.")
    value_bits = read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    opaque = np.zeros(width * height, bool)
    start = 0
    while start < value_count:
        is_repeated = read_integer(1)
        end = start + 1 + read_integer(length_bits[read_integer(2)])
        if not is_repeated:
            for index in range(start, end):
                if read_integer(value_bits) and index % _RGBA_CHANNELS == _RGBA_CHANNELS - 1:
                    opaque[index // _RGBA_CHANNELS] = True
        elif read_integer(value_bits):
            opaque[start // _RGBA_CHANNELS : end // _RGBA_CHANNELS] = True
        start = end
    return Image.fromarray(opaque.reshape(height, width)).getbbox() or _EMPTY_BOX


def bound_bitmask(data_url: str) -> Corners:
    """Return the bounding box of the opaque pixels of the PNG in `data_url`, in fractions of that image's size."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data_url.rpartition(",")[2])), formats=["PNG"])
        _check_mask_size(*image.size)
        if not image.has_transparency_data:
            raise UnsupportedRegionError("is a bitmask without a transparent background. Export it again.")
        x1, y1, x2, y2 = image.convert("RGBA").getchannel("A").getbbox() or _EMPTY_BOX
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnsupportedRegionError("is a bitmask that is not a valid PNG image. Export it again.") from error
    return x1 / image.width, y1 / image.height, x2 / image.width, y2 / image.height


def _check_mask_size(width: int, height: int) -> None:
    """Raise unless a mask of `width` by `height` has between 1 and `MAX_PIXELS` pixels."""
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise UnsupportedRegionError(f"is a mask of {width}×{height}, outside the limit of 1 to {MAX_PIXELS:,} pixels.")
