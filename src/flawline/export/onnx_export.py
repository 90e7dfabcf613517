"""Exports a network to an FP32 ONNX graph, and builds the graph's metadata."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch import nn

from flawline.artifacts.model_file import ANOMALY_MAP_NAME, ANOMALY_SCORE_NAME, INPUT_NAME, OUTPUT_NAME, ModelInfo
from flawline.inference.backends.base import import_onnxruntime
from flawline.models.detection_model import DetectionModel
from flawline.models.torch_backend import TorchBackend

OPSET = 19  # the first with FP16 scales in Q/DQ; TensorRT 10.3 reads up to 20
CONVOLUTION_OPS = ("Conv", "ConvTranspose")
_IR_VERSION = 9  # the oldest that has this opset


class _ExportWrapper(nn.Module):
    """Wraps `network` so that its forward pass includes box decoding."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Map a uint8 batch `pixels` to (1, rows, 4 + classes) candidates, with the tiles' rows concatenated.

        A network with an anomaly map also returns that, (tiles, rows, columns), and its scores (tiles,).
        """
        candidates = self.network.predict_candidates(pixels)
        joined_candidates = candidates if len(pixels) == 1 else candidates.flatten(0, 1)[None]
        spec = self.network.head.get_anomaly_spec()
        if spec is None:
            return (joined_candidates,)
        cells = candidates[:, -spec.cell_count :, -1]
        return joined_candidates, cells.unflatten(1, (spec.rows, spec.columns)), cells.topk(spec.top_k).values.mean(1)


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Silence the exporter's and the quantizer's warnings, which concern other cases. The gate checks the results."""
    logging.disable(logging.WARNING)
    # The quantiser calls `logging.warning`, which configures a root logger that has no handler, for the whole program.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(placeholder)
        logging.disable(logging.NOTSET)


def to_onnx(network: DetectionModel) -> onnx.ModelProto:
    """Export `network` as a graph from uint8 pixels to candidates, with static shapes and BatchNorm folded."""
    import_onnxruntime()  # before onnxslim imports it with telemetry enabled
    import onnxslim

    cpu_network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    wrapper = _ExportWrapper(cpu_network).eval()
    anomaly_names = [ANOMALY_MAP_NAME, ANOMALY_SCORE_NAME] if network.head.get_anomaly_spec() else []
    with suppress_library_warnings():
        program = torch.onnx.export(
            wrapper,
            (torch.zeros(network.config.input.batch_shape, dtype=torch.uint8),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME, *anomaly_names],
            opset_version=OPSET,
            verbose=False,
        )
        assert program is not None
        model = onnxslim.slim(program.model_proto)
    # The exporter records source paths and stack traces, which must not leak into a distributed file.
    graph = model.graph
    for message in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info):
        message.ClearField("metadata_props")
        message.ClearField("doc_string")
    model.ir_version = _IR_VERSION
    return model


def build_model_info(network: DetectionModel, model: onnx.ModelProto) -> ModelInfo:
    """Return the metadata of the FP32 file for `network`, whose exported graph is `model`.

    Parameters are counted on the graph, where BatchNorm and re-parameterized branches are folded into convolutions.
    """
    convolutions = [node for node in model.graph.node if node.op_type in CONVOLUTION_OPS]
    parameter_names = {name for node in convolutions for name in node.input[1:]}
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.value_info}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    parameter_count = sum(math.prod(shapes[name]) for name in parameter_names)
    info = TorchBackend(network).info
    return info.model_copy(update={"target": "fp32", "params": parameter_count, "gflops": round(info.gflops, 4)})
