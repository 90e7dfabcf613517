import itertools
import os
import socket
import threading
from contextlib import suppress

import pytest

from tests.support.station import FakeCamera, run_station


@pytest.mark.parametrize("abstract", [False, True])
def test_watchdog_pings_until_the_loop_hangs(abstract, tmp_path, monkeypatch):
    address = f"@flawline-{os.getpid()}" if abstract else str(tmp_path / "s")
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setattr("flawline.station.systemd_watchdog._PING_INTERVAL_SECONDS", 0.02)
    entered = threading.Event()
    released = threading.Event()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))

        def receive_notification(timeout_seconds=30):
            systemd.settimeout(timeout_seconds)
            with suppress(TimeoutError):
                return systemd.recv(200).decode().partition("\n")[0]

        with run_station(FakeCamera()) as station:
            assert [receive_notification() for _ in range(3)] == ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
            monkeypatch.setattr(station.line, "pop_finished_parts", lambda: entered.set() or (released.wait() and []))
            entered.wait()
            pings = list(itertools.islice(iter(lambda: receive_notification(0.3), None), 15))
            released.set()
            assert len(pings) < 15
            assert receive_notification() == "WATCHDOG=1"
        assert "STOPPING=1" in iter(lambda: receive_notification(0.01), None)
