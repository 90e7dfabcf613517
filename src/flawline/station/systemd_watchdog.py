"""Notifies systemd that the station is ready, and then that its inspection loop is still running."""

import socket
import threading
from contextlib import suppress

from flawline.station.inspection.status import StationStatus

_PING_INTERVAL_SECONDS = 0.5
_SEND_TIMEOUT_SECONDS = 1.0


class SystemdWatchdog:
    """Pings the socket at `address` (the value of NOTIFY_SOCKET) while the heartbeat in `status` advances.

    A lost camera does not stop the pings, because the loop reports it and reconnects without a restart.
    """

    def __init__(self, address: str, status: StationStatus) -> None:
        self._address = "\0" + address[1:] if address.startswith("@") else address  # "@" is the abstract namespace
        self._status = status
        self._closing = threading.Event()
        self._send_notification("READY=1")
        self._thread = threading.Thread(target=self._send_pings, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the pings, and notify systemd of the shutdown."""
        self._closing.set()
        self._thread.join()
        self._send_notification("STOPPING=1")

    def _send_pings(self) -> None:
        """Send a ping after each interval in which the loop completed a step."""
        status = self._status
        last_heartbeat_time = status.heartbeat_time
        while not self._closing.wait(_PING_INTERVAL_SECONDS):
            if status.heartbeat_time != last_heartbeat_time:
                last_heartbeat_time = status.heartbeat_time
                self._send_notification(f"WATCHDOG=1\nSTATUS={status.state}, {status.fps:.0f} FPS")

    def _send_notification(self, message: str) -> None:
        """Send `message`. Errors are ignored, as by sd_notify: the address may only have been inherited."""
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.settimeout(_SEND_TIMEOUT_SECONDS)
            notify_socket.sendto(message.encode(), self._address)
