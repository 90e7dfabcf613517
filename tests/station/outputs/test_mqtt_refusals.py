"""Against mosquitto, and against a minimal stand-in for brokers that are old, slow or over quota."""

import json
import socketserver
import threading
import time
from contextlib import contextmanager

import pytest

from flawline import Frame, Gap
from tests.support.station import (
    DEFECT_BOX,
    FakeCamera,
    capture_output_lines,
    find_free_port,
    inspect_frames,
    make_frame,
    require_program,
    run_station,
    start_broker,
    wait_until,
)

PUBLISH = 3
ACCEPTED_VERSION_3 = b"\x20\x02\x00\x00"
ACCEPTED_VERSION_5 = b"\x20\x03\x00\x00\x00"
UNSUPPORTED_VERSION = b"\x20\x02\x00\x01"
QUOTA_EXCEEDED = b"\x97"


class StandInSession(socketserver.StreamRequestHandler):
    """Answers a version 5 CONNECT with `server.version_5_answer`. If that accepts it, rejects exceed its quota."""

    def handle(self):
        self.rfile.read(1)
        is_version_5 = self.rfile.read(self.read_remaining_length())[6] == 5
        if is_version_5:
            self.wfile.write(self.server.version_5_answer)
            if self.server.version_5_answer != ACCEPTED_VERSION_5:
                return
        else:
            time.sleep(self.server.connack_delay_seconds)
            self.wfile.write(ACCEPTED_VERSION_3)
        while header := self.rfile.read(1):
            body = self.rfile.read(self.read_remaining_length())
            if header[0] >> 4 == PUBLISH:
                topic_end = 2 + int.from_bytes(body[:2], "big")
                message_id = body[topic_end : topic_end + 2]
                message = json.loads(body[body.index(b"{", topic_end + 2) :])
                if is_version_5 and message.get("verdict") == "REJECT":
                    self.wfile.write(b"\x40\x03" + message_id + QUOTA_EXCEEDED)
                else:
                    self.server.messages.append(message)
                    self.wfile.write(b"\x40\x02" + message_id)

    def read_remaining_length(self):
        length = 0
        for shift in range(0, 28, 7):
            (byte,) = self.rfile.read(1)
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return length


@contextmanager
def serve_stand_in(version_5_answer=UNSUPPORTED_VERSION, connack_delay_seconds=0):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), StandInSession) as server:
        server.daemon_threads = True
        server.version_5_answer = version_5_answer
        server.connack_delay_seconds = connack_delay_seconds
        server.messages = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield make_settings(server.server_address[1]), server.messages
        finally:
            server.shutdown()


def make_settings(port):
    return f'mqtt.url = "mqtt://127.0.0.1:{port}"'


def test_mqtt_counts_messages_that_an_acl_refuses(tmp_path):
    port = find_free_port()
    (tmp_path / "acl").write_text("topic read flawline/#\n")
    with start_broker(tmp_path, port, f"allow_anonymous true\nacl_file {tmp_path / 'acl'}"):
        station = inspect_frames([Frame(make_frame(DEFECT_BOX)) for _ in range(40)], make_settings(port))
    assert station.totals["missed"] == {"mqtt": 40}
    assert "Not authorized" in station.status.alarms["mqtt"]
    assert "Not authorized" in station.status.alarms["mqtt state"]


def test_mqtt_counts_only_the_refused_messages_of_a_batch():
    frames = [Frame(make_frame(DEFECT_BOX) if index % 4 == 0 else make_frame()) for index in range(40)]
    with serve_stand_in(ACCEPTED_VERSION_5) as (settings, messages):
        station = inspect_frames(frames, settings)
    assert station.totals["missed"] == {"mqtt": 10}
    assert sum("verdict" in message for message in messages) == 30
    assert "Quota exceeded" in station.status.alarms["mqtt"]


@pytest.mark.parametrize("version_5_answer", [UNSUPPORTED_VERSION, b""], ids=["refuses", "closes"])
def test_mqtt_falls_back_to_version_3(version_5_answer):
    with serve_stand_in(version_5_answer) as (settings, messages):
        station = inspect_frames([Frame(make_frame()), Frame(make_frame(DEFECT_BOX))], settings)
    assert [message["verdict"] for message in messages if "verdict" in message] == ["PASS", "REJECT"]
    assert station.totals["missed"] == {}


def test_mqtt_waits_for_a_slow_connack():
    with serve_stand_in(connack_delay_seconds=2.5) as (settings, messages):
        inspect_frames([Frame(make_frame(DEFECT_BOX))], settings)
    assert [message["verdict"] for message in messages if "verdict" in message] == ["REJECT"]


def test_mqtt_messages_identify_their_station_and_carry_reason_codes(tmp_path):
    port = find_free_port()
    subscriber = require_program("mosquitto_sub"), "-h", "127.0.0.1", "-p", port, "-t", "flawline/#"
    with start_broker(tmp_path, port), capture_output_lines(*subscriber) as (lines, _):
        for name_setting in ("", "", 'name = "top side"\n'):
            with run_station(camera := FakeCamera(), name_setting + make_settings(port)):
                wait_until(lambda: lines)
                camera.push_items(Gap("unplugged"))
        wait_until(lambda: sum("OFFLINE" in line for line in lines) == 3)
    messages = [json.loads(line) for line in lines]
    results = [message for message in messages if "verdict" in message]
    assert [(result["id"], result["reason_code"]) for result in results] == [(1, "source_gap")] * 3
    senders = [(result["station"], result["client_id"]) for result in results]
    assert len(set(senders)) == 3
    assert senders[2][0] == "top side"
    assert [(state["station"], state["client_id"]) for state in messages if state.get("state") == "OFFLINE"] == senders
