"""Training augmentation. A defect that stays visible keeps its label, however thin it is.

Points and sizes are arrays of x and y, in pixels.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flawline.data.dataset import Sample
from flawline.imaging.boxes import get_box_sizes
from flawline.imaging.images import read_image
from flawline.imaging.preprocess import PAD_VALUE, compute_scaled_size, convert_and_resize
from flawline.models.config import ModelConfig
from flawline.train.settings import AugmentationSettings

_CACHE_BYTES = 1 << 30
_DEFECT_CROP_PROBABILITY = 0.85  # for a defective image; its other crops are at random positions
# Of the random crops, this fraction takes the highest-variance of several positions, because edges, seams and
# fixtures cause the false positives.
_HARD_NEGATIVE_PROBABILITY = 0.5
_HARD_NEGATIVE_CANDIDATES = 6
_WEAK_STRENGTH = 0.25  # multiplies scale and lighting changes, under weak augmentation
_MOSAIC_QUADRANTS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # right of the centre, below it
_GREY_LEVELS = np.arange(256, dtype=np.float32)


class SampleKey(NamedTuple):
    """Identifies an augmented image. Equal keys give equal pixels, so a resumed run sees the same data."""

    index: int  # type: ignore[assignment]
    epoch: int
    weak_augmentation: bool


class TrainingSample(NamedTuple):
    """An image and its targets."""

    pixels: np.ndarray  # uint8 (height, width, channels)
    targets: np.ndarray  # rows of x1, y1, x2, y2, class


class AugmentedDataset:
    """Maps a `SampleKey` to an augmented image of the training size.

    For a tiled or cropped model it returns crops: most around a defect, and the rest from anywhere in the image.
    """

    def __init__(
        self, samples: Sequence[Sample], config: ModelConfig, settings: AugmentationSettings, seed: int
    ) -> None:
        """Augment `samples` for the model `config`, as `settings` specify, with randomness from `seed`."""
        self._samples = samples
        self._spec = config.input
        self._settings = settings
        self._seed = seed
        self._uses_crops = config.trains_on_crops
        self._canvas_shape = (*config.training_size, config.input.channels)
        self._class_ids = {name: index for index, name in enumerate(config.classes)}
        self._cache: dict[int, TrainingSample] = {}
        self.cache_free_bytes = _CACHE_BYTES

    def __len__(self) -> int:
        """Return the number of source images."""
        return len(self._samples)

    def __getitem__(self, key: SampleKey) -> TrainingSample:
        """Return the augmented image for `key`."""
        rng = np.random.default_rng([self._seed, key.epoch, key.index])
        augmented = self._compose_image(key.index, key.weak_augmentation, rng)
        if key.weak_augmentation or not self._settings.mixup or rng.random() >= self._settings.mixup:
            return augmented
        other = self._compose_image(int(rng.integers(len(self))), False, rng)
        weight = rng.uniform(0.35, 0.65)
        pixels = cv2.addWeighted(augmented.pixels, weight, other.pixels, 1 - weight, 0).reshape(self._canvas_shape)
        return TrainingSample(pixels, np.concatenate([augmented.targets, other.targets]))

    def get_sampling_weights(self) -> np.ndarray:
        """Return each image's expected count in an epoch, which `class_balance` raises for rare classes."""
        counts = Counter(label for sample in self._samples for label in set(sample.labels))
        median = np.median(list(counts.values()))
        rarities = [max((median / counts[label] for label in sample.labels), default=1.0) for sample in self._samples]
        weights = np.array(rarities) ** self._settings.class_balance
        return weights / weights.mean()

    def _compose_image(self, index: int, weak_augmentation: bool, rng: np.random.Generator) -> TrainingSample:
        """Return the image at `index` on a canvas of the training size, alone or in a mosaic."""
        canvas = np.full(self._canvas_shape, PAD_VALUE, np.uint8)
        top_left = np.full(2, 0 if self._uses_crops else self._spec.border)
        bottom_right = self._canvas_shape[1::-1] - top_left
        inner_size = bottom_right - top_left
        if weak_augmentation or rng.random() >= self._settings.mosaic:
            tile = self._transform_image(index, rng, _WEAK_STRENGTH if weak_augmentation else 1.0, inner_size)
            shift = np.zeros(2)
            if not (weak_augmentation or self._uses_crops):
                shift = self._settings.shift * rng.uniform(-1, 1, 2) * inner_size
            corner = (top_left + bottom_right - tile.pixels.shape[1::-1]) / 2 + shift
            return TrainingSample(canvas, _paste_tile(canvas, tile, corner.astype(int), top_left, bottom_right))

        centre = (top_left + rng.uniform(0.25, 0.75, 2) * inner_size).astype(int)
        targets = []
        indices = rng.permutation([index, *rng.integers(len(self), size=3)])
        for tile_index, is_past_centre in zip(indices, _MOSAIC_QUADRANTS, strict=True):
            start = np.where(is_past_centre, centre, top_left)
            end = np.where(is_past_centre, bottom_right, centre)
            tile = self._transform_image(int(tile_index), rng, 1.0, end - start)
            corner = start + rng.random(2) * (end - start - tile.pixels.shape[1::-1])
            targets.append(_paste_tile(canvas, tile, corner.astype(int), start, end))
        return TrainingSample(canvas, np.concatenate(targets))

    def _transform_image(
        self, index: int, rng: np.random.Generator, strength: float, region_size: np.ndarray
    ) -> TrainingSample:
        """Return the image at `index` with random scale, flips and lighting, drawn from `rng` at `strength` (0 to 1).

        When training on crops, return a crop that fills `region_size`.
        """
        settings = self._settings
        pixels, targets = self._load_sample(index)
        zoom, stretch, brightness, contrast = strength * rng.uniform(-1, 1, 4)
        factors = settings.zoom**zoom * settings.stretch ** (np.array([stretch, -stretch]) / 2)
        if self._uses_crops:
            pixels, targets = _sample_crop(
                TrainingSample(pixels, targets), np.ceil(region_size / factors).astype(int) + 1, rng
            )
        source_size = np.array(pixels.shape[1::-1])
        size = np.maximum(source_size * factors, 1).round().astype(int)
        # Bilinear interpolation would make training images blurrier than deployed frames, which hurts texture classes.
        pixels = convert_and_resize(pixels, self._spec, tuple(size.tolist()), cv2.INTER_CUBIC)
        targets = targets * np.array([*size / source_size, *size / source_size, 1], np.float32)
        for axis, probability in enumerate((settings.flip_horizontal, settings.flip_vertical)):
            if rng.random() < probability:
                pixels = cv2.flip(pixels, 1 - axis)
                targets[:, [axis, axis + 2]] = size[axis] - targets[:, [axis + 2, axis]]
        mean = float(pixels[::8, ::8].mean())
        lookup_table = ((_GREY_LEVELS - mean) * (1 + settings.contrast * contrast) + mean) * (
            1 + settings.brightness * brightness
        )
        return TrainingSample(cv2.LUT(pixels, lookup_table.clip(0, 255).round().astype(np.uint8)), targets)

    def _load_sample(self, index: int) -> TrainingSample:
        """Return the image at `index` and its targets at the model's scale, cached while there is room."""
        if index in self._cache:
            return self._cache[index]
        sample = self._samples[index]
        size = compute_scaled_size(self._spec, sample.height, sample.width)
        class_ids = [self._class_ids[label] for label in sample.labels]
        boxes = sample.boxes * np.tile(np.divide(size, (sample.width, sample.height)), 2)
        targets = np.column_stack([boxes, class_ids]).astype(np.float32)
        augmented = TrainingSample(convert_and_resize(read_image(sample.path), self._spec, size), targets)
        if augmented.pixels.nbytes <= self.cache_free_bytes:
            self._cache[index] = augmented
            self.cache_free_bytes -= augmented.pixels.nbytes
        return augmented


