"""Finds copies of an image that were resized, compressed, brightened, flipped or rotated by quarter turns.

Frames from one camera share their lighting and fixtures, so the comparison uses the fine texture of the surface.
"""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

_FINE_SIZE = 64
_COARSE_SIZE = 16
_NOISE_FLOOR = 0.25  # in grey levels; lower contrast is noise, not texture
_MIN_COSINE_SIMILARITY = 0.88
_MAX_BRIGHTNESS_DIFFERENCE = 10  # half a standard deviation of the image's brightness
_PERMUTATION_COUNT = 16
_NEIGHBOUR_COUNT = 2  # on each side, in each sort order
_MAX_HAMMING_DISTANCE = 64
_MAX_CANDIDATES = 4  # for each image
_BIT_COUNTS = np.array([value.bit_count() for value in range(1 << 16)], np.uint8)


def compute_texture_descriptor(image: np.ndarray) -> np.ndarray:
    """Return an int8 vector for the grey or BGR `image`: 64×64 contrast, 16×16 contrast and 16×16 brightness."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image
    fine = cv2.resize(grey.astype(np.float32), (_FINE_SIZE, _FINE_SIZE), interpolation=cv2.INTER_AREA)
    rows = []
    for thumbnail in (fine, cv2.resize(fine, (_COARSE_SIZE, _COARSE_SIZE), interpolation=cv2.INTER_AREA)):
        high_pass = thumbnail - cv2.blur(thumbnail, (3, 3))
        rows.append(
            (40 * high_pass / (np.sqrt(cv2.blur(high_pass * high_pass, (3, 3)).clip(0)) + _NOISE_FLOOR)).ravel()
        )
    rows.append((20 * (thumbnail - thumbnail.mean()) / (thumbnail.std() + 4 * _NOISE_FLOOR)).ravel())
    return np.concatenate(rows).round().clip(-127, 127).astype(np.int8)


def _reorient_images(images: np.ndarray, orientation: int) -> np.ndarray:
    """Return the square `images` (..., n, n) flipped and transposed as the three bits of `orientation` select."""
    images = images[..., :: -1 if orientation & 1 else 1, :: -1 if orientation & 2 else 1]
    return images.swapaxes(-1, -2) if orientation & 4 else images


def find_near_duplicates(descriptors: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of copies among `descriptors`, one row of `compute_texture_descriptor` for each image."""
    fine = descriptors[:, : _FINE_SIZE**2].reshape(-1, _FINE_SIZE, _FINE_SIZE)
    coarse, brightness = descriptors[:, _FINE_SIZE**2 :].reshape(-1, 2, _COARSE_SIZE, _COARSE_SIZE).swapaxes(0, 1)
    for first, second, orientation in _find_candidate_pairs(coarse).tolist():
        if (
            np.abs(brightness[first].astype(int) - _reorient_images(brightness[second], orientation)).max()
            > _MAX_BRIGHTNESS_DIFFERENCE
        ):
            continue  # the same scene with a local change, such as another defect
        first_texture = fine[first].ravel().astype(np.float32)
        second_texture = _reorient_images(fine[second], orientation).ravel().astype(np.float32)
        if first_texture @ second_texture > _MIN_COSINE_SIMILARITY * np.sqrt(
            (first_texture @ first_texture) * (second_texture @ second_texture)
        ):
            yield first, second


def _find_candidate_pairs(coarse: np.ndarray) -> np.ndarray:
    """Return (m, 3) rows of an image index, the index of a similar image, and the orientation of that one.

    `coarse` is the (n, 16, 16) contrast. Sorting by its signs, under several random permutations, makes copies adjacent
    in O(n log n).
    """
    count = len(coarse)
    rng = np.random.default_rng(0)
    signs = np.concatenate([_reorient_images(coarse > 0, orientation).reshape(count, -1) for orientation in range(8)])
    words = np.packbits(signs, axis=1).view(np.uint16)
    candidates = []
    for _ in range(_PERMUTATION_COUNT):
        keys = np.packbits(signs.take(rng.permutation(signs.shape[1])[:64], axis=1), axis=1)
        order = keys.view(">u8")[:, 0].argsort(kind="stable")
        for step in (*range(-_NEIGHBOUR_COUNT, 0), *range(1, _NEIGHBOUR_COUNT + 1)):
            untransformed = np.flatnonzero(order < count)
            first = order[untransformed]
            other = order[(untransformed + step) % len(order)]
            distances = _BIT_COUNTS[words[first] ^ words[other]].sum(axis=1, dtype=int)
            rows = np.column_stack([first, distances, other % count, other // count])
            candidates.append(rows[(distances <= _MAX_HAMMING_DISTANCE) & (first != other % count)])
    rows = np.unique(np.concatenate(candidates), axis=0)
    rank = np.arange(len(rows)) - np.searchsorted(rows[:, 0], rows[:, 0])
    return rows[rank < _MAX_CANDIDATES][:, [0, 2, 3]]


def find_connected_components(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return for each of `count` items the lowest index that a chain of `pairs` connects it to."""
    parents = list(range(count))

    def find_root(item: int) -> int:
        """Return the root of `item`, and halve the path to it."""
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for pair in pairs:
        low, high = sorted(map(find_root, pair))
        parents[high] = low
    return list(map(find_root, range(count)))


def pair_equal_keys(keys: Sequence[object]) -> list[tuple[int, int]]:
    """Return index pairs that connect the items with equal `keys`. A key of None equals no other."""
    first_indices: dict[object, int] = {}
    return [(first_indices.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
