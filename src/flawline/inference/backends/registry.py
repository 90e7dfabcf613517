"""The table of back ends, and the selection of a back end and a model file by their declared capabilities."""

import logging
from importlib.util import find_spec
from pathlib import Path

from flawline.artifacts.model_file import ModelFile
from flawline.inference.backends.base import Backend, ModelFileBackend
from flawline.inference.backends.onnxruntime_backend import OnnxRuntimeBackend
from flawline.inference.backends.openvino_backend import OpenVINOBackend
from flawline.inference.backends.tensorrt.backend import TensorRTBackend
from flawline.inference.model_resolver import CHECKPOINT_SUFFIX, read_accepted_model_files, resolve_model_path
from flawline.utils.errors import FlawlineError, check_choice
from flawline.utils.system_info import has_cpu_bf16, is_jetson

logger = logging.getLogger(__name__)

# In order of preference: "auto" takes the first GPU back end that is available, or else the first CPU one.
BACKENDS: dict[str, type[ModelFileBackend]] = {
    "tensorrt": TensorRTBackend,
    "openvino": OpenVINOBackend,
    "onnxruntime": OnnxRuntimeBackend,
}
REFERENCE_BACKEND = OnnxRuntimeBackend.name  # always installed; the other back ends are checked against it


def get_unavailable_reason(name: str) -> str | None:
    """Return why the back end `name` cannot run on this machine, with the fix, or None if it can."""
    return BACKENDS[name].get_unavailable_reason()


def get_cpu_backend() -> str:
    """Return the name of the preferred CPU back end that is available."""
    for name, backend_class in BACKENDS.items():
        if not backend_class.is_gpu and not backend_class.get_unavailable_reason():
            return name
    return REFERENCE_BACKEND


def select_gpu_backend(target: str | None = None) -> str | None:
    """Open the GPU drivers, and return the name of the first back end that works and supports `target`, or None.

    Logs a warning where a GPU was expected. Raises on a Jetson, whose CPU would fall behind the line.
    """
    reasons = {}
    for name, backend_class in BACKENDS.items():
        if backend_class.is_gpu and (target is None or target in backend_class.supported_targets):
            reasons[name] = backend_class.get_unavailable_reason()
            if not reasons[name]:
                return name
    for name, reason in reasons.items():
        if is_jetson():
            raise FlawlineError(
                f"This Jetson's GPU cannot be used. {reason} To detect on its CPU, add `backend` {REFERENCE_BACKEND}."
            )
        if BACKENDS[name].is_expected():
            logger.warning("Running on the CPU, because %s cannot be used: %s", name, reason)
    return None


def get_default_backend() -> str:
    """Return the name of the back end that "auto" takes for an export directory, so that models can share one."""
    return select_gpu_backend() or get_cpu_backend()


def choose_model_file(directory: Path, backend_name: str) -> ModelFile:
    """Return the file in the export `directory` that the back end `backend_name` runs.

    The rule is fixed, so that identical stations give identical results: the first of the back end's preferred targets,
    except that a rejected or unfit file ranks below the others, and an untuned file below a tuned one.
    """
    files = read_accepted_model_files(directory, BACKENDS[backend_name].get_preferred_targets())
    return min(files, key=lambda file: (bool(file.info.unfit), not file.info.tuning))


def list_model_files(model: str | Path, first_target: str) -> list[ModelFile]:
    """Return each model file that some back end may take for `model`, starting with the one for `first_target`."""
    path = resolve_model_path(model)
    if path.suffix == CHECKPOINT_SUFFIX:
        raise FlawlineError(f"{model} has no model file to hold thresholds. Run `flawline export` first.")
    if not path.is_dir():
        return [ModelFile.read(path.with_suffix(".onnx") if _find_engine_backend(path) else path)]
    files_by_path = {}
    for backend_class in reversed(BACKENDS.values()):  # the reference back end's files first
        for file in read_accepted_model_files(path, backend_class.get_preferred_targets()):
            files_by_path[file.path] = file
    return sorted(files_by_path.values(), key=lambda file: file.info.target != first_target)


