"""Every named model, through every stage, at a tiny size."""

import copy
import math

import numpy as np
import pytest
import torch

from flawline.artifacts.model_file import ModelFile
from flawline.export.accuracy_gate import compute_output_deviation
from flawline.export.equalization import equalize_channels
from flawline.export.fp16 import to_fp16
from flawline.export.int8 import to_int8
from flawline.export.onnx_export import build_model_info, to_onnx
from flawline.imaging.preprocess import preprocess_frame
from flawline.inference.backends.registry import BACKENDS, get_cpu_backend
from flawline.inference.backends.tensorrt.builder import build_plan
from flawline.models.checkpoint import load_checkpoint, save_checkpoint
from flawline.models.config import ANOMALY_MODEL, MODELS
from flawline.models.flops import count_gflops
from flawline.prune.channel_groups import ChannelGraph
from flawline.prune.channel_selection import ChannelSelector
from flawline.prune.settings import PruneSettings
from flawline.prune.taylor import measure_taylor_importance
from flawline.train.device import DeviceContext
from flawline.train.losses import ModelWithLoss
from tests.support.factories import make_model, make_random_pixels, zero_channels
from tests.support.soak import select_by_soak_mode

SMALL = {"two-stage": {"width": 64, "proposals": 32}}
# The larger models of a family repeat the smallest one's operators, and `nano` is exported all over the suite.
LARGER = ("small", "flf-rcnn-s", "flf-rcnn-b")
DETECTORS = [name for name in MODELS if name != ANOMALY_MODEL]  # that one has no loss, and tests of its own
TESTED = [name for name in DETECTORS if select_by_soak_mode(name not in LARGER, True)]
EXPORTED = [name for name in DETECTORS if name not in ("nano", *LARGER)]
TARGETS = torch.tensor([[[8.0, 8, 40, 30, 0], [50, 2, 53, 62, 1]], [[0, 0, 0, 0, -1]] * 2])


def make_small_network(model_name):
    return make_model((64, 96), model=model_name, **SMALL.get(MODELS[model_name].head, {}))


def plan_irregular_pruning(network, graph, seed):
    """Return the channel masks of a 1.5× cut, with a random tenth more so that the widths are not aligned."""
    planned = ChannelSelector(network, graph.groups, PruneSettings(), 1.5).select_channels()
    torch.manual_seed(seed)
    return [mask | (torch.rand(len(mask)) < 0.1) for mask in planned]


def get_output_widths(network, module_names):
    return {name: network.get_submodule(name).out_channels for name in module_names}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TESTED])
def shared_network(request):
    return make_small_network(request.param)


@pytest.fixture
def network(shared_network):
    return copy.deepcopy(shared_network)


@pytest.mark.parametrize(
    ("targets", "precision"), [(TARGETS, torch.bfloat16), (TARGETS[[1, 1]], torch.float32)], ids=["defective", "clean"]
)
def test_loss_gives_every_parameter_a_gradient(network, targets, precision):
    with DeviceContext(torch.device("cpu"), precision).enable_autocast():
        loss = ModelWithLoss(network.train())(make_random_pixels(network), targets)
    assert loss.dtype == torch.float32
    loss.backward()
    assert loss > 0
    assert all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())


def test_taylor_importance_reaches_every_backbone_group(network):
    importance = measure_taylor_importance(network, [(make_random_pixels(network), TARGETS)])
    assert all(math.isfinite(sum(scores)) for scores in importance.values())
    assert min(sum(scores) for name, scores in importance.items() if name.startswith("backbone")) > 0


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(select_by_soak_mode(1, 20)))
def test_remove_channels_equals_masking_and_survives_reload(network, seed, frames, tmp_path):
    graph = ChannelGraph(network)
    unpruned_widths = get_output_widths(network, graph.unprunable_layers)
    assert graph.unprunable_layers or network.config.family not in ("yolo-rdp", "flf-rcnn")
    unpruned_gflops = count_gflops(network)
    masks = plan_irregular_pruning(network, graph, seed)
    zero_channels(graph.groups, masks)
    pixels = torch.from_numpy(preprocess_frame(frames[0], network.config.input)[0])[None]
    fixed_rows = network.head.HAS_FIXED_ROWS
    with torch.no_grad():
        masked = network.predict_candidates(pixels)[0].numpy()
        graph.remove_channels(masks)
        pruned = network.predict_candidates(pixels)[0].numpy()
        assert np.less(compute_output_deviation(masked, pruned, fixed_rows), [1e-2, 1e-4]).all()
        assert get_output_widths(network, graph.unprunable_layers) == unpruned_widths
        assert unpruned_gflops / count_gflops(network) >= 1.5

        save_checkpoint(tmp_path / "cut.safetensors", network, {})
        assert (
            load_checkpoint(tmp_path / "cut.safetensors").network.predict_candidates(pixels)[0].numpy() == pruned
        ).all()


@pytest.mark.soak
@pytest.mark.parametrize("model_name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in EXPORTED])
def test_pruned_model_exports_with_matching_outputs(model_name, frames, tmp_path):
    network = make_small_network(model_name)
    graph = ChannelGraph(network)
    graph.remove_channels(plan_irregular_pruning(network, graph, seed=0))
    pixels = torch.from_numpy(preprocess_frame(frames[0], network.config.input)[0])[None]
    fixed_rows = network.head.HAS_FIXED_ROWS
    with torch.no_grad():
        pruned = network.predict_candidates(pixels)[0].numpy()

    model = to_onnx(network)
    info = build_model_info(network, model)
    assert info.gflops == pytest.approx(count_gflops(network), abs=2e-4)
    file = ModelFile.write(tmp_path / "fp32.onnx", model, info)
    balanced = ModelFile.write(tmp_path / "balanced.onnx", equalize_channels(model, [pixels.numpy()]), info)
    for name, model_file in (("onnxruntime", file), (get_cpu_backend(), file), ("onnxruntime", balanced)):
        backend = BACKENDS[name](model_file, False)
        backend.inputs[0][:] = pixels
        assert np.less(compute_output_deviation(pruned, backend.run_inference(0), fixed_rows), [0.1, 1e-3]).all()

    trt = pytest.importorskip("tensorrt_rtx")
    quantised = to_int8(model, [pixels.numpy()], signed=True)  # its file is the FP16 one with Q/DQ nodes added
    for graph in select_by_soak_mode([quantised], [quantised, model]):
        assert build_plan(ModelFile.write(tmp_path / "reduced.onnx", to_fp16(graph), info), trt)
