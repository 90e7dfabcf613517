"""ONNX Runtime on the CPU: it runs everywhere, and is the reference for the other back ends."""

import os
import sys
from functools import cache
from typing import Any

import numpy as np

from flawline.artifacts.model_file import EXPORT_TARGETS, INPUT_NAME, OUTPUT_NAME, ModelFile
from flawline.inference.backends.base import ModelFileBackend, check_shapes, import_onnxruntime
from flawline.utils.errors import FlawlineError, summarize_exception
from flawline.utils.system_info import get_thread_count, is_jetson

_IMPORT_PROBE = "from flawline.inference.backends.base import import_onnxruntime; import_onnxruntime()"
_ERROR_LOG_SEVERITY = 3


@cache
def _is_import_fatal() -> bool:
    """Return whether importing ONNX Runtime kills the process, by importing it in a subprocess.

    Some releases abort on a Jetson whose power mode keeps cores offline.
    """
    if not is_jetson() or os.sysconf("SC_NPROCESSORS_ONLN") >= os.sysconf("SC_NPROCESSORS_CONF"):
        return False
    import subprocess

    return subprocess.run([sys.executable, "-c", _IMPORT_PROBE], capture_output=True).returncode < 0


class OnnxRuntimeBackend(ModelFileBackend):
    """Runs any export target synchronously, in one slot."""

    name = "onnxruntime"
    package = "onnxruntime"
    supported_targets = EXPORT_TARGETS
    has_fast_startup = True

    def __init__(self, file: ModelFile, pipelined: bool = False) -> None:
        """Create a session for `file`. `pipelined` has no effect."""
        onnxruntime = self.import_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = get_thread_count()
        options.log_severity_level = _ERROR_LOG_SEVERITY
        # Workers that spin between frames would take CPU time from the capture and output threads.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if file.info.target == "tensorrt-int8":
            # The optimiser would quantise the biases, which overflows with this file's FP16 scales.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(file.content, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise FlawlineError(
                f"ONNX Runtime cannot load {file.path} ({summarize_exception(error)}). Upgrade it."
            ) from error
        output_shapes = {output.name: output.shape for output in self._session.get_outputs()}
        check_shapes(file, self._session.get_inputs()[0].shape, output_shapes[OUTPUT_NAME])
        self.info = file.info
        self.precision = file.info.target.rpartition("-")[2]
        self.inputs = [np.zeros(file.info.input.batch_shape, np.uint8)]

    @classmethod
    def get_preferred_targets(cls) -> tuple[str, ...]:
        """Return FP32, and then INT8."""
        return ("fp32", "cpu-int8")

    @classmethod
    def import_runtime(cls) -> Any:
        """Import ONNX Runtime, or raise where the import would abort the process."""
        if _is_import_fatal():
            raise FlawlineError(
                "ONNX Runtime crashes while some cores are offline. Choose a power mode with all of them (sudo "
                "nvpmodel -m ID). With TensorRT, only a model's first start needs that."
            )
        return import_onnxruntime()

    def wait_for_output(self, slot: int) -> np.ndarray:
        """Run the network on `inputs[slot]`, and return its (cells, 4 + classes) candidates."""
        return self._session.run([OUTPUT_NAME], {INPUT_NAME: self.inputs[slot]})[0][0]