def open_backend(
    model: str | Path | ModelFile, name: str, pipelined: bool, prefer_fast_startup: bool = False
) -> Backend:
    """Open `model` (a model file, engine, checkpoint, run or packaged model) on the back end `name`, or "auto".

    `pipelined` allows several frames in flight. With `prefer_fast_startup`, "auto" ranks start-up time above latency
    where that changes neither the precision nor, therefore, the results.
    """
    check_choice("`backend`", name, ["auto", *BACKENDS])
    if name != "auto" and (reason := get_unavailable_reason(name)):
        raise FlawlineError(f"`backend` {name}: {reason}")
    is_automatic = name == "auto"
    if isinstance(model, ModelFile):
        file = model
    else:
        path = resolve_model_path(model)
        if path.is_dir():
            if is_automatic:
                name = get_default_backend()
            file = choose_model_file(path, name)
        elif path.suffix == CHECKPOINT_SUFFIX:
            return _open_checkpoint(path, name)
        elif engine_backend := _find_engine_backend(path):
            file = _read_engine_model_file(path, engine_backend, name)
            name = engine_backend
        else:
            file = ModelFile.read(path)

    _warn_if_unfit_or_rejected(file)
    if name == "auto":
        name = select_gpu_backend(file.info.target) or get_cpu_backend()
    if is_automatic and prefer_fast_startup and not pipelined and not BACKENDS[name].is_gpu and _is_plain_fp32(file):
        name = _find_fast_startup_backend() or name
    backend_class = BACKENDS[name]
    if file.info.target not in backend_class.supported_targets:
        raise FlawlineError(
            f"`backend` {name} cannot run {file.path}. Give {backend_class.get_preferred_targets()[0]}.onnx instead."
        )
    return backend_class(file, pipelined and backend_class.supports_pipelining)


def _find_fast_startup_backend() -> str | None:
    """Return the name of the first available back end that declares `has_fast_startup`, or None."""
    for name, backend_class in BACKENDS.items():
        if backend_class.has_fast_startup and not backend_class.get_unavailable_reason():
            return name
    return None


def _is_plain_fp32(file: ModelFile) -> bool:
    """Return whether every CPU back end computes `file` in FP32. Only then do their outputs agree."""
    return file.info.target == "fp32" and not (file.info.bf16 and has_cpu_bf16())


def _warn_if_unfit_or_rejected(file: ModelFile) -> None:
    """Log a warning for each reason that the metadata of `file` gives against using it on a line."""
    if file.info.unfit:
        logger.warning("%s is not fit for a line: %s.", file.path, file.info.unfit)
    if file.info.rejected:
        logger.warning("export rejected %s: %s.", file.path, file.info.rejected)


def _find_engine_backend(path: Path) -> str | None:
    """Return the name of the back end whose compiled engines have the suffix of `path`, or None."""
    return next((name for name, backend_class in BACKENDS.items() if backend_class.engine_suffix == path.suffix), None)


def _read_engine_model_file(path: Path, engine_backend: str, requested_backend: str) -> ModelFile:
    """Return the model file beside the engine `path`, if `engine_backend` can run and `requested_backend` allows it."""
    if requested_backend in ("auto", engine_backend):
        reason = get_unavailable_reason(engine_backend)
    else:
        reason = f"`backend` {requested_backend} cannot run it."
    if reason:
        raise FlawlineError(f"{path} is a {engine_backend} engine. {reason}")
    model_path = path.with_suffix(".onnx")
    if not model_path.is_file():
        raise FlawlineError(f"{path} needs {model_path.name} beside it, which holds its classes. Copy that too.")
    return ModelFile.read(model_path)


def _open_checkpoint(path: Path, requested_backend: str) -> Backend:
    """Open the checkpoint `path` with PyTorch, which requires that `requested_backend` is "auto"."""
    if requested_backend != "auto" or not find_spec("torch"):
        raise FlawlineError(f"{path} is a checkpoint, which only PyTorch runs. Run `flawline export` on its run first.")
    from flawline.models.torch_backend import TorchBackend

    return TorchBackend.open(path)
