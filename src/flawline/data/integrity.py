"""Decodes every image to find what labels cannot show: damaged files, copies and mixed bit depths."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flawline.data.class_names import find_suspect_names
from flawline.data.dataset import Dataset, DatasetIssue, Sample
from flawline.data.duplicates import (
    compute_texture_descriptor,
    find_connected_components,
    find_near_duplicates,
    pair_equal_keys,
)
from flawline.imaging.boxes import compute_iou_matrix
from flawline.imaging.images import decode_image
from flawline.utils.errors import FlawlineError
from flawline.utils.files import compute_hash, read_bytes
from flawline.utils.progress import show_progress
from flawline.utils.system_info import get_thread_count

MIXED_BIT_DEPTHS = "mixed bit depths"
_CONFLICTING_COPY = "copy with other labels"
_MAX_COPIES = 16  # a larger group of similar images is one scene, as when a fixed camera sees smooth parts
_SAME_DEFECT_IOU = 0.5


class _Signature(NamedTuple):
    """What the checks keep of one decoded image. `texture` is from `compute_texture_descriptor`."""

    file_hash: str
    texture: np.ndarray
    bit_depth: int


def check_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` without its damaged images, with copies marked, and with the problems found added."""
    paths = [sample.path for sample in dataset.samples] + dataset.unlabelled_paths
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        results = dict(zip(show_progress(paths, "Checking images"), pool.map(_compute_signature, paths), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every image
    box_counts = {sample.path: len(sample.labels) for sample in dataset.samples}
    issues = [
        DatasetIssue("damaged image", str(path), str(result), box_counts.get(path, 0))
        for path, result in results.items()
        if isinstance(result, FlawlineError)
    ]
    signatures = {
        sample: result for sample in dataset.samples if isinstance(result := results[sample.path], _Signature)
    }
    name_by_depth = {signature.bit_depth: sample.name for sample, signature in signatures.items()}
    if len(name_by_depth) > 1:
        examples = " and ".join(f"{name} has {bit_depth} bits" for bit_depth, name in name_by_depth.items())
        issues.append(
            DatasetIssue(MIXED_BIT_DEPTHS, str(dataset.source), f"{examples}. Save all images with one depth.")
        )
    samples = _mark_copies(signatures, issues) if signatures else []
    used = {label for sample in samples for label in sample.labels}
    checked = replace(dataset, samples=samples, classes=[name for name in dataset.classes if name in used])
    return replace(checked, issues=dataset.issues + issues + find_suspect_names(checked))


def _compute_signature(path: Path) -> _Signature | FlawlineError:
    """Return the signature of the image at `path`, or the error that makes it unusable."""
    try:
        content = read_bytes(path)
        image = decode_image(content, path)
    except FlawlineError as error:
        return FlawlineError(str(error))  # without the traceback, which holds the file's bytes
    if image.dtype not in (np.uint8, np.uint16):
        return FlawlineError(f"{path} has {image.dtype} pixels. Save it with 8 or 16 bits, unsigned.")
    return _Signature(compute_hash(content), compute_texture_descriptor(image), 8 * image.itemsize)


def _mark_copies(signatures: dict[Sample, _Signature], issues: list[DatasetIssue]) -> list[Sample]:
    """Return the samples with `canonical_name` and `cached_hash` set, except good copies of a defective file."""
    samples = list(signatures)
    hashes = [signature.file_hash for signature in signatures.values()]
    defective = {file_hash: sample for sample, file_hash in zip(samples, hashes, strict=True) if sample.is_defective}
    marked = []
    for sample, file_hash, index in zip(samples, hashes, _find_originals(signatures, issues), strict=True):
        if not sample.is_defective and file_hash in defective:
            message = f"It counts as a good part, yet is the same file as {defective[file_hash].name}. It is left out."
            issues.append(DatasetIssue(_CONFLICTING_COPY, str(sample.path), message))
            continue
        original = samples[index]
        marked.append(replace(sample, cached_hash=file_hash, canonical_name=original.name))
        if original is not sample:
            issues.append(_report_copy(sample, original, is_identical=file_hash == hashes[index]))
    return marked


def _find_originals(signatures: dict[Sample, _Signature], issues: list[DatasetIssue]) -> list[int]:
    """Return for each sample in `signatures` the index of the first sample of which it is a copy.

    Large groups of similar images are reported in `issues`.
    """
    samples = list(signatures)
    hashes = [signature.file_hash for signature in signatures.values()]
    similar_pairs = list(find_near_duplicates(np.stack([signature.texture for signature in signatures.values()])))
    groups = find_connected_components(len(samples), similar_pairs)
    file_counts = Counter(group for group, _ in set(zip(groups, hashes, strict=True)))
    for group, count in file_counts.items():
        if count > _MAX_COPIES:
            message = f"{count} images look like this one. Only those with the same defect are taken for copies."
            issues.append(DatasetIssue("look-alike images", str(samples[group].path), message))
    small_groups = [group if file_counts[group] <= _MAX_COPIES else None for group in groups]
    same_defect_pairs = [
        (first, second)
        for first, second in similar_pairs
        if compute_iou_matrix(samples[first].boxes, samples[second].boxes).max(initial=0) > _SAME_DEFECT_IOU
    ]
    return find_connected_components(
        len(samples), pair_equal_keys(small_groups) + pair_equal_keys(hashes) + same_defect_pairs
    )


def _report_copy(sample: Sample, original: Sample, is_identical: bool) -> DatasetIssue:
    """Return the issue for `sample`, a copy of `original`. `is_identical` says whether the files are equal."""
    kind = "duplicate" if is_identical else "near-duplicate"
    message = f"It is a copy of {original.name}"
    if sample.split and original.split and sample.split != original.split:
        kind += " across splits"
        message += f", but in {sample.split} and not {original.split}"
    if sorted(sample.labels) != sorted(original.labels):
        kind = _CONFLICTING_COPY
        message += f". It has {_describe_labels(sample)}; the other has {_describe_labels(original)}"
    return DatasetIssue(kind, str(sample.path), f"{message}.")


def _describe_labels(sample: Sample) -> str:
    """Return the box count of each class in `sample` as text."""
    return ", ".join(f"{count} {label}" for label, count in sorted(Counter(sample.labels).items())) or "no defect"
