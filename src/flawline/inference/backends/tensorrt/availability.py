"""Imports TensorRT and opens a CUDA driver, or reports why that is impossible on this machine."""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from flawline.inference.backends.tensorrt.cuda_bindings import BindingsDriver
from flawline.inference.backends.tensorrt.driver import CudaDriver, CudaError
from flawline.inference.backends.tensorrt.pycuda_driver import PycudaDriver
from flawline.utils.errors import FlawlineError, summarize_exception
from flawline.utils.system_info import has_nvidia_gpu, is_jetson

MIN_VERSION = (10, 3)
_JETSON_INSTALL_HINT = "Run `sudo apt install python3-libnvinfer`, and then runtime/jetson-setup.sh."
_DESKTOP_INSTALL_HINT = "With an NVIDIA GPU, run in the Flawline checkout: pip install '.[tensorrt]'"
_JETSON_PERMISSION_HINT = "Run `sudo usermod -aG video,render $USER`, and log in again."


def import_tensorrt() -> Any:
    """Import TensorRT and return it, or raise with the fix if it is missing, broken or older than `MIN_VERSION`."""
    try:
        trt = import_module("tensorrt")
    except (ImportError, OSError) as error:
        if _is_package_missing(error, "tensorrt"):
            fix = _JETSON_INSTALL_HINT if is_jetson() else _DESKTOP_INSTALL_HINT
            raise FlawlineError(f"TensorRT is not installed. {fix}") from error
        package = "nvidia-l4t-dla-compiler" if "nvdla" in str(error) else "nvidia-jetpack"
        fix = f"Run: sudo apt install {package}" if is_jetson() else "Install it again."
        raise FlawlineError(f"TensorRT does not load ({summarize_exception(error)}). {fix}") from error
    if tuple(map(int, re.findall(r"\d+", trt.__version__)[:2])) < MIN_VERSION:
        raise FlawlineError(f"TensorRT {trt.__version__} is older than 10.3. Upgrade it (JetPack 6.1 or later).")
    return trt


def open_driver() -> CudaDriver:
    """Return a driver for GPU 0 through cuda-bindings or else pycuda, or raise CudaError with the fix."""
    failures = []
    for driver_class, package in ((BindingsDriver, "cuda"), (PycudaDriver, "pycuda")):
        try:
            return driver_class()
        except (ImportError, OSError, CudaError, RuntimeError) as error:  # RuntimeError: no driver library
            if not _is_package_missing(error, package):
                failures.append(summarize_exception(error))
    if failures:
        fix = _JETSON_PERMISSION_HINT if is_jetson() else "Check the driver with nvidia-smi."
        raise CudaError(f"CUDA found no usable GPU ({failures[0]}). {fix}")
    raise CudaError("No CUDA package is installed. Run: pip install cuda-bindings ('cuda-bindings<13' on JetPack 6)")


def _is_package_missing(error: Exception, package: str) -> bool:
    """Return whether `error` reports that `package` itself is not installed."""
    return isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == package


def get_tensorrt_unavailable_reason() -> str | None:
    """Import TensorRT and open the driver. Return why that failed, with the fix, or None."""
    try:
        import_tensorrt()
        open_driver().close()
    except FlawlineError as error:
        return str(error)
    return None


def is_gpu_expected() -> bool:
    """Return whether this machine has an NVIDIA GPU or TensorRT, so that CPU inference would be unexpected."""
    return has_nvidia_gpu() or find_spec("tensorrt") is not None
