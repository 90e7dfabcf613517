"""Checks what a device can run, gives the fix for each fault, and runs a self-test."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, NamedTuple

import cv2
import numpy as np

from flawline.imaging.synthetic import generate_synthetic_frames
from flawline.inference.backends.parity import check_outputs
from flawline.inference.backends.registry import BACKENDS, REFERENCE_BACKEND, choose_model_file, get_default_backend
from flawline.inference.backends.tensorrt.availability import open_driver
from flawline.inference.benchmark import benchmark_detector
from flawline.inference.detector import Detector
from flawline.inference.model_resolver import resolve_model_path
from flawline.station.sources.csi import OVERLAY_ADVICE, is_csi_node, list_sensor_modes, list_video_nodes
from flawline.station.sources.opencv_config import NO_GSTREAMER_MESSAGE, has_gstreamer
from flawline.utils.errors import FlawlineError
from flawline.utils.system_info import describe_cpu, get_system_path, has_nvidia_gpu, is_jetson, read_system_value

_JETPACK_BY_L4T_RELEASE = {"35": 5, "36": 6, "38": 7, "39": 7}
_BENCHMARK_DURATION_SECONDS = 1.0


class CheckResult(NamedTuple):
    """The outcome of one check. `detail` is what was detected, and `fix` is None if nothing is wrong."""

    name: str
    detail: str = ""
    fix: str | None = None
    is_required: bool = False  # whether a fault here prevents inspection on this device


def run_checks() -> Iterator[CheckResult]:
    """Yield the result of each check that applies to this device."""
    yield _check_board()
    if is_jetson():
        yield _check_power_mode()
    yield _check_cuda()
    for name in BACKENDS:
        yield _check_backend(name)
    yield _check_gstreamer()
    if sys.platform == "linux":
        yield _check_cameras()
    yield _check_genicam()
    yield _check_training()


def _list_distributions(module: str) -> list[str]:
    """Return the installed distributions that provide `module`, such as onnxruntime and onnxruntime-gpu."""
    names = {distribution.name.lower() for distribution in metadata.distributions() if distribution.name}
    return sorted(name for name in names if re.fullmatch(rf"{module}([-_](gpu|(contrib.)?python.*))?", name))


def _check_board() -> CheckResult:
    """Report the CPU, or a Jetson's model and JetPack version."""
    if not is_jetson():
        return CheckResult("board", describe_cpu())
    model = read_system_value("sys/firmware/devicetree/base/model") or "Jetson"
    major = read_system_value("etc/nv_tegra_release", r"^# R(\d+)")
    minor = read_system_value("etc/nv_tegra_release", r"REVISION: ([\d.]+)")
    details = [model]
    if major in _JETPACK_BY_L4T_RELEASE:
        details.append(f"JetPack {_JETPACK_BY_L4T_RELEASE[major]}")
    if major:
        details.append(f"Jetson Linux {major}.{minor}")
    return CheckResult("board", ", ".join(details))


def _check_power_mode() -> CheckResult:
    """Report a Jetson's power mode, and any faster one. Mode ids differ between boards, so names are compared."""
    active_id = read_system_value("var/lib/nvpmodel/status", r"pmode:0*(\d+)")
    configuration = read_system_value("etc/nvpmodel.conf", r"(?s)(.+)") or ""
    modes = dict(re.findall(r"^<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", configuration, re.MULTILINE))
    if not active_id or active_id not in modes:
        return CheckResult("power_mode", fix="It cannot be read. See: sudo nvpmodel -q")

    def get_power_budget(mode_id: str) -> float:
        """Return the power budget of `mode_id` in watts: infinite for MAXN, and 0 if its name gives none."""
        if "MAXN" in modes[mode_id]:
            return np.inf
        watts = re.search(r"(\d+)W", modes[mode_id])
        return int(watts[1]) if watts else 0

    fastest_id = max(modes, key=get_power_budget)
    fix = f"{modes[fastest_id]} is faster, if the supply and the cooling allow it: sudo nvpmodel -m {fastest_id}"
    return CheckResult(
        "power_mode", modes[active_id], fix if get_power_budget(fastest_id) > get_power_budget(active_id) else None
    )


