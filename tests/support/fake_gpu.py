"""A fake GPU that computes real outputs and rejects calls that would be errors on real hardware.

Work on a stream runs only when the stream is synchronised, so reading too early gives wrong numbers, and touching
an input that is still in flight is caught.
"""

import ctypes
import itertools
import threading
from dataclasses import dataclass, field

import numpy as np


class CudaUsageError(AssertionError):
    pass


def check_usage(condition, message):
    if not condition:
        raise CudaUsageError(message)


def get_host_bytes(address, size):
    return np.frombuffer((ctypes.c_ubyte * size).from_address(address), np.uint8)


@dataclass
class FakeStream:
    pending_operations: list = field(default_factory=list)
    capturing: list | None = None
    capture_broken: bool = False


class FakeGpu:
    def __init__(self):
        self.name = "Stand-in GPU"
        self.multiprocessors = 8
        self.initialised = False
        self.crashed = False
        self.retain_count = 0
        self.device_memory = {}
        self.pinned_memory = {}
        self.streams = {}
        self.graphs = {}
        self.graph_launch_count = 0
        self.max_busy_stream_count = 0
        self._handles = itertools.count(1 << 20, 1 << 20)
        self._thread = threading.local()
        self._stream_by_buffer = {}  # buffer address to the stream that has work queued on it

    def push(self):
        check_usage(self.retain_count, "the context is not retained")
        self._thread.depth = self.depth + 1

    def pop(self):
        self.check_current()
        self._thread.depth -= 1

    @property
    def depth(self):
        return getattr(self._thread, "depth", 0)

    def check_current(self):
        check_usage(self.depth > 0 and self.retain_count, "no context is current in this thread")

    def create(self, table, value):
        self.check_current()
        handle = next(self._handles)
        table[handle] = value
        return handle

    def destroy(self, table, handle):
        self.check_current()
        check_usage(handle in table, "freed twice")
        check_usage(
            handle not in self._stream_by_buffer and not getattr(table[handle], "pending_operations", None),
            "freed while in use",
        )
        del table[handle]

    def allocate(self, size):
        return self.create(self.device_memory, np.full(size, 0xFF, np.uint8))

    def pin(self, size):
        self.check_current()
        memory = np.full(size, 0xFF, np.uint8)
        self.pinned_memory[memory.ctypes.data] = memory
        return memory

    def enqueue(self, handle, buffers, prepare):
        """`prepare` is called when the work is launched, and returns the work itself."""
        self.check_current()
        check_usage(handle in self.streams, "work on the default stream, or on one that does not exist")
        stream = self.streams[handle]
        if stream.capturing is not None:
            stream.capturing.append((buffers, prepare))
            return
        for address in buffers:
            check_usage(
                self._stream_by_buffer.setdefault(address, handle) == handle, "one buffer is in use on two streams"
            )
        stream.pending_operations.append(prepare())
        self.max_busy_stream_count = max(
            self.max_busy_stream_count, sum(bool(s.pending_operations) for s in self.streams.values())
        )

    def _check_copy(self, device, host, size):
        check_usage(host in self.pinned_memory, "an asynchronous copy of memory that is not pinned")
        check_usage(len(self.device_memory[device]) == len(self.pinned_memory[host]) == size, "sizes differ")

    def upload(self, device, host, size, stream):
        self._check_copy(device, host, size)

        def prepare():
            input_at_launch = get_host_bytes(host, size).copy()

            def run_operation():
                check_usage(
                    (get_host_bytes(host, size) == input_at_launch).all(), "the input changed while it was in flight"
                )
                self.device_memory[device][:] = input_at_launch

            return run_operation

        self.enqueue(stream, [device, host], prepare)

    def download(self, host, device, size, stream):
        self._check_copy(device, host, size)
        self.enqueue(
            stream, [device, host], lambda: lambda: np.copyto(get_host_bytes(host, size), self.device_memory[device])
        )

    def synchronize(self, handle):
        self.check_current()
        stream = self.streams[handle]
        check_usage(stream.capturing is None, "synchronised during capture")
        self._stream_by_buffer = {
            address: owner for address, owner in self._stream_by_buffer.items() if owner != handle
        }
        operations = stream.pending_operations
        stream.pending_operations = []
        for operation in operations:
            operation()

    def launch(self, graph, stream):
        self.graph_launch_count += 1
        for buffers, prepare in self.graphs[graph]:
            self.enqueue(stream, buffers, prepare)
