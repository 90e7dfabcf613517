"""On synthetic sets: how `check` grows from 2,000 to 20,000 images, and training's memory on more pixels than fit.

python benchmarks/large_sets.py check|memory
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from flawline.utils.progress import show_progress


def write_dataset(directory: Path, count: int, width: int, height: int, is_color: bool) -> Path:
    """Write `count` synthetic JPEG files of `width` × `height` with one spot each, and YOLO labels, to `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in show_progress(range(count), "Writing images"):
        if not (label := directory / f"{index}.txt").exists():
            rng = np.random.default_rng(index)
            blotches = rng.integers(90, 160, (48, 48, 3 if is_color else 1), np.uint8)
            image = cv2.resize(blotches, (width, height))
            x, y = rng.uniform(0.2, 0.8, 2)
            cv2.circle(image, (round(x * width), round(y * height)), width // 20, (0, 0, 0), -1)
            cv2.imwrite(str(label.with_suffix(".jpg")), image, [cv2.IMWRITE_JPEG_QUALITY, 60])
            label.write_text(f"{index % 3} {x} {y} 0.1 {0.1 * width / height}\n")
    return directory


def measure_command(*arguments: object) -> tuple[float, float, float]:
    """Run a flawline command. Return its wall-clock seconds, its CPU seconds and its peak memory in GB."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "flawline", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"flawline {arguments[0]} failed.")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("measurement", choices=["check", "memory"])
parser.add_argument("--minutes", type=float, default=3, help="of training; enough to fill its cache of images")
parser.add_argument("--work", type=Path, default=Path("runs/large"))
options = parser.parse_args()
work_directory = options.work

if options.measurement == "check":
    sets = {count: write_dataset(work_directory / str(count), count, 200, 200, False) for count in (2000, 20_000)}
    results = {
        count: measure_command("check", directory, "--report", work_directory / "check.html")
        for count, directory in sets.items()
    }
    for count, (seconds, cpu_seconds, peak_gb) in results.items():
        print(f"{count} images: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak_gb:.2f} GB")
    print(f"Ratio: {results[20_000][0] / results[2000][0]:.1f}")
else:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    image_bytes = 2048 * 1536 * 3
    count = round(1.05 * memory / image_bytes)
    data = write_dataset(work_directory / "huge", count, 2048, 1536, True)
    _, _, peak_gb = measure_command(
        "train", data, "--out", work_directory / "run", "--minutes", options.minutes, "--overwrite"
    )
    pixel_gb = count * image_bytes / 1e9
    print(f"{count} images, {pixel_gb:.1f} GB of pixels, {memory / 1e9:.1f} GB of RAM: peak {peak_gb:.2f} GB")
