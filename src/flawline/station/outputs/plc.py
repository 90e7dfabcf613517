"""The output that offers final results to a PLC, whichever protocol serves them."""

from collections.abc import Callable

from flawline.station.inspection.result import Result
from flawline.station.outputs.base import Output
from flawline.station.plc.handshake import Handshake


class PlcOutput(Output):
    """Publishes results to `handshake`, and calls `on_published` with each one as soon as a client can read it."""

    is_nonblocking = True

    def __init__(self, handshake: Handshake, on_published: Callable[[Result], None] | None = None) -> None:
        self._handshake = handshake
        self._on_published = on_published

    @property
    def name(self) -> str:
        """The protocol's name."""
        return self._handshake.name

    def write(self, result: Result) -> None:
        """Publish `result`, if it is final."""
        self._handshake.publish_result(result)
        if result.final and self._on_published:
            self._on_published(result)
