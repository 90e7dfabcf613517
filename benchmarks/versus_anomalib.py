"""Measures Flawline's anomaly detection beside Anomalib's PatchCore.

    python benchmarks/versus_anomalib.py DATA_ROOT [--rows auroc latency …] [--sets magnetic-tile …]

DATA_ROOT holds `magnetic-tile` and `kolektor-sdd`. Fits, exports and scores are kept in `--work`, so an interrupted
command resumes. Delete that directory's `flawline` to measure changed code. Timings are always repeated.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import anomaly_data
import cv2
import numpy as np
from anomalib_baseline import fit_baseline, load_scorer
from interleaved_timing import SETTLE_DELAY_SECONDS

from flawline import Detector
from flawline.artifacts.model_file import ModelFile
from flawline.imaging.anomaly import ANOMALY_CLASS
from flawline.imaging.postprocess import SCORING_THRESHOLD
from flawline.inference.backends.registry import choose_model_file, get_cpu_backend
from flawline.utils.files import compute_hash, write_atomically
from flawline.utils.progress import show_progress
from flawline.utils.statistics import subsample_evenly
from flawline.utils.system_info import describe_cpu

SET_NAMES = ("magnetic-tile", "kolektor-sdd")
HELD_OUT_CLASSES = ("MT_Blowhole", "MT_Break", "MT_Crack")
DEFECT_COUNTS = (0, 3, 10, 30)
_STDOUT_TO_STDERR = [(os.POSIX_SPAWN_DUP2, 2, 1)]


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON value at `path`. If there is none, store the result of `compute` there first."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


def compute_auroc(scores: Sequence[float], paths: Sequence[Path]) -> float:
    """Return the image AUROC, in percent, of the `scores` of `paths`."""
    is_defective = np.array([anomaly_data.is_defective(path) for path in paths])
    differences = np.array(scores)[is_defective, None] - np.array(scores)[~is_defective]
    return 50 + 50 * float(np.sign(differences).mean())


def format_fraction(flags: Sequence[bool]) -> str:
    """Return the count and the percentage of true `flags`."""
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.1%})"


def measure_latencies(
    functions: dict[str, Callable[[np.ndarray], Any]], paths: Sequence[Path], round_count: int
) -> dict[str, float]:
    """Return the median milliseconds of each of `functions` on the decoded `paths`, over interleaved rounds."""
    frames = [cv2.imread(str(path)) for path in paths]
    latencies: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            time.sleep(SETTLE_DELAY_SECONDS)
            function(frames[0])  # warms the caches and the thread pool
            for frame in frames:
                start = time.perf_counter()
                function(frame)
                latencies[name].append(1000 * (time.perf_counter() - start))
    return {name: float(np.median(values)) for name, values in latencies.items()}


def run_training(data_directory: Path, run_directory: Path) -> dict[str, float]:
    """Run `flawline train` with its defaults, and return its wall and CPU seconds and its peak memory in MB."""
    shutil.rmtree(run_directory, ignore_errors=True)
    start = time.perf_counter()
    command = [sys.executable, "-m", "flawline", "train", str(data_directory), "--out", str(run_directory)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=_STDOUT_TO_STDERR), 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
    }


def format_usage(usage: dict[str, float]) -> str:
    """Return the result of `run_training` as text."""
    return f"{usage['seconds']:.0f} s ({usage['cpu_seconds']:.0f} s of CPU), peak memory {usage['peak_mb']:.0f} MB"


def export_run(run_directory: Path, **options: Any) -> dict[str, Any]:
    """Return the result of exporting `run_directory` with `options`, even if the model is unfit for a line."""
    from flawline.export.stage import UnfitModelError, export

    try:
        return export(run_directory, **options)
    except UnfitModelError as error:
        return error.result


def inspect_images(model_path: Path, image_paths: Sequence[Path], cache_directory: Path) -> list[dict[str, Any]]:
    """Return the `score` and the `labels` that `model_path` gives each of `image_paths`, cached by their hashes."""

    def compute_results() -> list[dict[str, Any]]:
        detector = Detector(model_path)
        results = []
        for path in show_progress(image_paths, model_path.name):
            if detector.info.task == "anomaly":
                detections = detector(path)
                score = detections.anomaly_score
            else:
                detections = detector(path, SCORING_THRESHOLD)
                ratios = detections.scores / np.array(detector.thresholds)[detections.class_ids]
                score = ratios.max(initial=0)
                detections = detections[ratios >= 1]
            results.append({"score": float(score), "labels": sorted(set(detections.labels))})
        return results

    key = compute_hash(model_path.read_bytes() + repr(image_paths).encode())
    return load_or_compute(cache_directory / f"{key}.json", compute_results)


class Benchmark:
    """The rows of the comparison, for the command-line `options`. Each `measure_` method yields (case, result)."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._data_root = options.data_root.absolute()
        self._baseline_directory = options.work.absolute() / "anomalib"
        self._directory = options.work.absolute() / "flawline"
        self._splits = {name: anomaly_data.list_split(self._data_root, name) for name in options.sets}

    def _copy_good_images(self, set_name: str) -> Path:
        """Return a directory that holds only the good training images of `set_name`."""
        source_root = self._data_root / set_name
        if set_name == "magnetic-tile":
            source_root /= f"train/{anomaly_data.GOOD_CLASS}/Imgs"
        return anomaly_data.copy_images(self._splits[set_name][0], source_root, self._directory / set_name / "data")

    def _train_once(self, data_directory: Path) -> Path:
        """Return the checkpoint of a default training on `data_directory`, whose run lies beside it."""
        run_directory = data_directory.with_name("run")
        load_or_compute(data_directory.with_name("usage.json"), lambda: run_training(data_directory, run_directory))
        return run_directory / "train/best.safetensors"

    def _export_once(self, set_name: str) -> Path:
        """Return the export directory of the default training on the good images of `set_name`."""
        run_directory = self._train_once(self._copy_good_images(set_name)).parents[1]
        load_or_compute(run_directory.with_name("export.json"), lambda: export_run(run_directory))
        return run_directory / "export"

    def _choose_cpu_file(self, set_name: str) -> ModelFile:
        """Return the file of `set_name` that `flawline run` chooses on this CPU."""
        return choose_model_file(self._export_once(set_name), get_cpu_backend())

    def _inspect_val(self, set_name: str, model_path: Path | None = None) -> list[dict[str, Any]]:
        """Return the results on the val images of `set_name`, by default of the file that a CPU runs."""
        model_path = model_path or self._choose_cpu_file(set_name).path
        return inspect_images(model_path, self._splits[set_name][1], self._directory / "results")

    def _fit_baseline(self, set_name: str) -> dict[str, str]:
        """Return the baseline's model file for `set_name` by back end."""
        return load_or_compute(
            self._baseline_directory / f"{set_name}-files.json",
            lambda: fit_baseline(self._splits[set_name][0], self._baseline_directory),
        )

    def _score_baseline(self, set_name: str) -> list[float]:
        """Return the baseline's score of each val image of `set_name`."""

        def compute_scores() -> dict[str, float]:
            scorer = load_scorer("openvino", self._fit_baseline(set_name)["openvino"])
            return {str(path): scorer(cv2.imread(str(path))) for path in show_progress(val_paths, "PatchCore")}

        val_paths = self._splits[set_name][1]
        scores = load_or_compute(self._baseline_directory / f"{set_name}-scores.json", compute_scores)
        return [scores[str(path)] for path in val_paths]

    def measure_auroc(self) -> Iterator[tuple[str, str]]:
        """Compare the image AUROC on val."""
        for set_name, (_, val_paths) in self._splits.items():
            auroc = compute_auroc([result["score"] for result in self._inspect_val(set_name)], val_paths)
            yield set_name, f"{auroc:.1f}; PatchCore {compute_auroc(self._score_baseline(set_name), val_paths):.1f}"

    def measure_latency(self) -> Iterator[tuple[str, str]]:
        """Compare the time from a decoded frame to its result, against the baseline's faster back end."""
        for set_name, (_, val_paths) in self._splits.items():
            file = self._choose_cpu_file(set_name)
            detector = Detector(file, get_cpu_backend())
            functions = {name: load_scorer(name, path) for name, path in self._fit_baseline(set_name).items()}
            latencies = measure_latencies(functions | {"flawline": detector}, subsample_evenly(val_paths, 5), 3)
            latency = latencies.pop("flawline")
            baseline_text = ", ".join(f"{value:.0f} ms on {name}" for name, value in latencies.items())
            yield (
                f"{set_name}, {detector.backend}, {len(file.content) / 1e6:.1f} MB",
                f"{min(latencies.values()) / latency:.1f}×: {latency:.1f} ms; PatchCore {baseline_text}",
            )

    def measure_fit(self) -> Iterator[tuple[str, str]]:
        """Time `flawline train` from a new process."""
        for set_name, (train_paths, _) in self._splits.items():
            usage = run_training(self._copy_good_images(set_name), self._directory / set_name / "timed-run")
            yield f"{set_name}, {len(train_paths)} images", format_usage(usage)

    def measure_memory(self) -> Iterator[tuple[str, str]]:
        """Measure `flawline train` on ten synthetic variants of each good training tile."""
        paths = anomaly_data.list_split(self._data_root, "magnetic-tile")[0]
        directory = self._directory / "ten-times"
        usage = load_or_compute(
            directory / "usage.json",
            lambda: run_training(
                anomaly_data.write_synthetic_variants(paths, 10, directory / "data"), directory / "run"
            ),
        )
        yield f"{10 * len(paths)} synthetic variants", format_usage(usage)

    def measure_false_rejects(self) -> Iterator[tuple[str, str]]:
        """Count the flagged val images at the default threshold, which was set without them."""
        for set_name, (_, val_paths) in self._splits.items():
            is_flagged = np.array([bool(result["labels"]) for result in self._inspect_val(set_name)])
            is_defective = np.array([anomaly_data.is_defective(path) for path in val_paths])
            good_text = format_fraction(is_flagged[~is_defective])
            yield set_name, f"{good_text} good, {format_fraction(is_flagged[is_defective])} defective flagged"

    def measure_verdicts(self) -> Iterator[tuple[str, str]]:
        """Count the val images on which each accepted file and the checkpoint disagree."""
        for set_name in self._splits:
            expected = self._inspect_val(set_name, self._train_once(self._copy_good_images(set_name)))
            for path in sorted(self._export_once(set_name).glob("*.onnx")):
                if reason := ModelFile.read(path).info.rejected:
                    yield f"{set_name}, {path.stem}", f"rejected: {reason}"
                    continue
                pairs = zip(self._inspect_val(set_name, path), expected, strict=True)
                differences = [actual["labels"] != reference["labels"] for actual, reference in pairs]
                yield f"{set_name}, {path.stem}", f"{format_fraction(differences)} differ"

    def measure_few_defects(self) -> Iterator[tuple[str, str]]:
        """Measure magnetic-tile's val AUROC after default trainings on 200 good images and a few defective ones."""
        val_paths = anomaly_data.list_tiles(self._data_root, "val")
        for count in DEFECT_COUNTS:
            data_directory = self._directory / f"defects-{count}-seed-{self._options.seed}/data"
            anomaly_data.build_few_defects_set(self._data_root, count, self._options.seed, data_directory)
            results = inspect_images(self._train_once(data_directory), val_paths, self._directory / "results")
            auroc = compute_auroc([result["score"] for result in results], val_paths)
            yield f"200 good, {count} defective", f"AUROC {auroc:.1f}"

    def _export_without_class(self, class_name: str, anomaly: bool) -> tuple[Path, list[Path], list[Path]]:
        """Return the FP32 file of a detector without `class_name`, and the class's and the good test images.

        `anomaly` is the export setting.
        """
        directory = self._directory / f"without-{class_name}"
        class_paths, good_paths = anomaly_data.build_held_out_set(self._data_root, class_name, directory / "data")
        model_path = directory / ("combined.onnx" if anomaly else "plain.onnx")
        if not model_path.exists():
            from flawline.train import train

            options = self._options
            train(directory / "data", directory / "run", size=options.size, epochs=options.epochs, tiling=False)
            result = export_run(directory / "run", targets=["fp32"], anomaly=anomaly)
            write_atomically(model_path, Path(result["files"]["fp32"]).read_bytes())
        return model_path, class_paths, good_paths

    def measure_held_out(self) -> Iterator[tuple[str, str]]:
        """Count what a detector flags of a class that it was not trained on, without and with the anomaly score."""
        for class_name in self._options.classes:
            model_path, class_paths, good_paths = self._export_without_class(class_name, anomaly=True)
            results = inspect_images(model_path, class_paths + good_paths, self._directory / "results")
            for name, ignored_labels in (("without", {ANOMALY_CLASS}), ("with", set())):
                is_flagged = [bool(set(result["labels"]) - ignored_labels) for result in results]
                class_text = format_fraction(is_flagged[: len(class_paths)])
                good_text = format_fraction(is_flagged[len(class_paths) :])
                yield f"{class_name}, {name} the anomaly score", f"{class_text} of the class, {good_text} good flagged"

    def measure_held_out_latency(self) -> Iterator[tuple[str, str]]:
        """Compare the first held-out detector's latency without and with the anomaly score."""
        plain_path, _, good_paths = self._export_without_class(self._options.classes[0], anomaly=False)
        combined_path = self._export_without_class(self._options.classes[0], anomaly=True)[0]
        detectors = {"plain": Detector(plain_path), "combined": Detector(combined_path)}
        latencies = measure_latencies(detectors, subsample_evenly(good_paths, 40), 5)
        ratio = latencies["combined"] / latencies["plain"]
        yield "with the anomaly score", f"{ratio:.2f}× the time: {latencies['combined']:.2f} ms"


def main() -> None:
    """Print the selected rows as a Markdown table."""
    rows = {
        name.removeprefix("measure_").replace("_", "-"): method
        for name, method in vars(Benchmark).items()
        if name.startswith("measure_")
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    parser.add_argument("--seed", type=int, default=0, help="selects the images of few-defects")
    parser.add_argument("--classes", nargs="+", default=HELD_OUT_CLASSES, help="the classes of held-out")
    parser.add_argument("--size", type=int, default=192, help="the input size of held-out's detectors")
    parser.add_argument("--epochs", type=int, default=6, help="the epochs of held-out's detectors")
    parser.add_argument("--work", type=Path, default=Path("runs/anomalib"))
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("flawline").setLevel(logging.INFO)
    benchmark = Benchmark(options)
    print(f"{describe_cpu()}\n\n| Row | Case | Result |\n|---|---|---|")
    for row in options.rows:
        for case, result in rows[row](benchmark):
            print(f"| {row} | {case} | {result} |", flush=True)


if __name__ == "__main__":
    main()
