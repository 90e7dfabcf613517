"""The interface between the Detector and a runtime that executes a network."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from flawline.utils.errors import FlawlineError

if TYPE_CHECKING:
    import numpy as np

    from flawline.artifacts.model_file import ModelFile, ModelInfo

_OPENVINO_CONVERTER = "openvino.tools.ovc"


class Backend(ABC):
    """Runs a network on slots, each of which holds one frame in flight.

    From `start_inference` until `wait_for_output` returns, the slot's input buffer belongs to the back end.
    """

    name: str
    precision: str  # "fp32", "fp16", "bf16" or "int8"
    gpu_name: str | None = None
    info: ModelInfo
    inputs: Sequence[np.ndarray]  # one uint8 buffer of shape `info.input.batch_shape` for each slot

    def __str__(self) -> str:
        """Return the name and precision, such as "openvino int8"."""
        return f"{self.name} {self.precision}"

    def start_inference(self, slot: int) -> None:  # noqa: B027 (a synchronous back end works in `wait_for_output`)
        """Start the network on `inputs[slot]`, without waiting for the output."""

    @abstractmethod
    def wait_for_output(self, slot: int) -> np.ndarray:
        """Return the (cells, 4 + classes) candidates of `slot`, which are valid until the slot is started again."""

    def run_inference(self, slot: int) -> np.ndarray:
        """Run the network on `inputs[slot]`, and return its (cells, 4 + classes) candidates."""
        self.start_inference(slot)
        return self.wait_for_output(slot)

    def close(self) -> None:  # noqa: B027 (most back ends have nothing to free)
        """Free the device memory that the back end holds."""


class ModelFileBackend(Backend):
    """A back end for exported model files. The registry selects one by the capabilities that it declares here."""

    package: ClassVar[str]  # the importable package that it needs
    is_gpu: ClassVar[bool] = False
    supported_targets: ClassVar[tuple[str, ...]] = ("fp32",)  # the export targets that it can run
    supports_pipelining: ClassVar[bool] = False  # whether it can have several frames in flight
    has_fast_startup: ClassVar[bool] = False  # whether a job of a few images is quicker with it
    engine_suffix: ClassVar[str | None] = None  # suffix of the compiled file that it can load from beside a model file
    plan: bytes  # content of that compiled file; set only if `engine_suffix` is

    @abstractmethod
    def __init__(self, file: ModelFile, pipelined: bool = False) -> None:
        """Load `file`, with several slots if `pipelined` and `supports_pipelining` are both true."""

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        """Return why the back end cannot run on this machine, with the fix, or None if it can."""
        if find_spec(cls.package):
            return None
        return f"{cls.package} is not installed. Install it with: pip install {cls.package}"

    @classmethod
    def is_expected(cls) -> bool:
        """Return whether this machine has the back end's package or hardware, so that a failure is worth a warning."""
        return find_spec(cls.package) is not None

    @classmethod
    def get_preferred_targets(cls) -> tuple[str, ...]:
        """Return the export targets that the back end takes from an export directory, best first."""
        return cls.supported_targets

    @classmethod
    def import_runtime(cls) -> Any:
        """Import the back end's package, and return it."""
        return import_module(cls.package)


def check_shapes(file: ModelFile, input_shape: Sequence[int], output_shape: Sequence[int]) -> None:
    """Raise unless the graph's `input_shape` and `output_shape` match the metadata of `file`.

    The file's hash covers only its graph, so this is what ties the metadata to the graph.
    """
    expected = (file.info.input.batch_shape, 4 + len(file.info.classes))
    actual = (tuple(input_shape), output_shape[-1])
    if actual != expected:
        raise FlawlineError(
            f"{file.path} does not match its own description: the graph's input shape and output width are {actual}, "
            f"and its metadata gives {expected}. Export it again."
        )


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry disabled, and return it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_module("onnxruntime")


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry disabled, and return it."""
    # OpenVINO sends telemetry on import, and falls back to a no-op stub if this package is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if "openvino" in sys.modules:
        return import_module("openvino")
    # The package imports its model converter, which takes longer than the rest and is not needed to run ONNX files. It
    # tolerates the converter's absence, and the module's `__getattr__` then imports it if the application asks for it.
    sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        openvino = import_module("openvino")
    finally:
        del sys.modules[_OPENVINO_CONVERTER]
    vars(openvino).setdefault("__getattr__", _load_openvino_attribute)
    return openvino


def _load_openvino_attribute(name: str) -> Any:
    """Return the attribute `name` of the `openvino` package, if it is one that `import_openvino` deferred."""
    if name == "convert_model":
        return import_module(_OPENVINO_CONVERTER).convert_model
    raise AttributeError(f"module 'openvino' has no attribute '{name}'")
