import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from flawline.export import int8
from flawline.export.equalization import equalize_channels
from flawline.inference.backends.base import import_onnxruntime

KERNELS = {"a": (8, 1, 3, 3), "b": (8, 8, 1, 1), "depthwise": (8, 1, 3, 3), "paired": (8, 4, 1, 1), "one": (1, 8, 1, 1)}
BODIES = {
    "plain": "candidates = Conv(x, b)",
    "depthwise": "y = Conv<group=8>(x, depthwise) candidates = Conv(y, b)",
    "grouped": "candidates = Conv<group=2>(x, paired)",
    "residual": "y = Conv(x, b) z = Add(x, y) candidates = Conv<group=2>(z, paired)",
    "also read by a sigmoid": "y = Conv(x, b) z = Sigmoid(x) candidates = Mul(y, z)",
    "broadcast": "y = Conv(x, one) z = Add(x, y) candidates = Conv(z, b)",
    "shared kernel": "y = Conv(x, b) candidates = Conv(y, b)",
}
INPUTS = list(np.random.default_rng(0).normal(size=(4, 1, 1, 12, 12)).astype(np.float32))


def make_unbalanced_model(body):
    """The first convolution has one channel that is 30 times the others, and that `depthwise` scales back."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        net (float[1, 1, 12, 12] pixels) => (float[1, 8, H, W] candidates) {{ w = Conv(pixels, a) x = Relu(w) {body} }}
    """)
    rng = np.random.default_rng(1)
    for name, shape in KERNELS.items():
        kernel = rng.normal(size=shape).astype(np.float32)
        kernel[0] *= {"a": 30, "depthwise": 1 / 30}.get(name, 1)
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(numpy_helper.from_array(kernel, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def compute_relative_error(model, reference):
    sessions = (import_onnxruntime().InferenceSession(graph.SerializeToString()) for graph in (model, reference))
    actual, expected = (session.run(None, {"pixels": INPUTS[0]})[0] for session in sessions)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", BODIES)
def test_equalize_channels_preserves_output(name):
    model = make_unbalanced_model(BODIES[name])
    equalized = equalize_channels(model, INPUTS)
    assert compute_relative_error(equalized, model) < 1e-5
    assert (equalized != model) == (name in ("plain", "depthwise", "grouped", "residual"))


def test_to_int8_preserves_weak_channels_beside_strong_one(monkeypatch):
    model = make_unbalanced_model(BODIES["depthwise"])
    equalized_error = compute_relative_error(int8.to_int8(model, INPUTS, signed=True), model)
    monkeypatch.setattr(int8, "equalize_channels", lambda graph, _: graph)
    assert equalized_error < compute_relative_error(int8.to_int8(model, INPUTS, signed=True), model) / 3


@pytest.mark.parametrize("signed", [False, True])
def test_to_int8_does_not_clip_input_somewhat_stronger_than_average(signed):
    model = make_unbalanced_model(BODIES["plain"])
    quantized = int8.to_int8(model, [0.65 * INPUTS[0], INPUTS[0]], signed)
    assert compute_relative_error(quantized, model) < 0.025