def _sample_crop(image: TrainingSample, size: np.ndarray, rng: np.random.Generator) -> TrainingSample:
    """Return a crop of `image`, at most `size` large, at a position drawn from `rng`."""
    image_size = np.array(image.pixels.shape[1::-1])
    size = np.minimum(size, image_size)
    min_corner = np.zeros(2)
    max_corner = image_size - size

    def get_crop(corner: np.ndarray) -> np.ndarray:
        """Return the pixels of the crop whose top left is at `corner`."""
        return image.pixels[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]]

    if len(image.targets) and rng.random() < _DEFECT_CROP_PROBABILITY:
        box = image.targets[rng.integers(len(image.targets))]
        # The crop contains the box if it is large enough, and otherwise lies within the box.
        min_corner, max_corner = np.sort([box[:2], box[2:4] - size], axis=0).clip(0, max_corner)
    elif rng.random() < _HARD_NEGATIVE_PROBABILITY:
        positions = rng.uniform(min_corner, max_corner, (_HARD_NEGATIVE_CANDIDATES, 2)).astype(int)
        min_corner = max(
            positions, key=lambda position: cv2.resize(get_crop(position), (8, 8), None, 0, 0, cv2.INTER_AREA).std()
        )
        max_corner = min_corner
    corner = rng.uniform(min_corner, max_corner).round().astype(int)
    return TrainingSample(get_crop(corner), _clip_targets(image.targets, -corner, np.zeros(2), size))


def _paste_tile(
    canvas: np.ndarray, tile: TrainingSample, corner: np.ndarray, top_left: np.ndarray, bottom_right: np.ndarray
) -> np.ndarray:
    """Draw `tile` at `corner` on `canvas`, clipped to `top_left` and `bottom_right`, and return its visible targets."""
    top_left = np.maximum(top_left, corner)
    bottom_right = np.minimum(bottom_right, corner + tile.pixels.shape[1::-1])
    if (bottom_right <= top_left).any():
        return tile.targets[:0]
    left, top = top_left - corner
    right, bottom = bottom_right - corner
    canvas[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]] = np.atleast_3d(
        tile.pixels[top:bottom, left:right]
    )
    return _clip_targets(tile.targets, corner, top_left, bottom_right)


def _clip_targets(targets: np.ndarray, shift: np.ndarray, top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
    """Return `targets` moved by `shift` and clipped to `top_left` and `bottom_right`, without those that vanish."""
    clipped = targets.copy()
    clipped[:, :4] = (targets[:, :4] + np.tile(shift, 2)).clip(np.tile(top_left, 2), np.tile(bottom_right, 2))
    # The limit scales with the box's thickness, so a sliver of a wide box is dropped and a thin scratch is kept.
    min_thickness = np.minimum(0.25 * get_box_sizes(targets[:, :4]).min(axis=1), 8)
    return clipped[get_box_sizes(clipped[:, :4]).min(axis=1) > min_thickness]
