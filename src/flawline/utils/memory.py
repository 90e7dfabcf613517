"""Turns memory exhaustion into an error with a message, where Linux would kill the process without one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
# PyTorch's CPU allocator, ONNX Runtime and OpenVINO have no exception type for a failed allocation.
_ALLOCATION_FAILURE_PHRASES = ("out of memory", "allocate memory", "failed to allocate", "bad_alloc")
_ONEDNN_FAILURE_ENDINGS = ("could not create a primitive", "could not create a memory object")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation."""
    message = str(error).lower()
    return (
        isinstance(error, MemoryError)
        or any(phrase in message for phrase in _ALLOCATION_FAILURE_PHRASES)
        or message.rstrip().endswith(_ONEDNN_FAILURE_ENDINGS)
    )


def get_available_memory() -> int:
    """Return the bytes of RAM and swap that this process can still use, within its container's limit. Linux only."""
    import psutil  # only training needs it

    available_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    with suppress(OSError, ValueError):  # "max" stands for no limit
        usage = psutil.Process().memory_info()
        anonymous_bytes = usage.rss - usage.shared
        available_bytes = min(available_bytes, int(_CGROUP_LIMIT_FILE.read_text()) - anonymous_bytes)
    return available_bytes


@contextmanager
def limit_memory(processes: int = 1) -> Iterator[None]:
    """Make allocations fail beyond the available memory divided by `processes`. It has no effect outside Linux."""
    if sys.platform != "linux":
        yield
        return
    import resource

    import psutil

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit == resource.RLIM_INFINITY:
        mapped_bytes = psutil.Process().memory_info().data
        resource.setrlimit(resource.RLIMIT_DATA, (mapped_bytes + get_available_memory() // processes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
