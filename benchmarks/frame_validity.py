"""Measures the frame check: the faults that it catches, the valid images that it refuses, and its time.

    python benchmarks/frame_validity.py faults NEU-DET
    python benchmarks/frame_validity.py valid NEU-DET runs/aitex ...
    python benchmarks/frame_validity.py time neu-det NEU-DET/IMAGES

`faults` applies simulated camera faults to NEU-DET's val images, which are all defective, and counts the verdicts of
the packaged model. `valid` takes exported runs, or data sets, whose range it measures without training. `time` runs a
station with and without the check, interleaved.
"""

import argparse
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from flawline import Detector
from flawline.artifacts.model_file import ModelInfo
from flawline.artifacts.run_directory import RunDirectory
from flawline.data.run_dataset import list_val_images, prepare_dataset
from flawline.imaging.frame_check import FrameFault
from flawline.imaging.frame_range import measure_frame_range
from flawline.imaging.images import list_images, read_image
from flawline.inference.backends.base import Backend
from flawline.inference.detector import Image, Thresholds
from flawline.inference.verdict import decide_verdict
from flawline.station.sources.image_files import ImageFileSource
from flawline.station.station import Station
from flawline.utils.statistics import subsample_evenly

Transform = Callable[[np.ndarray], np.ndarray]

FRAME_SIZES = ((256, 256), (320, 240), (640, 480), (1920, 1080), (2048, 1000), (4096, 256))
PASTED_IMAGE_COUNT = 60
rng = np.random.default_rng(0)


def add_noise(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return the uint8 `image` with Gaussian noise of `sigma` grey levels."""
    return (image + sigma * rng.standard_normal(image.shape, np.float32)).round().clip(0, 255).astype(np.uint8)


def apply_defocus(image: np.ndarray, sigma: float, noise_sigma: float = 0) -> np.ndarray:
    """Return `image` with a Gaussian blur of `sigma` pixels, and then noise of `noise_sigma` grey levels."""
    return add_noise(cv2.GaussianBlur(image, (0, 0), sigma), noise_sigma)


def apply_motion_blur(image: np.ndarray, length: int, degrees: float) -> np.ndarray:
    """Return `image` blurred along a line of `length` pixels, at an angle of `degrees`."""
    kernel = np.zeros((length, length), np.float32)
    kernel[length // 2] = 1
    kernel = cv2.warpAffine(kernel, cv2.getRotationMatrix2D((length // 2, length // 2), degrees, 1), (length, length))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def scale_brightness(image: np.ndarray, gain: float, offset: float = 0) -> np.ndarray:
    """Return `gain` × `image` + `offset`, saturated to uint8."""
    return cv2.convertScaleAbs(image, alpha=gain, beta=offset)


def cover_region(image: np.ndarray, region: tuple[slice, slice], level: int, noise_sigma: float) -> np.ndarray:
    """Return a copy of `image` whose `region` has the grey `level`, with noise of `noise_sigma`."""
    covered = image.copy()
    covered[region] = add_noise(np.full_like(image[region], level), noise_sigma)
    return covered


def paste_into_frame(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Paste `image` at its own scale into synthetic brushed metal of `size` (width, height) and the same brightness."""
    width, height = size
    grain = cv2.blur(12 * rng.standard_normal((height, width), np.float32), (3, 9))
    lighting = cv2.resize(rng.normal(0, 8, (4, 4)).astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    frame = add_noise(grain + lighting + float(np.median(image)), 1.5)
    top, left = rng.integers(0, np.subtract(frame.shape, image.shape) + 1)
    frame[top : top + image.shape[0], left : left + image.shape[1]] = image
    return frame


def list_camera_faults() -> Iterator[tuple[str, Transform]]:
    """Yield each simulated fault's name, and the function that applies it to a 200×200 image."""
    for level in (16, 100):
        yield f"flat grey {level}, noise 1", partial(cover_region, region=np.s_[:, :], level=level, noise_sigma=1)
    for sigma in (1.5, 3, 8, 25):
        yield f"defocus {sigma}", partial(apply_defocus, sigma=sigma)
        yield f"defocus {sigma}, noise 2", partial(apply_defocus, sigma=sigma, noise_sigma=2)
    for length in (11, 25):
        for degrees in (0, 30, 45, 90):
            yield f"motion blur {length} px at {degrees}°", partial(apply_motion_blur, length=length, degrees=degrees)
    for sigma in (5, 10, 15, 25, 50):
        yield f"noise {sigma}", partial(add_noise, sigma=sigma)
    for gain in (0.1, 0.25, 0.33, 0.5, 1.5, 2, 3):
        yield f"light × {gain}", partial(scale_brightness, gain=gain)
    for gain in (0.5, 0.3):
        yield f"haze, contrast × {gain}", partial(scale_brightness, gain=gain, offset=128 * (1 - gain))
    regions = {
        "left three quarters": np.s_[:, :150],
        "bottom half": np.s_[100:, :],
        "top half": np.s_[:100, :],
        "right third": np.s_[:, 133:],
        "central half": np.s_[30:170, 30:170],
        "top left quarter": np.s_[:100, :100],
    }
    for name, region in regions.items():
        for level, sigma in ((0, 0), (6, 3), (128, 3), (255, 0)):
            transform = partial(cover_region, region=region, level=level, noise_sigma=sigma)
            yield f"{name} grey {level}, noise {sigma}", transform


def list_harmless_changes() -> Iterator[tuple[str, Transform]]:
    """Yield the name and function of each change that must not give a FAULT."""
    yield "unchanged", np.copy
    for gain in (0.8, 1.15):
        yield f"light × {gain}", partial(scale_brightness, gain=gain)
    for sigma in (1, 2):
        yield f"noise {sigma}", partial(add_noise, sigma=sigma)
    yield (
        "JPEG quality 75",
        lambda image: cv2.imdecode(cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 75))[1], 0),
    )


