"""Times `Detector(model)(frame)` beside Ultralytics' `predict`, interleaved and on the same images.

    python benchmarks/versus_ultralytics.py --case neu-det NEU-DET/IMAGES [--case MODEL IMAGES PEER_SIZE]…

The baselines take the model's own input size, unless one is given. The first case is also timed from a new process.
"""

import argparse
import itertools
import json
import sys
from contextlib import ExitStack
from pathlib import Path

from baselines import BACKENDS, BaselineProcess, get_baseline_environment, install_baseline_python
from chart import Point, draw_chart
from cold_start import measure_cold_start
from interleaved_timing import InterleavedTiming, run_timings, subsample_image_paths

from flawline import Detector
from flawline.utils.progress import show_progress

BASELINE_MODELS = ("yolov8n", "yolo11n", "yolo26n", "yolo26n-no-nms")
# Liu and Yu's audit: NEU-DET's test images, at 640 px, from COCO weights, the mean of ten seeds.
PUBLISHED_SIZE = 640
PUBLISHED_SCORES = {"yolo11n": (0.770, 0.448), "yolov8n": (0.771, 0.438)}


def prepare_timing(case: list[str], models: list[str], work_directory: Path, stack: ExitStack) -> InterleavedTiming:
    """Start the baseline `models` for one `case` (model, images, optional baseline size), until `stack` closes."""
    model, images, *baseline_size = case
    detector = Detector(model)
    paths = subsample_image_paths(Path(images))
    size = [int(baseline_size[0])] * 2 if baseline_size else detector.info.input.shape[:2]
    class_count = len(detector.classes)
    job = {"directory": "{}x{}-{}".format(*size, class_count), "size": size, "classes": class_count, "images": paths}
    baselines = {
        f"{name} {backend} at {size[1]}×{size[0]}": BaselineProcess(
            work_directory, job | {"model": name, "backend": backend}, stack
        )
        for name, backend in show_progress(list(itertools.product(models, BACKENDS)), "Preparing the baselines")
    }
    return InterleavedTiming(model, detector, paths, baselines)


def time_cold_start(timing: InterleavedTiming, rounds: int, work_directory: Path) -> None:
    """Time Flawline and the fastest baseline of `timing` from a new process to the first result, `rounds` times."""
    image = timing.paths[0]
    model = Path(timing.title)
    flawline_command = [
        Path(sys.executable).with_name("flawline"),
        "predict",
        model.absolute() if model.exists() else model,
        image,
    ]
    yolo = [
        install_baseline_python(work_directory).with_name("yolo"),
        "detect",
        "predict",
        f"source={image}",
        "save=False",
    ]
    fastest = timing.get_fastest_baseline().split()[0]
    commands = {"flawline predict": flawline_command} | {
        f"yolo predict, {name}": [
            *yolo,
            f"model={baseline.first_response['file']}",
            "imgsz={},{}".format(*baseline.size),
        ]
        for name, baseline in timing.baselines.items()
        if name.split()[0] == fastest
    }
    measure_cold_start(
        commands,
        image,
        rounds,
        timing.baselines[timing.get_fastest_baseline()].directory,
        get_baseline_environment(work_directory),
    )


def list_chart_points(timings: list[InterleavedTiming], training_results: Path | None) -> list[Point]:
    """Return the chart's points from `timings`, and from `training_results`, the JSON file of yardstick.py."""
    points = []
    for timing in (timing for timing in timings if timing.detector.classes == timings[0].detector.classes):
        val = timing.detector.info.origin["val"]
        points.append(
            Point(
                "Flawline",
                Path(timing.title).name,
                timing.get_median_ms(timing.flawline_name),
                val["map50"],
                val["map"],
            )
        )
        for model, scores in PUBLISHED_SCORES.items():
            if any(name.startswith(model) and name.endswith(f"×{PUBLISHED_SIZE}") for name in timing.baselines):
                points.append(
                    Point("Published", model, timing.get_median_ms(timing.get_fastest_baseline(model)), *scores)
                )
    trained = json.loads(training_results.read_text()) if training_results else {"points": {}}
    for framework, row in trained["points"].items():
        points.append(Point(framework, trained["title"], row["ms"], row["map50"], row["map"]))
    return points


def main() -> None:
    """Time the cases on the command line, and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs="+", action="append", required=True)
    parser.add_argument("--peers", nargs="+", default=BASELINE_MODELS, help="for the cases after the first")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="a PNG of the NEU-DET cases, of which the first must be one")
    parser.add_argument("--yardstick", type=Path, help="adds the JSON file of yardstick.py to the chart")
    parser.add_argument("--work", type=Path, default=Path("runs/peer"))
    options = parser.parse_args()
    work_directory = options.work.absolute()
    work_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        timings = [
            prepare_timing(case, options.peers if index else BASELINE_MODELS, work_directory, stack)
            for index, case in enumerate(options.case)
        ]
        run_timings(timings, options.rounds)
    if options.chart:
        draw_chart(list_chart_points(timings, options.yardstick), options.chart)
    time_cold_start(timings[0], options.rounds, work_directory)


if __name__ == "__main__":
    main()
