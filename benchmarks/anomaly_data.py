"""The image lists of `versus_anomalib.py`, and the data sets that it builds from them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

GOOD_CLASS = "MT_Free"


def list_tiles(data_root: Path, split: str, class_pattern: str = "MT_*") -> list[Path]:
    """Return magnetic-tile's images in `split` of the classes `class_pattern`, with each tile's exposures adjacent."""
    paths = (data_root / "magnetic-tile" / split).glob(f"{class_pattern}/Imgs/*.jpg")
    return sorted(paths, key=lambda path: (path.parts[-3], int(path.stem.rpartition("_")[2]), path.name))


def is_defective(path: Path) -> bool:
    """Return whether the image `path`, of magnetic-tile or kolektor-sdd, shows a defective part."""
    if path.parent.name == "Imgs":
        return path.parts[-3] != GOOD_CLASS
    return bool(cv2.imread(str(path.with_name(f"{path.stem}_label.png")), cv2.IMREAD_GRAYSCALE).any())


def list_split(data_root: Path, set_name: str) -> tuple[list[Path], list[Path]]:
    """Return the good training images and the val images of `set_name`. kolektor-sdd's val is every third item."""
    if set_name == "magnetic-tile":
        return list_tiles(data_root, "train", GOOD_CLASS), list_tiles(data_root, "val")
    val_items = sorted((data_root / set_name).iterdir())[2::3]
    paths = sorted((data_root / set_name).glob("*/*.jpg"))
    train_paths = [path for path in paths if path.parent not in val_items and not is_defective(path)]
    return train_paths, [path for path in paths if path.parent in val_items]


def copy_images(paths: Sequence[Path], source_root: Path, output_directory: Path, with_masks: bool = False) -> Path:
    """Copy `paths` into `output_directory`, as they lie under `source_root`, and return that directory.

    `with_masks` copies magnetic-tile's masks too.
    """
    for path in paths:
        for source in (path, path.with_suffix(".png")) if with_masks else (path,):
            destination = output_directory / source.relative_to(source_root)
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
    return output_directory


def build_held_out_set(data_root: Path, class_name: str, output_directory: Path) -> tuple[list[Path], list[Path]]:
    """Write magnetic-tile without `class_name` and without half of val's good tiles to `output_directory`.

    Return what was left out: the images of the class, and the good images.
    """
    class_paths = list_tiles(data_root, "train", class_name) + list_tiles(data_root, "val", class_name)
    good_paths = list_tiles(data_root, "val", GOOD_CLASS)
    good_paths = good_paths[len(good_paths) // 2 :]
    excluded_paths = {*class_paths, *good_paths}
    paths = [path for split in ("train", "val") for path in list_tiles(data_root, split) if path not in excluded_paths]
    copy_images(paths, data_root / "magnetic-tile", output_directory, with_masks=True)
    return class_paths, good_paths


def build_few_defects_set(data_root: Path, defect_count: int, seed: int, output_directory: Path) -> Path:
    """Write 200 good and `defect_count` defective training tiles, with their masks, to `output_directory`.

    For one `seed`, the good tiles are the same and a larger `defect_count` only adds defects.
    """
    paths = list_tiles(data_root, "train")
    paths = [paths[index] for index in np.random.default_rng(seed).permutation(len(paths))]
    source_root = data_root / "magnetic-tile/train"
    good_paths = [path for path in paths if not is_defective(path)][:200]
    defective_paths = [path for path in paths if is_defective(path)][:defect_count]
    return copy_images(good_paths + defective_paths, source_root, output_directory, with_masks=defect_count > 0)


def write_synthetic_variants(paths: Sequence[Path], variant_count: int, output_directory: Path) -> Path:
    """Write `variant_count` randomly cropped and flipped variants of each of `paths` to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for path in paths:
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        for index in range(variant_count):
            top, left = generator.integers(0, np.array(image.shape) // 10)
            variant = cv2.flip(image[top:, left:], int(generator.integers(-1, 2)))
            cv2.imwrite(str(output_directory / f"{path.stem}_{index}.jpg"), variant)
    return output_directory
