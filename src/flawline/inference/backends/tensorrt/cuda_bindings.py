"""The CUDA driver, through NVIDIA's cuda-bindings."""

import ctypes
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from flawline.inference.backends.tensorrt.driver import CudaDriver, CudaError

logger = logging.getLogger(__name__)


class BindingsDriver(CudaDriver):
    """The preferred driver, which can capture CUDA graphs."""

    def __init__(self) -> None:
        """Initialise CUDA, and retain GPU 0's primary context."""
        self._cuda = import_module("cuda.bindings.driver")
        self._call_cuda("cuInit", 0)
        self._device = self._call_cuda("cuDeviceGet", 0)
        self.model = self._call_cuda("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        attribute = self._cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessor_count = self._call_cuda("cuDeviceGetAttribute", attribute, self._device)
        self.cuda_version = self._call_cuda("cuDriverGetVersion")
        self._context = self._call_cuda("cuDevicePrimaryCtxRetain", self._device)
        self._cleanup_stack = ExitStack()

    def _call_cuda(self, name: str, *arguments: Any) -> Any:
        """Call the driver function `name` with `arguments`. Return its first output, or raise CudaError."""
        status, *values = getattr(self._cuda, name)(*arguments)
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{name} failed with {status.name}")
        return values[0] if values else None

    def _create_resource(self, create: str, destroy: str, *arguments: Any) -> Any:
        """Return the resource that the function `create` makes from `arguments`. `close` passes it to `destroy`."""
        resource = self._call_cuda(create, *arguments)
        self._cleanup_stack.callback(self._call_cuda, destroy, resource)
        return resource

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the CUDA context current in the calling thread, for the duration of the block."""
        self._call_cuda("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call_cuda("cuCtxPopCurrent")

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array of `shape` and `dtype` in page-locked host memory."""
        size = int(np.prod(shape)) * dtype.itemsize
        address = self._create_resource("cuMemHostAlloc", "cuMemFreeHost", size, 0)
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(int(address))).view(dtype).reshape(shape)

    def allocate_device(self, size: int) -> int:
        """Allocate `size` bytes of device memory, and return their address."""
        return int(self._create_resource("cuMemAlloc", "cuMemFree", size))

    def create_stream(self) -> Any:
        """Return a new CUDA stream."""
        return self._create_resource(
            "cuStreamCreate", "cuStreamDestroy", int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        )

    def get_stream_handle(self, stream: Any) -> int:
        """Return `stream` as the integer that TensorRT takes."""
        return int(stream)

    def upload(self, address: int, host: np.ndarray, stream: Any) -> None:
        """Enqueue a copy of the pinned array `host` to the device `address` on `stream`."""
        self._call_cuda("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, stream)

    def download(self, host: np.ndarray, address: int, stream: Any) -> None:
        """Enqueue a copy from the device `address` to the pinned array `host` on `stream`."""
        self._call_cuda("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, stream)

    def synchronize(self, stream: Any) -> None:
        """Wait until all work on `stream` has finished."""
        self._call_cuda("cuStreamSynchronize", stream)

    def capture_graph(self, stream: Any, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """Record what `enqueue` puts on `stream` as a CUDA graph. Return its launcher, or None if that fails."""
        self._call_cuda(
            "cuStreamBeginCapture", stream, self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        try:
            try:
                enqueue()
            finally:
                graph = self._create_resource("cuStreamEndCapture", "cuGraphDestroy", stream)
            executable = self._create_resource("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        except CudaError as error:  # some layers cannot be captured, and plain enqueueing still works afterwards
            logger.warning("Running without a CUDA graph, which adds latency: %s", error)
            return None
        return lambda: self._call_cuda("cuGraphLaunch", executable, stream)

    def close(self) -> None:
        """Free every resource that this driver created."""
        with self.activate_context():
            self._cleanup_stack.close()
