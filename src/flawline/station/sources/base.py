"""The interface of a frame source, and the items that it yields."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

PartId = int | str


class Frame(NamedTuple):
    """One image, as `pixels` of shape (height, width) or (height, width, channels), with colour in BGR order."""

    pixels: np.ndarray
    name: str | None = None  # its file, if it has one
    part: PartId | None = None
    last: bool = False  # whether it ends its part, whose verdict then need not wait for the next frame
    encoder: int | None = None  # the count at which the frame began


class Gap(NamedTuple):
    """A failed read, or lost frames. It is never delivered as a frame."""

    reason: str
    name: str | None = None  # the file that could not be read
    frames: int = 0  # how many are known to be lost
    reason_code: str = "source_gap"  # stable, for programs; `reason` is for people


class Idle(NamedTuple):
    """The camera responds and waits for its trigger. Yield this at intervals shorter than `deadline_seconds`."""


SourceItem = Frame | Gap | Idle


class Source(ABC):
    """Base class of cameras, streams and files. `fps` is the nominal frame rate, if that is known."""

    live = False  # a live source does not wait for its reader, and is read again after an error
    fps: float | None = None

    @abstractmethod
    def read(self, stop: threading.Event) -> Iterator[SourceItem]:
        """Yield items until the source ends or `stop` is set. A frame's array must not be reused afterwards."""

    def trigger(self) -> None:  # noqa: B027 (optional)
        """Handle the PLC's announcement of a part, such as with a software trigger. This must not block."""
