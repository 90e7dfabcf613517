"""cuda-bindings and pycuda, as far as the TensorRT back end uses them, on the fake GPU."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.fake_gpu import FakeStream, check_usage


@cache  # the fake replaces it in sys.modules
def import_real_bindings():
    return pytest.importorskip("cuda.bindings.driver")


def make_bindings_module(gpu):
    """Enums, names and argument counts are checked against the real package."""
    real = import_real_bindings()
    success = real.CUresult.CUDA_SUCCESS

    def initialise(flags):
        gpu.initialised = True

    def get_device(ordinal):
        check_usage(gpu.initialised, "cuInit comes first")
        return real.CUdevice(ordinal)

    def retain(device):
        gpu.retain_count += 1
        return real.CUcontext(1)

    def get_attribute(attribute, device):
        return {real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: gpu.multiprocessors}[attribute]

    def begin_capture(stream, mode):
        check_usage(isinstance(mode, real.CUstreamCaptureMode), "no capture mode")
        gpu.streams[int(stream)].capturing = []

    def end_capture(handle):
        stream = gpu.streams[int(handle)]
        recorded = stream.capturing
        is_broken = stream.capture_broken
        stream.capturing = None
        stream.capture_broken = False
        if is_broken:
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        return success, real.CUgraph(gpu.create(gpu.graphs, recorded))

    calls = {
        "cuInit": initialise,
        "cuDeviceGet": get_device,
        "cuDeviceGetName": lambda length, device: gpu.name.encode().ljust(length, b"\0"),
        "cuDevicePrimaryCtxRetain": retain,
        "cuDeviceGetAttribute": get_attribute,
        "cuDriverGetVersion": lambda: 12060,
        "cuCtxPushCurrent": lambda context: gpu.push(),
        "cuCtxPopCurrent": lambda: gpu.pop(),
        "cuMemAlloc": lambda size: real.CUdeviceptr(gpu.allocate(size)),
        "cuMemFree": lambda address: gpu.destroy(gpu.device_memory, int(address)),
        "cuMemHostAlloc": lambda size, flags: gpu.pin(size).ctypes.data,
        "cuMemFreeHost": lambda address: gpu.destroy(gpu.pinned_memory, address),
        "cuStreamCreate": lambda flags: real.CUstream(gpu.create(gpu.streams, FakeStream())),
        "cuStreamDestroy": lambda stream: gpu.destroy(gpu.streams, int(stream)),
        "cuStreamSynchronize": lambda stream: gpu.synchronize(int(stream)),
        "cuMemcpyHtoDAsync": lambda device, host, size, stream: gpu.upload(device, host, size, int(stream)),
        "cuMemcpyDtoHAsync": lambda host, device, size, stream: gpu.download(host, device, size, int(stream)),
        "cuStreamBeginCapture": begin_capture,
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda graph, flags: real.CUgraphExec(gpu.create(gpu.graphs, gpu.graphs[int(graph)])),
        "cuGraphLaunch": lambda graph, stream: gpu.launch(int(graph), int(stream)),
        "cuGraphDestroy": lambda graph: gpu.destroy(gpu.graphs, int(graph)),
        "cuGraphExecDestroy": lambda graph: gpu.destroy(gpu.graphs, int(graph)),
    }

    def wrap_with_status(name, function):
        check_usage(getattr(real, name).__code__.co_argcount == function.__code__.co_argcount, f"{name} differs")

        def call(*arguments):
            if gpu.crashed:  # such an error comes back from every later call
                return (real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
            value = function(*arguments)
            return (success,) if value is None else (success, value)

        return function if function is end_capture else call

    enums = {
        name: getattr(real, name)
        for name in ("CUresult", "CUstream_flags", "CUstreamCaptureMode", "CUdevice_attribute")
    }
    return SimpleNamespace(**enums, **{name: wrap_with_status(name, function) for name, function in calls.items()})


def make_pycuda_module(gpu):
    class Context:
        push = staticmethod(gpu.push)
        pop = staticmethod(gpu.pop)

    class Device:
        def __init__(self, ordinal):
            check_usage(gpu.initialised, "init comes first")

        def name(self):
            return gpu.name

        def get_attribute(self, attribute):
            return getattr(gpu, attribute)

        def retain_primary_context(self):
            gpu.retain_count += 1
            return Context()

    class Allocation:
        def __init__(self, size):
            self._address = gpu.allocate(size)

        def __int__(self):
            return self._address

        def free(self):
            gpu.destroy(gpu.device_memory, self._address)

        def __del__(self):
            gpu.device_memory.pop(self._address, None)

    class PycudaStream:
        def __init__(self):
            self.handle = gpu.create(gpu.streams, FakeStream())

        def synchronize(self):
            gpu.synchronize(self.handle)

    return SimpleNamespace(
        init=lambda: setattr(gpu, "initialised", True),
        Error=type("Error", (Exception,), {}),
        get_driver_version=lambda: 12060,
        device_attribute=SimpleNamespace(MULTIPROCESSOR_COUNT="multiprocessors"),
        Context=Context,
        Device=Device,
        Stream=PycudaStream,
        mem_alloc=Allocation,
        pagelocked_empty=lambda shape, dtype: gpu.pin(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape),
        memcpy_htod_async=lambda device, host, stream: gpu.upload(device, host.ctypes.data, host.nbytes, stream.handle),
        memcpy_dtoh_async=lambda host, device, stream: gpu.download(
            host.ctypes.data, device, host.nbytes, stream.handle
        ),
    )
