"""Checks the frame rate that the pruning aimed at against the files that export accepted."""

from collections.abc import Mapping

from flawline.artifacts.model_file import ModelInfo
from flawline.artifacts.stage_results import PruneResult, TargetResult
from flawline.inference.backends.registry import BACKENDS


def check_frame_rate(
    pruning: PruneResult,
    cpu_file: ModelInfo,
    gpu_file: ModelInfo,
    target_rows: Mapping[str, TargetResult],
    *,
    has_profile: bool,
) -> str | None:
    """Return why the exported files may miss the frame rate of the pruning, or None.

    Pruning times its cuts before the accuracy gate has accepted a precision, so it can assume a faster one.

    Args:
        pruning: The result of the run's pruning stage.
        cpu_file: The metadata of the file that a CPU takes.
        gpu_file: The metadata of the file that a GPU takes.
        target_rows: The export's result for each target.
        has_profile: Whether the frame rate was for another device, described by a profile.
    """
    target_fps = pruning.fps
    if not target_fps or not pruning.rated_on:
        return None
    backend_name, precision, *_ = pruning.rated_on.split()
    preamble = f"The model was pruned for {target_fps:g} FPS with {backend_name} {precision}"
    advice = "Measure it on the device with `flawline bench --save-profile`, and prune again with that profile."
    if not has_profile:
        row = target_rows[cpu_file.target]
        assert row.latency_ms is not None  # a CPU file is always timed
        measured_fps = 1000 / row.latency_ms
        if measured_fps >= target_fps:
            return None
        return f"{preamble}, but {cpu_file.target}.onnx gives {measured_fps:.0f} FPS with {row.scored_with}. {advice}"

    is_gpu = backend_name in BACKENDS and BACKENDS[backend_name].is_gpu
    gpu_target = f"{backend_name}-{precision}"
    if precision == "fp32":
        is_accepted = True
    elif is_gpu and precision == "int8":
        is_accepted = gpu_target in target_rows and not target_rows[gpu_target].rejected
    elif is_gpu:
        is_accepted = gpu_file.target == gpu_target
    else:
        is_accepted = cpu_file.target == "cpu-int8" or (precision == "bf16" and cpu_file.bf16)
    if is_accepted:
        return None
    return f"{preamble}, but no accepted file has that precision, so the device may be slower. {advice}"
