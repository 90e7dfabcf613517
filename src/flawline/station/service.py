"""Components that run beside the inspection loop in threads of their own, and what the servers among them share."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from flawline.station.settings import ListenerSettings
from flawline.utils.errors import FlawlineError

_FIRST_UNPRIVILEGED_PORT = 1024


class Service(Protocol):
    """A server or a watchdog. It starts when it is constructed, and the dispatcher sends it no results."""

    def close(self) -> None:
        """Stop the service and release its socket."""


def format_endpoint(settings: ListenerSettings, port: int) -> str:
    """Return the address of `settings` and `port` as they are written in a URL."""
    if settings.address.version == 6:
        return f"[{settings.address}]:{port}"
    return f"{settings.address}:{port}"


@contextmanager
def translate_listen_errors(table_name: str, settings: ListenerSettings) -> Iterator[None]:
    """Turn an `OSError` from binding the socket of `settings` into a `FlawlineError` that names `table_name`."""
    try:
        yield
    except OSError as error:
        # asyncio and `socket` append the address to `strerror`.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        if error.errno == errno.EACCES and 0 < settings.port < _FIRST_UNPRIVILEGED_PORT:
            advice = (
                f"A port below {_FIRST_UNPRIVILEGED_PORT} needs CAP_NET_BIND_SERVICE, which runtime/flawline@.service "
                "grants. Run the station as that service, or choose a higher port."
            )
        elif error.errno == errno.EADDRINUSE:
            advice = "Choose another port."
        else:
            advice = "Check that the address belongs to this machine."
        endpoint = format_endpoint(settings, settings.port)
        raise FlawlineError(f"[{table_name}] cannot listen on {endpoint}: {cause}. {advice}") from error
