"""Times `flawline run` on a video beside a bare loop that decodes it and calls `Detector`, interleaved.

    python benchmarks/camera_loop.py NEU-DET/IMAGES [--size 640x480]

Each is a process of its own. The frame rates exclude start-up, and the last column includes it.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2

from flawline.imaging.images import list_images
from flawline.utils.progress import show_progress

BARE_LOOP = """
import json, sys, time, cv2
from flawline import Detector
detector = Detector(sys.argv[1])
video = cv2.VideoCapture(sys.argv[2])
start = time.perf_counter()
count = 0
while (frame := video.read()[1]) is not None:
    detector(frame)
    count += 1
print(json.dumps({"inspected": count, "fps": count / (time.perf_counter() - start)}))
"""


def write_video(path: Path, images: Path, size: tuple[int, int], count: int) -> None:
    """Write a video of `count` frames of `size` (width, height) to `path`, from the directory `images`."""
    frames = [cv2.resize(cv2.imread(str(image)), size) for image in list_images(images)[::8][:200]]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, size)
    for frame in itertools.islice(itertools.cycle(frames), count):
        writer.write(frame)
    writer.release()


def measure_command(command: list, output: Path) -> dict:
    """Run `command` with its output in the file `output`. Return its totals, peak memory in MB and seconds."""
    start = time.perf_counter()
    with output.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)
        peak_kb = 0
        while process.poll() is None:
            fields = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak_kb = int(fields[0]) if fields else peak_kb
            time.sleep(0.05)
    totals = json.loads(output.read_text().splitlines()[-1])
    return totals | {"mb": peak_kb / 1024, "seconds": time.perf_counter() - start}


def main() -> None:
    """Time both loops on a video of the images on the command line, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="neu-det")
    parser.add_argument("--size", default="200x200")
    parser.add_argument("--frames", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        video = Path(directory, "line.mp4")
        write_video(video, options.images, tuple(map(int, options.size.split("x"))), options.frames)
        commands = {
            "bare loop": [sys.executable, "-c", BARE_LOOP, options.model, video],
            "run --json": [sys.executable, "-m", "flawline", "run", options.model, "--source", video, "--json"],
        }
        results = {name: [] for name in commands}
        for _ in show_progress(range(options.rounds), "Timing"):
            for name, command in commands.items():
                results[name].append(measure_command(command, Path(directory, "output")))
    print(f"| {options.size} | Frames | FPS | Peak MB | Whole process, s |\n|---|---|---|---|---|")
    for name, rows in results.items():
        frames, fps, mb, seconds = (
            statistics.median(row[key] for row in rows) for key in ("inspected", "fps", "mb", "seconds")
        )
        print(f"| {name} | {frames} | {fps:.0f} | {mb:.0f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
