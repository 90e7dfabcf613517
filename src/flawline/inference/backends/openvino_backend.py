"""OpenVINO on an x86 CPU, in bf16 where the CPU supports it and the model file passed the accuracy gate in bf16."""

import math
import platform
from typing import Any

import numpy as np

from flawline.artifacts.model_file import EXPORT_TARGETS, OUTPUT_NAME, ModelFile
from flawline.inference.backends.base import ModelFileBackend, check_shapes, import_openvino
from flawline.inference.backends.openvino_cache import compile_for_cpu
from flawline.utils.errors import FlawlineError, summarize_exception
from flawline.utils.system_info import get_thread_count

_X86_MACHINES = ("x86_64", "amd64")
_MAX_STREAMS = 4
# About 0.7 ms of work. With less for each, a third and further threads lose their gain to synchronisation.
_GFLOPS_PER_THREAD = {"fp32": 0.15, "bf16": 0.3, "int8": 0.45}


class OpenVINOBackend(ModelFileBackend):
    """Runs a model file with one inference request for each slot."""

    name = "openvino"
    package = "openvino"
    supported_targets = EXPORT_TARGETS
    supports_pipelining = True

    def __init__(self, file: ModelFile, pipelined: bool = False) -> None:
        """Compile `file`, for throughput over several streams if `pipelined`, and otherwise for latency."""
        core = self.import_runtime().Core()
        use_bf16 = file.info.bf16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if file.info.target.endswith("int8"):
            self.precision = "int8"
        else:
            self.precision = "bf16" if use_bf16 else "fp32"
        # A small network parallelises poorly within a frame, so with several frames in flight each core takes one.
        stream_count = min(get_thread_count(), _MAX_STREAMS) if pipelined else 1
        threads_per_stream = math.ceil(file.info.gflops / _GFLOPS_PER_THREAD[self.precision])
        properties = {
            "INFERENCE_PRECISION_HINT": "bf16" if use_bf16 else "f32",
            "INFERENCE_NUM_THREADS": min(max(stream_count * threads_per_stream, 2), get_thread_count()),
            "NUM_STREAMS": str(stream_count),
            "ENABLE_CPU_PINNING": False,
        }
        try:
            compiled_model = compile_for_cpu(core, file.content, properties)
        except RuntimeError as error:
            raise FlawlineError(
                f"OpenVINO cannot load {file.path} ({summarize_exception(error)}). Try `backend` onnxruntime."
            ) from error
        self.info = file.info
        slot_count = 2 * stream_count if pipelined else 1
        self._requests = [compiled_model.create_infer_request() for _ in range(slot_count)]
        self.inputs = [request.get_input_tensor().data for request in self._requests]
        self._outputs = [request.get_tensor(OUTPUT_NAME).data[0] for request in self._requests]
        check_shapes(file, self.inputs[0].shape, self._outputs[0].shape)

    @classmethod
    def get_preferred_targets(cls) -> tuple[str, ...]:
        """Return INT8 first on x86, and FP32 first on other CPUs."""
        if platform.machine().lower() in _X86_MACHINES:
            return ("cpu-int8", "fp32")
        return ("fp32", "cpu-int8")

    @classmethod
    def import_runtime(cls) -> Any:
        """Import OpenVINO, and return it."""
        return import_openvino()

    def start_inference(self, slot: int) -> None:
        """Start the request of `slot` asynchronously."""
        self._requests[slot].start_async()

    def wait_for_output(self, slot: int) -> np.ndarray:
        """Wait for the request of `slot`, and return its (cells, 4 + classes) candidates."""
        self._requests[slot].wait()
        return self._outputs[slot]

    def run_inference(self, slot: int) -> np.ndarray:
        """Run the request of `slot` synchronously, and return its (cells, 4 + classes) candidates."""
        self._requests[slot].infer(share_outputs=True)
        return self._outputs[slot]
