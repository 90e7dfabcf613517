"""Surface-defect detection for production lines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flawline.data.loader import load_dataset
    from flawline.imaging.detections import Detections
    from flawline.inference.detector import Detector
    from flawline.station.inspection.result import Result
    from flawline.station.outputs.base import Output
    from flawline.station.sources.base import Frame, Gap, Idle, Source
    from flawline.utils.errors import FlawlineError

__version__ = "0.1.0.dev0"
__all__ = [
    "Detections",
    "Detector",
    "FlawlineError",
    "Frame",
    "Gap",
    "Idle",
    "Output",
    "Result",
    "Source",
    "load_dataset",
]

_MODULE_BY_NAME = {
    "Detections": "imaging.detections",
    "Detector": "inference.detector",
    "FlawlineError": "utils.errors",
    "Frame": "station.sources.base",
    "Gap": "station.sources.base",
    "Idle": "station.sources.base",
    "Output": "station.outputs.base",
    "Result": "station.inspection.result",
    "Source": "station.sources.base",
    "load_dataset": "data.loader",
}


def __getattr__(name: str) -> Any:
    """Import the public class or function `name` on first use, so that a command loads only what it needs."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'flawline' has no attribute '{name}'")
    return getattr(import_module(f"flawline.{_MODULE_BY_NAME[name]}"), name)
