"""Runs in Anomalib's environment: fits its PatchCore once, and exports it.

Standard input is a JSON object with `train_images` (good parts) and `cache_directory`. Standard output is a JSON object
with the exported model's path for each back end.
"""

# ruff: noqa: E402 (telemetry is disabled before the runtimes are imported)

import contextlib
import hashlib
import json
import os
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

# Both runtimes read these settings when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import numpy as np
import openvino
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore
from anomalib.models.components import KCenterGreedy

BACKBONE = "wide_resnet50_2.racm_in1k"
INPUT_SIZE = (256, 256)
CORESET_RATIO = 0.01
SEED = 0
CANDIDATE_COUNT = 4096
CHUNK_ROWS = 16384


def select_coreset_indices(sampler: KCenterGreedy) -> list[int]:
    """Return what `sampler.select_coreset_idxs` returns, up to rounding, in far fewer passes over the features.

    A point's distance to its nearest centre only decreases. So the greedy loop can run on the CANDIDATE_COUNT farthest
    points until none of them is farther than the others were; one matrix product then updates all the distances.
    """
    sampler.model.fit(sampler.embedding)
    features = sampler.model.transform(sampler.embedding)
    features -= features.mean(0)  # reduces the cancellation in |x|² - 2 x·c + |c|²
    squared_norms = features.norm(dim=1).square()
    squared_distances = torch.full_like(squared_norms, torch.inf)
    new_indices = [int(torch.randint(high=len(features), size=(1,)))]
    selected_indices = list(new_indices)
    while len(selected_indices) < sampler.coreset_size:
        centres = features[new_indices]
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            nearest = torch.addmm(squared_norms[new_indices], features[rows], centres.T, alpha=-2).amin(1)
            squared_distances[rows] = torch.minimum(squared_distances[rows], nearest + squared_norms[rows])
        squared_distances[new_indices] = -torch.inf

        candidate_distances, candidate_indices = squared_distances.topk(min(CANDIDATE_COUNT, len(features)))
        cutoff = float(candidate_distances[-1])
        candidates = features[candidate_indices]
        candidate_norms = squared_norms[candidate_indices]
        new_indices = []
        while len(selected_indices) < sampler.coreset_size and candidate_distances.max() >= cutoff:
            farthest = int(candidate_distances.argmax())
            new_indices.append(int(candidate_indices[farthest]))
            selected_indices.append(new_indices[-1])
            to_centre = candidate_norms - 2 * (candidates @ candidates[farthest]) + candidate_norms[farthest]
            candidate_distances = torch.minimum(candidate_distances, to_centre)
            candidate_distances[farthest] = -torch.inf
    return selected_indices


def compute_cache_key(train_images: list[str]) -> str:
    """Return a digest of Anomalib's version, the settings and the contents of `train_images`."""
    digest = hashlib.sha256(repr((metadata.version("anomalib"), BACKBONE, INPUT_SIZE, CORESET_RATIO, SEED)).encode())
    for path in sorted(train_images):
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]


def build_model() -> Patchcore:
    """Return an unfitted PatchCore. It has no post-processor, whose clipped normalisation would tie scores."""
    return Patchcore(
        backbone=BACKBONE,
        coreset_sampling_ratio=CORESET_RATIO,
        pre_processor=Patchcore.configure_pre_processor(INPUT_SIZE),
        post_processor=False,
        evaluator=False,
        visualizer=False,
    )


def fit_memory_bank(model: Patchcore, train_images: list[str], bank_path: Path) -> None:
    """Fit `model` to `train_images`, and save its memory bank to `bank_path`."""
    torch.manual_seed(SEED)
    np.random.seed(SEED)  # noqa: NPY002 (scikit-learn's sampler in the random projection uses the global generator)
    model.model.train()
    model.model.feature_extractor.eval()
    with torch.no_grad():
        for path in sorted(train_images):
            model.model(model.pre_processor.transform(read_image(path, as_tensor=True))[None])
        with mock.patch.object(KCenterGreedy, "select_coreset_idxs", select_coreset_indices):
            model.fit()
    partial_path = bank_path.with_suffix(".partial")
    torch.save({"memory_bank": model.model.memory_bank}, partial_path)
    partial_path.replace(bank_path)


def prepare_exports(train_images: list[str], cache_directory: Path) -> dict[str, str]:
    """Return the exported model's path by back end. Fit and export only what `cache_directory` lacks."""
    model_directory = cache_directory / compute_cache_key(train_images)
    manifest_path = model_directory / "manifest.json"
    if not manifest_path.exists():
        model_directory.mkdir(parents=True, exist_ok=True)
        model = build_model()
        bank_path = model_directory / "memory_bank.pt"
        if not bank_path.exists():
            fit_memory_bank(model, train_images, bank_path)
        checkpoint = torch.load(bank_path)
        model.model.memory_bank = checkpoint["memory_bank"]
        onnx_path = model.eval().to_onnx(model_directory, input_size=INPUT_SIZE)
        openvino_path = model_directory / "model.xml"
        openvino.save_model(openvino.convert_model(onnx_path), openvino_path, compress_to_fp16=False)
        files = {"onnxruntime": str(onnx_path.relative_to(model_directory)), "openvino": openvino_path.name}
        manifest_path.write_text(json.dumps({"files": files}))
    manifest = json.loads(manifest_path.read_text())
    return {backend: str(model_directory / name) for backend, name in manifest["files"].items()}


def main() -> None:
    """Run the job on standard input."""
    job = json.load(sys.stdin)
    with contextlib.redirect_stdout(sys.stderr):
        model_paths = prepare_exports(job["train_images"], Path(job["cache_directory"]))
    print(json.dumps(model_paths))


if __name__ == "__main__":
    main()
