"""The servers, on loopback ports that the tests own."""

import socket

import pytest

from flawline import FlawlineError
from tests.support.station import (
    FakeCamera,
    build_station,
    find_free_port,
    is_listening,
)


@pytest.mark.parametrize("table_name", ["modbus", "metrics", "page"])
def test_server_names_its_table_and_address_when_the_port_is_in_use(table_name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(FlawlineError, match=rf"\[{table_name}\] cannot listen on 127.0.0.1:{port}: .*another port"):
            build_station(FakeCamera(), f"{table_name}.port = {port}")


def test_station_closes_its_services_when_a_later_component_fails():
    port = find_free_port()
    with pytest.raises(FlawlineError, match="names no Python file"):
        build_station(FakeCamera(), f'modbus.port = {port}\noutputs = [{{ use = "missing.py:Output" }}]')
    assert not is_listening(port)
