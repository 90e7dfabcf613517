import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from flawline.export.feature_maps import iterate_feature_maps
from flawline.export.int8 import to_int8
from flawline.inference.model_resolver import PACKAGED_MODELS_DIRECTORY


def test_to_int8_is_symmetric_with_fp16_scales_for_tensorrt(finished_run):
    graph = onnx.load(finished_run / "export/tensorrt-int8.onnx").graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [node.input[1:] for node in graph.node if node.op_type == "DequantizeLinear"]
    dequantized_names = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    _stem, *convolutions = (node for node in graph.node if node.op_type == "Conv")
    float_convolutions = [node for node in convolutions if not dequantized_names.issuperset(node.input[:2])]
    assert len(float_convolutions) < len(convolutions) / 4
    residual_names = {name for node in graph.node if node.op_type == "Add" for name in (*node.input, *node.output)}
    quantizer_inputs = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    residual_names |= {  # an `Add` may read its shortcut through a Q/DQ pair
        quantizer_inputs[node.input[0]]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.output[0] in residual_names
    }
    for node in float_convolutions:
        assert values[node.input[1]].shape[1] == 1  # depthwise
        assert node.input[0] in residual_names
    for scale, zero in ([values[name] for name in pair] for pair in pairs):
        assert (scale.dtype, zero.dtype) == (np.float16, np.int8)
        assert (scale > 0).all()
        assert not zero.any()


def test_to_int8_cannot_overflow_16_bit_accumulator_on_cpu(finished_run):
    for directory in (finished_run / "export", PACKAGED_MODELS_DIRECTORY / "neu-det"):
        tensors = map(numpy_helper.to_array, onnx.load(directory / "cpu-int8.onnx").graph.initializer)
        largest = max(abs(kernel.astype(int)).max() for kernel in tensors if kernel.dtype == np.int8)
        assert 2**14 < 2 * 255 * largest < 2**15


@pytest.mark.parametrize("signed", [False, True])
def test_to_int8_preserves_weak_residual_channel_that_depthwise_convolution_amplifies(signed):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        net (float[1, 1, 12, 12] pixels) => (float[1, 8, 12, 12] candidates) {
            shortcut = Conv(pixels, stem)
            amplified = Conv<group=8>(shortcut, depthwise)
            branch = Conv(amplified, projection)
            lateral = Conv(shortcut, lateral_kernel)
            sum = Add(shortcut, branch)
            fused = Conv(sum, output_kernel)
            candidates = Add(fused, lateral)
        }
    """)
    rng = np.random.default_rng(0)
    gains = np.float32([1e-3, *[1] * 7]).reshape(8, 1, 1, 1)
    kernels = {name: rng.normal(size=(8, 8, 1, 1)) for name in ("projection", "lateral_kernel", "output_kernel")}
    for name, kernel in (kernels | {"stem": gains, "depthwise": 1 / gains}).items():
        model.graph.initializer.append(numpy_helper.from_array(kernel.astype(np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    inputs = list(rng.uniform(-1, 1, (4, 1, 1, 12, 12)).astype(np.float32))

    ((amplified,),) = iterate_feature_maps(to_int8(model, inputs, signed), ["amplified"], inputs[:1])
    assert np.corrcoef(amplified[0, 0].ravel(), inputs[0].ravel())[0, 1] > 0.999
