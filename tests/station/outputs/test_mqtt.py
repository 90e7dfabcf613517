"""Against a real mosquitto on loopback."""

import json
import socket
import subprocess

from flawline import Frame
from tests.support.station import (
    DEFECT_BOX,
    FakeCamera,
    capture_output_lines,
    find_free_port,
    get_output,
    make_frame,
    require_program,
    run_station,
    start_broker,
    wait_until,
)


def subscribe(port, *options):
    return capture_output_lines(
        require_program("mosquitto_sub"), "-h", "127.0.0.1", "-p", port, "-t", "flawline/#", *options
    )


def get_message_values(lines, key):
    return [json.loads(line)[key] for line in lines if f'"{key}"' in line]


def test_mqtt_connects_with_tls_and_never_logs_the_password(tmp_path, capfd):
    port = find_free_port()
    key = tmp_path / "key"
    certificate = tmp_path / "ca.pem"
    passwords = tmp_path / "passwords"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    curve = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    subprocess.run([require_program("openssl"), "req", "-x509", "-nodes", *curve, *names], check=True)
    subprocess.run([require_program("mosquitto_passwd"), "-c", "-b", passwords, "line", "s3cret/@"], check=True)
    login = "--cafile", certificate, "-u", "line", "-P", "s3cret/@"
    with (
        start_broker(tmp_path, port, f"certfile {certificate}\nkeyfile {key}\npassword_file {passwords}"),
        subscribe(port, *login) as (lines, _),
    ):
        good = f'[mqtt]\nurl = "mqtts://line:s3cret%2F@@127.0.0.1:{port}"\nca_file = "ca.pem"'
        with run_station(camera := FakeCamera(), good, base_directory=tmp_path) as station:
            wait_until(lambda: lines)
            camera.push_items(Frame(make_frame()), Frame(make_frame(DEFECT_BOX)))
        wait_until(lambda: get_message_values(lines, "state")[-1] == "OFFLINE")
        assert get_message_values(lines, "verdict") == ["PASS", "REJECT"]
        for bad, cause in ((good.replace("%2F", "x"), "refuses"), (good.rpartition("\n")[0], "CERTIFICATE")):
            with run_station(camera := FakeCamera(), bad, base_directory=tmp_path) as station:
                camera.push_items(Frame(make_frame()))
            assert station.totals["missed"] == {"mqtt": 1}
            assert cause in station.status.alarms["mqtt"]
    assert "s3cret" not in capfd.readouterr().err


def test_mqtt_counts_and_discards_results_during_an_outage(tmp_path):
    port = find_free_port()
    with (
        start_broker(tmp_path, port) as first,
        run_station(camera := FakeCamera(), f'mqtt.url = "mqtt://127.0.0.1:{port}"') as station,
    ):
        mqtt = get_output(station, "mqtt")
        wait_until(lambda: mqtt.is_connected)
        first.kill()
        first.wait()
        camera.push_items(Frame(make_frame()))
        wait_until(lambda: station.status.dropped_result_counts["mqtt"] == 1)
        with start_broker(tmp_path, port), subscribe(port) as (lines, _):
            wait_until(lambda: lines)
            camera.push_items(Frame(make_frame(DEFECT_BOX)))
            assert wait_until(lambda: get_message_values(lines, "verdict")) == ["REJECT"]
            mqtt._connection._client.socket().shutdown(
                socket.SHUT_RDWR
            )  # no DISCONNECT, so the broker sends the last will
            wait_until(lambda: get_message_values(lines, "state")[-2:] == ["OFFLINE", "RUNNING"])