def print_verdicts(name: str, detector: Detector, images: Sequence[np.ndarray], transform: Transform) -> None:
    """Print one table row: how many of `images` pass after `transform`, without the check and with it."""
    undetected_count = 0
    pass_count = 0
    reason_codes = Counter[str]()
    for frame in map(transform, images):
        detections = detector(frame)
        verdict = decide_verdict(detections, detector.check_frame(frame))
        undetected_count += not len(detections)
        pass_count += verdict.verdict == "PASS"
        if verdict.reason_code:
            reason_codes[verdict.reason_code] += 1
    main_code = max(reason_codes, key=reason_codes.__getitem__, default="")
    passed = f"{pass_count} ({pass_count / len(images):.1%})"
    print(f"| {name} | {len(images)} | {undetected_count} | {passed} | {reason_codes.total()} | {main_code} |")


def measure_faults(data: Path) -> None:
    """Print the verdicts of `neu-det` on the val images of `data`, under each fault and frame size."""
    images = [cv2.imread(str(sample.path), cv2.IMREAD_GRAYSCALE) for sample in prepare_dataset(data).get_split("val")]
    detector = Detector("neu-det")
    print("| Change | Frames | PASS without the check | PASS | FAULT | Main reason |\n" + "|---" * 6 + "|")
    for name, transform in (*list_harmless_changes(), *list_camera_faults()):
        print_verdicts(name, detector, images, transform)

    pasted_images = subsample_evenly(images, PASTED_IMAGE_COUNT)
    for size in FRAME_SIZES:
        print_verdicts(
            f"pasted into {size[0]}×{size[1]}", detector, pasted_images, partial(paste_into_frame, size=size)
        )
    tiling_detector = Detector("neu-det", scale="tile")
    for size in ((640, 480), (4096, 256)):
        name = f"pasted into {size[0]}×{size[1]}, --scale tile"
        print_verdicts(name, tiling_detector, pasted_images, partial(paste_into_frame, size=size))
    print_verdicts(
        "defocus 8, pasted into 1000×200, --scale tile",
        tiling_detector,
        pasted_images,
        lambda image: paste_into_frame(apply_defocus(image, 8), (1000, 200)),
    )
    resizing_detector = Detector("neu-det", scale="resize")
    for side in (100, 150, 400, 1000):
        print_verdicts(
            f"resized to {side} px, --scale resize", resizing_detector, images, partial(cv2.resize, dsize=(side, side))
        )
    print_verdicts(
        "defocus 3, resized to 400 px, --scale resize",
        resizing_detector,
        images,
        lambda image: cv2.resize(apply_defocus(image, 3), (400, 400)),
    )


