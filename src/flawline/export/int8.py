"""INT8 as explicit Q/DQ nodes, calibrated on training images."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from flawline.artifacts.model_file import INPUT_NAME
from flawline.export.bias_correction import correct_biases
from flawline.export.equalization import equalize_channels
from flawline.export.onnx_export import suppress_library_warnings
from flawline.inference.backends.base import import_onnxruntime

# The calibrator gives the mean of the images' ranges, which would clip half of them. On NEU-DET and GC10-DET this
# factor gave a smaller score error than both that mean and the widest image's range.
_RANGE_HEADROOM = 1.25


def to_int8(
    model: onnx.ModelProto, inputs: Sequence[np.ndarray], signed: bool, float_counts: tuple[int, int] = (1, 0)
) -> onnx.ModelProto:
    """Return a copy of `model` with INT8 convolutions, calibrated on `inputs`.

    `signed` gives the symmetric activations that TensorRT requires. A CPU takes unsigned ones, which keep one more bit.
    `float_counts` is the number of first and of last convolutions that stay in floating point. So do depthwise
    convolutions that read a skip connection and, unless `signed`, all additions.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    feeds = ({INPUT_NAME: pixels} for pixels in inputs)

    class CalibrationReader(quantization.CalibrationDataReader):
        """Feeds `inputs` to ONNX Runtime's calibrator."""

        def get_next(self) -> Any:
            """Return the next feed, or None after the last."""
            return next(feeds, None)

    names = [node.name for node in model.graph.node if node.op_type == "Conv"]
    first_count, last_count = float_counts
    float_node_names = names[:first_count] + names[len(names) - last_count :]
    float_node_names += _find_residual_depthwise_names(model.graph)
    with tempfile.TemporaryDirectory() as directory, suppress_library_warnings():
        source_path = Path(directory, "source.onnx")
        output_path = Path(directory, "int8.onnx")
        equalized = equalize_channels(model, inputs)
        onnx.save(equalized, source_path)
        quantization.quantize_static(
            source_path,
            output_path,
            CalibrationReader(),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=float_node_names,
            per_channel=True,
            # x86 without VNNI adds two products in 16 bits. With 8-bit weights, results would depend on the CPU.
            reduce_range=not signed,
            activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
            extra_options={
                "ActivationSymmetric": signed,
                "WeightSymmetric": True,
                "QuantizeBias": False,  # TensorRT refuses an int32 bias
                "OpTypesToExcludeOutputQuantization": ["Conv"],  # or Q/DQ would prevent Conv-ReLU fusion
                "CalibMovingAverage": True,  # the typical image's range, not an outlier's
            },
        )
        quantized = onnx.load(output_path)
    if not signed:  # TensorRT fuses a residual addition into an INT8 convolution only if the shortcut is INT8 too
        float_node_names += [node.name for node in model.graph.node if node.op_type == "Add"]
    _restore_float_inputs(quantized, float_node_names)
    _widen_activation_ranges(quantized)
    correct_biases(quantized, equalized, inputs)
    return quantized


def _find_residual_depthwise_names(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the depthwise convolutions in `graph` that read an input or output of an `Add`.

    Such a convolution's BatchNorm amplifies a weak channel, by over 100 after sparsity training. Equalization cannot
    scale that channel up if a residual block adds to it, so INT8 would round it to a constant.
    """
    residual_tensor_names = {
        name for node in graph.node if node.op_type == "Add" for name in (*node.input, *node.output)
    }
    depthwise_kernel_names = {tensor.name for tensor in graph.initializer if tensor.dims[1:2] == [1]}
    return [
        node.name
        for node in graph.node
        if node.op_type == "Conv" and node.input[0] in residual_tensor_names and node.input[1] in depthwise_kernel_names
    ]


def _restore_float_inputs(quantized: onnx.ModelProto, node_names: Collection[str]) -> None:
    """Make the nodes `node_names` of `quantized` bypass Q/DQ pairs, which the quantizer inserts for all readers."""
    nodes = quantized.graph.node
    float_by_quantized = {node.output[0]: node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    float_by_dequantized = {
        node.output[0]: float_by_quantized[node.input[0]]
        for node in nodes
        if node.op_type == "DequantizeLinear" and node.input[0] in float_by_quantized
    }
    for node in nodes:
        if node.name in node_names:
            node.input[:] = [float_by_dequantized.get(name, name) for name in node.input]


def _widen_activation_ranges(quantized: onnx.ModelProto) -> None:
    """Multiply the scale of each activation in the Q/DQ graph `quantized` by `_RANGE_HEADROOM`, in place."""
    scale_names = {node.input[1] for node in quantized.graph.node if node.op_type == "QuantizeLinear"}
    for tensor in quantized.graph.initializer:
        if tensor.name in scale_names:
            tensor.CopyFrom(numpy_helper.from_array(_RANGE_HEADROOM * numpy_helper.to_array(tensor), tensor.name))
