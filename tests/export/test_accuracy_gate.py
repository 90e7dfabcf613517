import numpy as np
import pytest

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.run_directory import RunDirectory
from flawline.data.run_dataset import load_run_dataset
from flawline.export.accuracy_gate import AccuracyGate
from flawline.export.settings import AccuracyTolerance
from flawline.inference.backends.onnxruntime_backend import OnnxRuntimeBackend
from flawline.models.torch_backend import TorchBackend
from flawline.utils.errors import QualityError


@pytest.fixture(scope="module")
def gate(finished_run):
    return AccuracyGate(
        TorchBackend.open(RunDirectory(finished_run).get_latest_checkpoint()),
        load_run_dataset(RunDirectory(finished_run)).get_split("val"),
    )


def make_distorted_backend(run, distort):
    backend = OnnxRuntimeBackend(ModelFile.read(run / "export/fp32.onnx"))
    wait_for_output = backend.wait_for_output
    backend.wait_for_output = lambda slot: distort(wait_for_output(slot))
    return backend


def test_accuracy_gate_rejects_only_shifted_boxes(gate, finished_run, frames):
    assert (
        gate.evaluate_backend(
            make_distorted_backend(finished_run, lambda rows: rows), AccuracyTolerance(map=0.001)
        ).rejection_reason
        is None
    )
    assert (
        "mAP50-95 falls"
        in gate.evaluate_backend(
            make_distorted_backend(finished_run, lambda rows: rows + np.float32([6] * 4 + [0] * 3)), AccuracyTolerance()
        ).rejection_reason
    )
    with pytest.raises(QualityError, match="differs from its checkpoint"):
        gate.check_parity(
            make_distorted_backend(finished_run, lambda rows: rows + np.float32([0.6] * 4 + [0] * 3)), frames[0]
        )


def test_accuracy_gate_rejects_scaled_scores_with_unchanged_map(gate, finished_run):
    gate_result = gate.evaluate_backend(
        make_distorted_backend(finished_run, lambda rows: rows * np.float32([1] * 4 + [0.04] * 3)),
        AccuracyTolerance(map=0.05),
    )
    assert gate_result.metrics.map50 == pytest.approx(gate.reference_metrics.map50, abs=0.02)
    assert "verdicts change" in gate_result.rejection_reason


def test_accuracy_gate_rejects_lost_class(gate, finished_run):
    backend = make_distorted_backend(finished_run, lambda rows: rows * np.float32([1] * 6 + [0]))
    assert gate.evaluate_backend(backend, AccuracyTolerance(map=1, verdicts=1)).rejection_reason.startswith(
        "mAP50 of stain falls"
    )
