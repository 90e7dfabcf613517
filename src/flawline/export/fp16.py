"""Converts a graph to FP16, since a strongly typed TensorRT network takes its precision from the graph.

ONNX Runtime's `convert_float_to_float16` cannot replace this. Given the box decoder as its `node_block_list`, it still
casts to FP16 and back between the blocked nodes, which rounds the coordinates: the packaged model gets 25 Cast nodes,
against 3 here.
"""

import copy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flawline.export.onnx_export import CONVOLUTION_OPS

_FP16_LIMITS = np.finfo(np.float16)


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` with FP16 features.

    Boxes and sampling positions stay FP32, since FP16 cannot represent a coordinate of 2,049.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    float_tensors = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    quantization_scales = {
        node.input[1] for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    }
    fp32_outputs = _find_geometry_tensors(graph)
    fp16_tensors: set[str] = set()
    converted: set[str] = set()
    nodes = []
    for node in map(copy.deepcopy, graph.node):
        is_fp16 = node.output[0] not in fp32_outputs
        input_names = node.input[:1] if node.op_type == "Resize" else node.input[:]  # Resize's scales must be FP32
        for index, name in enumerate(input_names):
            if (name not in float_tensors and name not in constants) or is_fp16 == (name in fp16_tensors):
                continue
            converted_name = f"{name}_{'fp16' if is_fp16 else 'fp32'}"
            node.input[index] = converted_name
            if converted_name not in converted and name in constants:
                # A quantization scale must stay positive.
                minimum = _FP16_LIMITS.smallest_subnormal if name in quantization_scales else _FP16_LIMITS.min
                values = numpy_helper.to_array(constants[name]).clip(minimum, _FP16_LIMITS.max).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(np.asarray(values), converted_name))
            elif converted_name not in converted:
                nodes.append(
                    helper.make_node(
                        "Cast", [name], [converted_name], to=TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                    )
                )
            converted.add(converted_name)
        if is_fp16:
            fp16_tensors.update(node.output)
            if node.op_type == "Cast" and node.output[0] in float_tensors:
                next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT16
        nodes.append(node)

    used_names = {name for node in nodes for name in node.input}
    initializers = [copy.deepcopy(tensor) for tensor in graph.initializer if tensor.name in used_names]
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.initializer.extend(initializers)
    onnx.checker.check_model(model, full_check=True)
    return model


def _find_geometry_tensors(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors of `graph` between the last convolutions and the output or GridSample's positions."""
    required_tensors = {output.name for output in graph.output}
    fp32_outputs: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "GridSample":  # TensorRT requires its features and positions to have one type
            required_tensors.add(node.input[1])
            fp32_outputs.update(node.output)
        elif node.op_type not in CONVOLUTION_OPS and required_tensors.intersection(node.output):
            required_tensors.update(node.input)
            fp32_outputs.update(node.output)
    return fp32_outputs
