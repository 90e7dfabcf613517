import numpy as np
import onnx
from onnx import numpy_helper

from flawline.export.bf16_emulation import emulate_bf16
from flawline.inference.backends.base import import_onnxruntime


def test_emulate_bf16_rounds_inputs_kernels_and_outputs():
    value = onnx.helper.make_tensor_value_info
    kernel = numpy_helper.from_array(np.float32([[[1.004]]]), "kernel")  # rounds to 1 + 1/128
    convolution = onnx.helper.make_node("Conv", ["x", "kernel"], ["y"])
    graph = onnx.helper.make_graph([convolution], "", [value("x", 1, [1, 1, 2])], [value("y", 1, [1, 1, 2])], [kernel])
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)])
    session = import_onnxruntime().InferenceSession(emulate_bf16(model).SerializeToString())
    assert session.run(None, {"x": np.float32([[[1.003, 200]]])})[0].ravel().tolist() == [1 + 1 / 128, 202]
