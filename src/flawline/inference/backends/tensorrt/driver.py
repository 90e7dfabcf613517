"""The interface for the CUDA calls that the TensorRT back end needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from flawline.utils.errors import DeviceError


class CudaError(DeviceError):
    """A failed CUDA or TensorRT call."""


class CudaDriver(ABC):
    """GPU 0 through its primary context, which TensorRT shares. Call the other methods inside `activate_context`.

    The context is never released: the last release resets it, which invalidates whatever TensorRT still holds.
    """

    model: str
    multiprocessor_count: int
    cuda_version: int  # the driver's, as 12060 for 12.6

    @property
    def gpu_name(self) -> str:
        """The model and SM count. Every Orin module reports "Orin", so only the count tells a Nano from an AGX."""
        return f"{self.model} with {self.multiprocessor_count} SMs"

    @abstractmethod
    def activate_context(self) -> AbstractContextManager[None]:
        """Make the CUDA context current in the calling thread, for the duration of the block."""

    @abstractmethod
    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array of `shape` and `dtype` in page-locked host memory."""

    @abstractmethod
    def allocate_device(self, size: int) -> int:
        """Allocate `size` bytes of device memory, and return their address."""

    @abstractmethod
    def create_stream(self) -> Any:
        """Return a new CUDA stream."""

    @abstractmethod
    def get_stream_handle(self, stream: Any) -> int:
        """Return `stream` as the integer that TensorRT takes."""

    @abstractmethod
    def upload(self, address: int, host: np.ndarray, stream: Any) -> None:
        """Enqueue a copy of the pinned array `host` to the device `address` on `stream`."""

    @abstractmethod
    def download(self, host: np.ndarray, address: int, stream: Any) -> None:
        """Enqueue a copy from the device `address` to the pinned array `host` on `stream`."""

    @abstractmethod
    def synchronize(self, stream: Any) -> None:
        """Wait until all work on `stream` has finished."""

    def capture_graph(self, stream: Any, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """Record what `enqueue` puts on `stream` as a CUDA graph. Return its launcher, or None if that fails."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Free every resource that this driver created."""