class StubBackend(Backend):
    """Carries a frame range to a Detector that only checks frames."""

    name = "none"
    precision = "none"

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.inputs = [np.zeros(info.input.batch_shape, np.uint8)]

    def wait_for_output(self, slot: int) -> np.ndarray:
        """Raise, since no inference is expected."""
        raise NotImplementedError


def open_checking_detector(source: Path) -> tuple[Detector, list[Path]]:
    """Return a Detector with the frame range of the run or data set `source`, and the paths of its val images."""
    if RunDirectory(source).export.load_completed():
        return Detector(source / "export" / "fp32.onnx"), list_val_images(source)

    from flawline.train.auto_config import choose_input

    dataset = prepare_dataset(source)
    train_samples = dataset.get_split("train")
    spec = choose_input(train_samples, None).spec
    frame_range = measure_frame_range([sample.path for sample in train_samples], spec)
    info = ModelInfo(
        target="fp32", classes=("",), input=spec, thresholds=(1,), params=0, gflops=0, frame_range=frame_range
    )
    return Detector(StubBackend(info)), [sample.path for sample in dataset.get_split("val")]


def measure_valid_images(sources: Sequence[Path]) -> None:
    """Print how many val images of each of `sources` get FAULT, unchanged and under two faults."""
    print("| Data | Val images | FAULT | FAULT after defocus 3 | FAULT with the top half black |\n" + "|---" * 5 + "|")
    for source in sources:
        detector, paths = open_checking_detector(source)
        counts = np.zeros(3, int)
        for image in map(read_image, paths):
            frames = (image, apply_defocus(image, 3), cover_region(image, np.s_[: len(image) // 2, :], 0, 0))
            counts += [detector.check_frame(frame) is not None for frame in frames]
        print(f"| {source.name} | {len(paths)} | {' | '.join(map(str, counts))} |")


class UncheckedDetector(Detector):
    """A Detector without the frame check: the baseline for the check's time."""

    def submit_if_valid(self, image: Image, thresholds: Thresholds | None = None) -> FrameFault | None:
        """Submit `image` with `thresholds`, without checking it."""
        self.submit(image, thresholds)
        return None


def time_station(detector: Detector, paths: Sequence[Path]) -> np.ndarray:
    """Return the wall-clock and CPU milliseconds for each frame of a station that inspects `paths`."""
    station = Station(detector, ImageFileSource(paths)).open()
    start = np.array([time.perf_counter(), time.process_time()])
    station.run(threading.Event())
    return 1000 * ([time.perf_counter(), time.process_time()] - start) / len(paths)


def measure_time(model: str, image_directory: Path, frame_count: int, round_count: int) -> None:
    """Print the overhead of the check, over `round_count` rounds of `frame_count` images of `image_directory`."""
    checked = Detector(model, pipelined=True)
    unchecked = UncheckedDetector(checked.backend)
    # A FAULT skips inference, which would hide the check's time. The model's accuracy does not matter here.
    paths = [
        path for path in subsample_evenly(list_images(image_directory), frame_count) if not checked.check_frame(path)
    ]
    for detector in (checked, unchecked):
        detector.info = detector.info.model_copy(update={"unfit": None})
        time_station(detector, paths)
    rounds = [(time_station(unchecked, paths), time_station(checked, paths)) for _ in range(round_count)]
    print(f"{len(paths)} frames, {round_count} rounds, {checked.backend}")
    for index, clock in enumerate(("wall-clock", "CPU")):
        baseline = median(without[index] for without, _ in rounds)
        overhead = median(with_check[index] / without[index] for without, with_check in rounds) - 1
        print(f"{clock} time: {baseline:.3f} ms a frame without the check, which adds {overhead:.1%}")


def main() -> None:
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("faults").add_argument("data", type=Path)
    commands.add_parser("valid").add_argument("sources", type=Path, nargs="+")
    time_parser = commands.add_parser("time")
    time_parser.add_argument("model")
    time_parser.add_argument("images", type=Path)
    time_parser.add_argument("--frames", type=int, default=300)
    time_parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if options.command == "faults":
        measure_faults(options.data)
    elif options.command == "valid":
        measure_valid_images(options.sources)
    else:
        measure_time(options.model, options.images, options.frames, options.rounds)


if __name__ == "__main__":
    main()
