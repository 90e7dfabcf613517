"""TensorRT, as far as Flawline uses it. A plan is the ONNX file with a header, and ONNX Runtime computes it."""

import json
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from flawline.inference.backends.base import import_onnxruntime
from tests.support.fake_gpu import check_usage

_TYPES = {"tensor(uint8)": "UINT8", "tensor(float)": "FLOAT", "tensor(float16)": "HALF"}


class Context:
    def __init__(self, engine, trt):
        self._engine = engine
        self._trt = trt
        self._gpu = trt.gpu
        self._addresses = {}
        self._has_run = False

    def set_tensor_address(self, name, address):
        check_usage(name in self._engine.tensors and address % 256 == 0, "a bad tensor name or address")
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        check_usage(self._addresses.keys() == self._engine.tensors.keys(), "a tensor has no address")
        if self._gpu.streams[stream].capturing is not None:
            check_usage(self._has_run, "captured before the first enqueue")
            if not self._trt.capturable:
                self._gpu.streams[stream].capture_broken = True
                return False
        self._has_run = True
        (name, source), (_, result), *_ = ((name, self._addresses[name]) for name in self._engine.tensors)

        def run_network():
            pixels = self._gpu.device_memory[source].reshape(self._engine.get_tensor_shape(name))
            rows = self._trt.distort(self._engine.session.run(None, {name: pixels})[0])
            self._gpu.device_memory[result][:] = rows.astype(np.float32).view(np.uint8).ravel()

        self._gpu.enqueue(stream, [source, result, id(self)], lambda: run_network)
        return True


class Engine:
    def __init__(self, name, content, trt):
        self.name = name
        self._trt = trt
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        if b"QuantizeLinear" in content:  # the optimiser would overflow the biases, as in OnnxRuntimeBackend
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.tensors = {tensor.name: tensor for tensor in self.session.get_inputs() + self.session.get_outputs()}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=_TYPES[self.tensors[name].type])

    def create_execution_context(self):
        self._trt.gpu.check_current()
        return Context(self, self._trt)


def make_tensorrt_module(gpu, version):
    trt = ModuleType("tensorrt")
    strongly_typed = 1 if version.startswith("10.") else 0  # the flag's bit moved in version 11

    class Logger:
        ERROR = 1

        def __init__(self, severity):
            pass

    class Builder:
        def __init__(self, logger):
            gpu.check_current()

        def create_network(self, flags):
            check_usage(flags == 1 << strongly_typed, "the network must be strongly typed")
            return SimpleNamespace(name="unnamed", content=None)

        def create_builder_config(self):
            return SimpleNamespace(set_memory_pool_limit=lambda pool, size: None)

        def build_serialized_network(self, network, config):
            trt.builds += 1
            header = json.dumps([trt.__version__, network.name, len(network.content)])
            return memoryview(header.encode() + b"\n" + network.content)

    class OnnxParser:
        def __init__(self, network, logger):
            self._network = network

        def parse(self, content):
            self._network.content = content
            return True

    class Runtime:
        def __init__(self, logger):
            gpu.check_current()
            if not trt.usable:
                raise TypeError("pybind11::init(): factory function returned nullptr")

        def deserialize_cuda_engine(self, plan):
            header, _, content = plan.partition(b"\n")
            plan_version, name, size = json.loads(header)
            return Engine(name, content, trt) if plan_version == trt.__version__ and size == len(content) else None

    vars(trt).update(
        __version__=version,
        __spec__=ModuleSpec("tensorrt", None),
        Logger=Logger,
        Builder=Builder,
        OnnxParser=OnnxParser,
        Runtime=Runtime,
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=strongly_typed),
        MemoryPoolType=SimpleNamespace(WORKSPACE=0),
        gpu=gpu,
        builds=0,
        capturable=True,
        usable=True,
        distort=lambda rows: rows,
    )
    return trt
