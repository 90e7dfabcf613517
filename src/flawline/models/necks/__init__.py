"""Necks fuse the backbone's feature levels. A new one is a subclass of `Neck` and a row of `NECKS`."""

from flawline.models.necks.base import Neck
from flawline.models.necks.fpn import Fpn, LSNetFpn
from flawline.models.necks.identity import IdentityNeck
from flawline.models.necks.lite_fpn import LiteFPN
from flawline.models.necks.pan import ElanPan, SlimPan

NECKS: dict[str, type[Neck]] = {
    "adding": LiteFPN,
    "elan-pan": ElanPan,
    "slim-pan": SlimPan,
    "fpn": Fpn,
    "lsnet-fpn": LSNetFpn,
    "identity": IdentityNeck,
}
