"""Timings that `flawline bench` measured on one device, so that another machine can prune for its frame rate."""

from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat

from flawline.utils.errors import FlawlineError
from flawline.utils.schema import StrictModel, VersionedModel


class ModelTiming(StrictModel):
    """The time that one model takes for a frame, in milliseconds, and its cost in GFLOPs."""

    gflops: PositiveFloat
    network_ms: PositiveFloat
    host_ms: NonNegativeFloat  # preprocessing, postprocessing and overhead


class DeviceProfile(VersionedModel):
    """The timings of one or more models on one device, at one input size."""

    device: str  # with its back end and precision
    input_size: tuple[int, int]
    timings: list[ModelTiming] = Field(min_length=1)


def add_to_profile(path: Path, benchmark: dict[str, Any]) -> None:
    """Add the result `benchmark` of `flawline bench` to the profile at `path`, which is created if missing.

    Each model with other GFLOPs adds a point, which improves the estimate of how the device's latency grows.
    """
    network_ms = benchmark["stages_ms"]["network"]
    timing = ModelTiming(
        gflops=benchmark["gflops"], network_ms=network_ms, host_ms=max(1000 / benchmark["fps"] - network_ms, 0)
    )
    device = "{backend} {precision} on {hardware}".format(**benchmark)
    profile = DeviceProfile(device=device, input_size=benchmark["input_size"], timings=[timing])
    if path.exists():
        stored_profile = DeviceProfile.load(path)
        if (stored_profile.device, stored_profile.input_size) != (profile.device, profile.input_size):
            raise FlawlineError(
                f"`save_profile` {path} is for another device or input size: {stored_profile.device} at "
                f"{stored_profile.input_size}, not {profile.device} at {profile.input_size}. Choose another name."
            )
        profile.timings.extend(other for other in stored_profile.timings if other.gflops != timing.gflops)
    profile.save(path)
