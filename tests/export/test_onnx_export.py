import logging
import math

import numpy as np
import onnx
import pytest

from flawline.artifacts.model_file import ModelFile
from flawline.export.accuracy_gate import AccuracyGate
from flawline.export.fp16 import to_fp16
from flawline.export.onnx_export import build_model_info, suppress_library_warnings, to_onnx
from flawline.imaging.preprocess import Tiling
from flawline.inference.backends.onnxruntime_backend import OnnxRuntimeBackend
from flawline.inference.backends.parity import compute_max_deviation
from flawline.models.config import MODELS
from flawline.models.torch_backend import TorchBackend
from tests.support.factories import make_model, make_random_pixels, make_sample


def count_graph_gflops(model):
    """Count on the ONNX graph, independently of the counter that runs in PyTorch."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.value_info}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    mac_count = 0
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            batch_size, _, *spatial_shape = shapes[node.output[0] if node.op_type == "Conv" else node.input[0]]
            mac_count += math.prod(shapes[node.input[1]]) * batch_size * math.prod(spatial_shape)
        elif node.op_type == "MatMul":
            mac_count += math.prod(shapes[node.output[0]]) * shapes[node.input[0]][-1]
    return round(2 * mac_count / 1e9, 4)


def test_to_onnx_matches_wide_color_network(tmp_path):
    network = make_model((64, 1024), channels=3)
    pixels = make_random_pixels(network, 1)
    model = to_onnx(network)
    info = build_model_info(network, model)
    assert info.gflops == count_graph_gflops(model)
    for graph, tolerances in ((model, (0.01, 1e-4)), (to_fp16(model), (5, 0.03))):
        backend = OnnxRuntimeBackend(ModelFile.write(tmp_path / "model.onnx", graph, info))
        backend.inputs[0][:] = pixels
        assert np.less(
            compute_max_deviation(backend.run_inference(0), network.predict_candidates(pixels)[0].detach().numpy()),
            tolerances,
        ).all()


def test_to_onnx_exports_two_stage_model_for_tile_batch(synthetic_dataset, frames, tmp_path):
    network = make_model(model="faster-rcnn", backbone=MODELS["nano"].backbone, width=32, proposals=16)
    tiling = Tiling(scale=0.25, tile=(64, 64), frame=(200, 200), overlap=16, batch=8)
    network = network.copy_for_input(network.config.input.model_copy(update={"tiling": tiling}))
    model = to_onnx(network)
    backend = OnnxRuntimeBackend(ModelFile.write(tmp_path / "model.onnx", model, build_model_info(network, model)))
    val = [make_sample([[0, 0, 9, 9]], "a", synthetic_dataset / "synthetic_0000.png")]
    AccuracyGate(TorchBackend(network), val).check_parity(backend, frames[0], fixed_rows=False)
    assert backend.info.gflops == pytest.approx(count_graph_gflops(model), rel=0.01)


def test_suppress_library_warnings_leaves_root_logger_unconfigured(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with suppress_library_warnings():
        logging.warning("advice from a library")
    assert logging.root.handlers == []