def _check_cuda() -> CheckResult:
    """Report the CUDA driver's version and the GPU."""
    try:
        with closing(open_driver()) as driver:
            major, minor = divmod(driver.cuda_version // 10, 100)
            return CheckResult("cuda", f"{major}.{minor} on {driver.gpu_name}")
    except FlawlineError as error:
        return CheckResult(
            "cuda", fix=str(error) if has_nvidia_gpu() else "There is no NVIDIA GPU.", is_required=has_nvidia_gpu()
        )


def _check_backend(name: str) -> CheckResult:
    """Report the version of the back end `name`, or why it cannot run."""
    backend_class = BACKENDS[name]
    fix = backend_class.get_unavailable_reason()
    if backend_class.is_gpu:
        # JetPack installs its runtimes as system packages, which may have no distribution metadata.
        version = "" if fix else backend_class.import_runtime().__version__
        return CheckResult(name, version, fix, is_required=has_nvidia_gpu())
    version = " ".join(map(metadata.version, _list_distributions(backend_class.package)))
    return CheckResult(name, version, fix, is_required=name == REFERENCE_BACKEND)


def _check_gstreamer() -> CheckResult:
    """Report whether OpenCV was built with GStreamer, which CSI cameras need."""
    fix = NO_GSTREAMER_MESSAGE
    if wheels := _list_distributions("opencv"):
        fix += f" There, run: pip uninstall {' '.join(wheels)}"
    return CheckResult(
        "gstreamer", f"OpenCV {cv2.__version__}", None if has_gstreamer() else fix, is_required=is_jetson()
    )


def _check_cameras() -> CheckResult:
    """List the USB and CSI cameras, and check their permissions and the CSI software."""
    sources = []
    fixes = []
    csi_count = 0
    for node in list_video_nodes():
        name = read_system_value(node / "name") or node.name
        is_csi = is_csi_node(node)
        if is_csi and (modes := list_sensor_modes(csi_count)):
            name += f": {', '.join(map(str, modes))}"
        if is_csi:
            sources.append(f"--source csi:{csi_count} ({name})")
            csi_count += 1
        else:
            sources.append(f"--source {node.name.removeprefix('video')} ({name})")
        if not os.access(get_system_path("dev") / node.name, os.R_OK | os.W_OK):
            fixes.append(
                f"This user cannot open /dev/{node.name}. Run `sudo usermod -aG video $USER`, and log in again."
            )
    if csi_count and not get_system_path("tmp/argus_socket").exists():
        fixes.append("CSI cameras need their daemon: sudo systemctl restart nvargus-daemon")
    if csi_count and not any(get_system_path("usr/lib").glob("*/gstreamer-1.0/libgstnvarguscamerasrc.so")):
        fixes.append("GStreamer lacks nvarguscamerasrc: sudo apt install nvidia-l4t-gstreamer")
    overlay_advice = f" {OVERLAY_ADVICE}" if is_jetson() and not csi_count else ""
    if not sources:
        return CheckResult("cameras", fix=f"No USB or CSI camera is connected. Check the cable.{overlay_advice}")
    if overlay_advice and not fixes:
        return CheckResult("cameras", ", ".join(sources), f"No CSI camera is found.{overlay_advice}")
    return CheckResult("cameras", ", ".join(sources), " ".join(fixes) or None, is_required=True)


def _check_genicam() -> CheckResult:
    """List the GenICam cameras."""
    if not find_spec("harvesters"):
        return CheckResult(
            "genicam", fix="For industrial cameras, run in the Flawline checkout: pip install -e '.[genicam]'"
        )
    try:
        serials = import_module("flawline.station.sources.genicam").list_cameras()
    except FlawlineError as error:
        return CheckResult("genicam", fix=str(error))
    sources = ", ".join(f"--source genicam:{serial}" for serial in serials)
    return CheckResult("genicam", sources, None if serials else "No camera answers. Check the cable and the subnet.")


def _check_training() -> CheckResult:
    """Report whether PyTorch is installed and can use the GPU."""
    if not find_spec("torch"):
        return CheckResult("training", fix="To train here, run in the Flawline checkout: pip install -e '.[train]'")
    cannot_use_gpu = has_nvidia_gpu() and not import_module("torch").cuda.is_available()
    fix = "It cannot use the GPU. Install the build for the CUDA version that nvidia-smi shows."
    return CheckResult("training", f"PyTorch {metadata.version('torch')}", fix if cannot_use_gpu else None)


def run_self_test() -> tuple[CheckResult, dict[str, Any] | None]:
    """Check the default back end's outputs for the packaged model against ONNX Runtime's, and benchmark it.

    Returns the check's result and the measurements, which are None after a failure.
    """
    try:
        name = get_default_backend()
        model_file = choose_model_file(resolve_model_path("neu-det"), name)
        with closing(Detector(model_file, name)) as detector:
            difference = check_outputs(detector.backend, model_file)
            timing = benchmark_detector(
                detector, generate_synthetic_frames(8, *model_file.info.input.frame_size), _BENCHMARK_DURATION_SECONDS
            )
    except FlawlineError as error:
        return CheckResult("self_test", fix=str(error), is_required=True), None
    agreement = "" if name == REFERENCE_BACKEND else f", within {difference} of ONNX Runtime"
    detail = f"neu-det runs at {timing['fps']:.0f} FPS with {detector.backend}{agreement}"
    return CheckResult("self_test", detail), timing | {"difference": difference._asdict()}
