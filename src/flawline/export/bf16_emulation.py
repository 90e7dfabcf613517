"""Emulates bf16, so that a file's permission to use it does not depend on the CPU that exported the file."""

import copy

import onnx
from onnx import TensorProto, helper

from flawline.export.onnx_export import CONVOLUTION_OPS


def emulate_bf16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of the FP32 `model` in which each convolution's input, kernel and output are rounded to bf16."""
    model = copy.deepcopy(model)
    nodes = []
    for node in map(copy.deepcopy, model.graph.node):
        if node.op_type not in CONVOLUTION_OPS:
            nodes.append(node)
            continue
        output_name = node.output[0]
        for index in (0, 1):
            nodes += _make_rounding_nodes(node.input[index], f"{output_name}_input{index}")
            node.input[index] = f"{output_name}_input{index}"
        node.output[0] = f"{output_name}_exact"
        nodes += [node, *_make_rounding_nodes(node.output[0], output_name)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _make_rounding_nodes(input_name: str, output_name: str) -> list[onnx.NodeProto]:
    """Return the nodes that cast the tensor `input_name` to bf16 and back, as `output_name`."""
    return [
        helper.make_node("Cast", [input_name], [f"{output_name}_bf16"], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", [f"{output_name}_bf16"], [output_name], to=TensorProto.FLOAT),
    ]
