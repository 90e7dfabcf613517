"""Heads turn a neck's features into candidate boxes. A new one is a subclass of `Head` and a row of `HEADS`."""

from flawline.models.heads.base import Head
from flawline.models.heads.gaussian import GaussianHead
from flawline.models.heads.gfl import GFLHead
from flawline.models.heads.two_stage import TwoStageHead
from flawline.models.heads.yolo import DdyHead, YoloHead

HEADS: dict[str, type[Head]] = {
    "distribution": GFLHead,
    "yolo": YoloHead,
    "ddyhead": DdyHead,
    "two-stage": TwoStageHead,
    "gaussian": GaussianHead,
}
