"""Builds and caches engines. The ONNX file fixes the precision, so one code path serves every TensorRT version."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from flawline.artifacts.model_file import ModelFile
from flawline.utils.errors import FlawlineError
from flawline.utils.files import read_bytes, write_atomically
from flawline.utils.system_info import get_cache_directory

logger = logging.getLogger(__name__)

_WORKSPACE_BYTES = 1 << 30


@cache
def _get_trt_logger(trt: Any) -> Any:
    """Return the one logger for the module `trt`, which keeps its first logger for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def _create_trt_object(trt: Any, trt_class: Any) -> Any:
    """Return an instance of `trt_class`, the Builder or Runtime of the module `trt`."""
    try:
        return trt_class(_get_trt_logger(trt))
    except TypeError as error:  # how the bindings report a factory that returned null
        raise FlawlineError(
            f"TensorRT {trt.__version__} cannot use this GPU. Install the TensorRT for the driver's version of CUDA."
        ) from error


def _format_engine_name(file: ModelFile, gpu_name: str) -> str:
    """Return the name that ties an engine to the model `file` and to `gpu_name`.

    TensorRT only warns about an engine from another GPU of the same family, and does not know about model files.
    """
    return f"{file.info.identity} {gpu_name}"


def build_plan(file: ModelFile, trt: Any, gpu_name: str = "") -> bytes:
    """Return `file` built for `gpu_name` by the TensorRT module `trt`, as a serialised engine with no added header."""
    builder = _create_trt_object(trt, trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _get_trt_logger(trt))
    if not parser.parse(file.content):
        reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise FlawlineError(f"TensorRT {trt.__version__} cannot read {file.path}: {reasons}")
    network.name = _format_engine_name(file, gpu_name)  # the engine inherits it
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        fix = " Try tensorrt-fp16.onnx." if file.info.target.endswith("int8") else ""
        raise FlawlineError(f"TensorRT {trt.__version__} could not build {file.path}. Its log above says why.{fix}")
    return bytes(plan)


def get_engine_cache_path(file: ModelFile, trt_version: str, gpu_name: str) -> Path:
    """Return the path of the cached engine for `file`, `trt_version` and `gpu_name`."""
    directory = get_cache_directory() / "engines"
    return directory / re.sub(r"[^\w.]+", "-", f"{file.info.identity} {trt_version} {gpu_name}.engine")


class LoadedEngine(NamedTuple):
    """A deserialised engine with its runtime and its serialised plan."""

    runtime: Any  # it must outlive its engine
    engine: Any
    plan: bytes
    is_verified: bool  # only an engine whose outputs were checked on this device gets into the cache


def load_engine(file: ModelFile, trt: Any, gpu_name: str) -> LoadedEngine:
    """Return the engine of `file` for `trt` and `gpu_name`: from the cache, from beside the file, or newly built."""
    runtime = _create_trt_object(trt, trt.Runtime)
    cache_path = get_engine_cache_path(file, trt.__version__, gpu_name)
    for path in filter(Path.is_file, (cache_path, file.path.with_suffix(".engine"))):
        plan = read_bytes(path)
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is not None and engine.name == _format_engine_name(file, gpu_name):
            return LoadedEngine(runtime, engine, plan, is_verified=path == cache_path)
        logger.warning("%s is cut off, or was built for another model, GPU or TensorRT version. It is not used.", path)
    logger.info("Building a TensorRT engine for %s. This happens once, and can take several minutes.", gpu_name)
    plan = build_plan(file, trt, gpu_name)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise FlawlineError(f"TensorRT cannot load the engine that it built from {file.path}. Its log says why.")
    return LoadedEngine(runtime, engine, plan, is_verified=False)


def cache_plan(plan: bytes, file: ModelFile, trt: Any, gpu_name: str) -> None:
    """Store the verified `plan` of `file` for `trt` and `gpu_name`. A failure is only logged."""
    try:
        write_atomically(get_engine_cache_path(file, trt.__version__, gpu_name), plan)
    except OSError as error:
        logger.warning("The engine is not cached (%s). Set XDG_CACHE_HOME to a writable directory.", error)
