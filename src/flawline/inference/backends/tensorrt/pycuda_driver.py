"""The CUDA driver, through pycuda, for a board that has only that. pycuda cannot capture CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from flawline.inference.backends.tensorrt.driver import CudaDriver, CudaError

_RETAINED_CONTEXTS: list[Any] = []  # pycuda releases a context when its last reference is dropped


class PycudaDriver(CudaDriver):
    """The fallback driver, which enqueues each call separately."""

    def __init__(self) -> None:
        """Initialise CUDA, and retain GPU 0's primary context."""
        self._cuda = import_module("pycuda.driver")
        with self._translate_errors():
            self._cuda.init()
            device = self._cuda.Device(0)
            self.model = device.name()
            self.cuda_version = self._cuda.get_driver_version()
            self.multiprocessor_count = device.get_attribute(self._cuda.device_attribute.MULTIPROCESSOR_COUNT)
            self._context = device.retain_primary_context()
        _RETAINED_CONTEXTS.append(self._context)
        self._allocations: list[Any] = []  # pycuda frees memory when its last reference is dropped

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise pycuda's errors in the block as CudaError."""
        try:
            yield
        except self._cuda.Error as error:
            raise CudaError(str(error)) from error

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        """Make the CUDA context current in the calling thread, for the duration of the block."""
        with self._translate_errors():
            self._context.push()
            try:
                yield
            finally:
                self._cuda.Context.pop()

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array of `shape` and `dtype` in page-locked host memory."""
        return self._cuda.pagelocked_empty(shape, dtype)

    def allocate_device(self, size: int) -> int:
        """Allocate `size` bytes of device memory, and return their address."""
        self._allocations.append(self._cuda.mem_alloc(size))
        return int(self._allocations[-1])

    def create_stream(self) -> Any:
        """Return a new CUDA stream."""
        return self._cuda.Stream()

    def get_stream_handle(self, stream: Any) -> int:
        """Return `stream` as the integer that TensorRT takes."""
        return stream.handle

    def upload(self, address: int, host: np.ndarray, stream: Any) -> None:
        """Enqueue a copy of the pinned array `host` to the device `address` on `stream`."""
        self._cuda.memcpy_htod_async(address, host, stream)

    def download(self, host: np.ndarray, address: int, stream: Any) -> None:
        """Enqueue a copy from the device `address` to the pinned array `host` on `stream`."""
        self._cuda.memcpy_dtoh_async(host, address, stream)

    def synchronize(self, stream: Any) -> None:
        """Wait until all work on `stream` has finished."""
        stream.synchronize()

    def close(self) -> None:
        """Free every resource that this driver created."""
        with self.activate_context():
            while self._allocations:
                self._allocations.pop().free()
