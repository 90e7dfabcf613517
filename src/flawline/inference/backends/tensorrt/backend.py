"""Runs a TensorRT engine.

Each slot has separate buffers, stream, context and CUDA graph, so that one frame's upload overlaps another's inference
and a frame costs the host one launch.
"""

import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from flawline.artifacts.model_file import INPUT_NAME, OUTPUT_NAME, ModelFile
from flawline.inference.backends.base import ModelFileBackend, check_shapes
from flawline.inference.backends.parity import check_outputs
from flawline.inference.backends.tensorrt.availability import (
    get_tensorrt_unavailable_reason,
    import_tensorrt,
    is_gpu_expected,
    open_driver,
)
from flawline.inference.backends.tensorrt.builder import cache_plan, load_engine
from flawline.inference.backends.tensorrt.driver import CudaDriver, CudaError

_DTYPES = {"UINT8": np.uint8, "FLOAT": np.float32, "HALF": np.float16}


class _Slot:
    """The pinned and device buffers, stream, execution context and CUDA graph for one frame in flight."""

    def __init__(self, engine: Any, driver: CudaDriver) -> None:
        """Allocate the resources for `engine` through `driver`, whose context must be current."""
        self._driver = driver
        self.stream = driver.create_stream()
        self.context = engine.create_execution_context()
        if self.context is None:
            raise CudaError("TensorRT could not create an execution context. Free some GPU memory.")
        self.input, self._device_input = self._bind_tensor(engine, INPUT_NAME)
        self.output, self._device_output = self._bind_tensor(engine, OUTPUT_NAME)
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if name not in (INPUT_NAME, OUTPUT_NAME):
                self._bind_tensor(engine, name)  # TensorRT needs an address for every output, even one that is not read
        self.input.fill(0)
        self.enqueue()  # TensorRT initialises lazily in the first call, which a graph must not record
        driver.synchronize(self.stream)
        self.graph = driver.capture_graph(self.stream, self.enqueue)

    def _bind_tensor(self, engine: Any, name: str) -> tuple[np.ndarray, int]:
        """Allocate and bind the tensor `name` of `engine`, and return its pinned host array and device address."""
        dtype = np.dtype(_DTYPES[engine.get_tensor_dtype(name).name])
        host = self._driver.allocate_pinned(tuple(engine.get_tensor_shape(name)), dtype)
        address = self._driver.allocate_device(host.nbytes)
        if not self.context.set_tensor_address(name, address):
            raise CudaError(f"TensorRT refused the buffer for '{name}'. Its log above has the reason.")
        return host, address

    def enqueue(self) -> None:
        """Enqueue the upload, the inference and the download on the slot's stream."""
        self._driver.upload(self._device_input, self.input, self.stream)
        if not self.context.execute_async_v3(self._driver.get_stream_handle(self.stream)):
            raise CudaError("TensorRT could not run the engine. Its log above has the reason.")
        self._driver.download(self.output, self._device_output, self.stream)


class TensorRTBackend(ModelFileBackend):
    """Runs a TensorRT engine on GPU 0, with two slots when pipelined."""

    name = "tensorrt"
    package = "tensorrt"
    is_gpu = True
    supported_targets = ("fp32", "tensorrt-fp16", "tensorrt-int8")
    supports_pipelining = True
    engine_suffix = ".engine"

    def __init__(self, file: ModelFile, pipelined: bool = False) -> None:
        """Load or build the engine for `file`, with two slots if `pipelined`. A new one is verified, then cached."""
        trt = import_tensorrt()
        self.info = file.info
        self.precision = file.info.target.rpartition("-")[2]
        self._driver = open_driver()
        self.gpu_name = self._driver.gpu_name
        self._slots: list[_Slot] = []
        trt_objects: list[Any] = []
        self._finalizer = weakref.finalize(self, _release_resources, self._driver, self._slots, trt_objects)
        with self._driver.activate_context():
            runtime, engine, self.plan, is_verified = load_engine(file, trt, self.gpu_name)
            trt_objects += [runtime, engine]
            self._slots.extend(_Slot(engine, self._driver) for _ in range(2 if pipelined else 1))
        self.inputs = [slot.input for slot in self._slots]
        check_shapes(file, self.inputs[0].shape, self._slots[0].output.shape)
        if not is_verified:
            check_outputs(self, file)
            cache_plan(self.plan, file, trt, self.gpu_name)

    @classmethod
    def get_unavailable_reason(cls) -> str | None:
        """Import TensorRT and open the CUDA driver. Return why that failed, with the fix, or None."""
        return get_tensorrt_unavailable_reason()

    @classmethod
    def is_expected(cls) -> bool:
        """Return whether this machine has an NVIDIA GPU or the TensorRT package."""
        return is_gpu_expected()

    @classmethod
    def get_preferred_targets(cls) -> tuple[str, ...]:
        """Return FP16, and then FP32. INT8's accuracy depends on the GPU, so the user must evaluate and name it."""
        return ("tensorrt-fp16", "fp32")

    @classmethod
    def import_runtime(cls) -> Any:
        """Import TensorRT, and return it."""
        return import_tensorrt()

    def start_inference(self, slot: int) -> None:
        """Launch the upload, inference and download of `slot`."""
        with self._driver.activate_context():
            launch = self._slots[slot].graph or self._slots[slot].enqueue
            launch()

    def wait_for_output(self, slot: int) -> np.ndarray:
        """Synchronise the stream of `slot`, and return its (cells, 4 + classes) candidates."""
        with self._driver.activate_context():
            self._driver.synchronize(self._slots[slot].stream)
        return self._slots[slot].output[0]

    def close(self) -> None:
        """Free the GPU memory, the pinned memory and the engine."""
        self.inputs = []  # their pinned memory is about to be freed
        self._finalizer()


def _release_resources(driver: CudaDriver, slots: list[_Slot], trt_objects: list[Any]) -> None:
    """Free the contexts of `slots`, then `trt_objects` (the engine before its runtime), then the memory of `driver`.

    Errors are suppressed, since every CUDA call fails after a GPU fault.
    """
    with suppress(CudaError), driver.activate_context():
        while slots:
            slot = slots.pop()
            driver.synchronize(slot.stream)
            slot.context = None
        while trt_objects:
            trt_objects.pop()
        driver.close()
