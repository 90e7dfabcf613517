import pytest

from flawline.artifacts.model_file import ModelFile
from flawline.artifacts.stage_results import PruneResult, TargetResult
from flawline.export.fps_check import check_frame_rate
from tests.support.factories import V1_FIXTURE_DIRECTORY


@pytest.mark.parametrize(
    ("rated_on", "has_profile", "bf16", "latency_ms", "expected"),
    [
        ("openvino bf16 on a CPU", False, False, 20, "gives 50 FPS with openvino fp32"),
        ("openvino bf16 on a CPU", False, False, 5, None),
        ("openvino bf16 on a CPU", True, False, 5, "no accepted file has that precision"),
        ("openvino bf16 on a CPU", True, True, 20, None),
        ("openvino int8 on a CPU", True, True, 5, "no accepted file has that precision"),
        ("tensorrt fp16 on a GPU", True, True, 5, "no accepted file has that precision"),
    ],
)
def test_check_frame_rate_reports_slower_accepted_file(rated_on, has_profile, bf16, latency_ms, expected):
    pruning = PruneResult.model_construct(fps=100, rated_on=rated_on)
    info = ModelFile.read(V1_FIXTURE_DIRECTORY / "run/export/fp32.onnx").info.model_copy(update={"bf16": bf16})
    warning = check_frame_rate(
        pruning,
        info,
        info,
        {"fp32": TargetResult.model_construct(latency_ms=latency_ms, scored_with="openvino fp32")},
        has_profile=has_profile,
    )
    assert warning is None if expected is None else expected in warning
