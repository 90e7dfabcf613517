"""One connection to an MQTT broker, on which every message is confirmed, refused or timed out."""

import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from flawline.station.settings import MqttSettings
from flawline.utils.errors import FlawlineError, summarize_exception

KEEPALIVE_SECONDS = 5
CONFIRM_TIMEOUT_SECONDS = 2.0
MAX_MESSAGES_IN_FLIGHT = 20
CONNECTION_LOST = "the connection to the broker is lost"
_TCP_CONNECT_TIMEOUT_SECONDS = 5.0
_CONNACK_TIMEOUT_SECONDS = 30.0
_POLL_INTERVAL_SECONDS = 0.1
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_UNSUPPORTED_PROTOCOL_VERSION = 0x84


class ProtocolVersionError(ConnectionError):
    """The broker says that it does not support the protocol version."""


class HandshakeClosedError(ConnectionError):
    """The broker closed the connection without a CONNACK, as some do for a version that they do not know."""


class MqttConnection:
    """A single-use connection, because a paho client would resend its unconfirmed messages after reconnecting.

    Certificate paths in `settings` are relative to `directory`. `will` is the topic and payload of the last will.
    """

    def __init__(
        self,
        settings: MqttSettings,
        directory: Path,
        client_id: str,
        protocol: MQTTProtocolVersion,
        will: tuple[str, str],
    ) -> None:
        self.is_connected = False  # paho's own flag stays true after some errors
        self._connack: ReasonCode | None = None
        self._window_size = MAX_MESSAGES_IN_FLIGHT
        self._publish_lock = threading.Lock()
        self._acknowledged = threading.Condition()
        self._reason_by_message_id: dict[int, ReasonCode] = {}
        self._client = mqtt.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False
        )
        self._broker_address = _apply_settings(self._client, settings, directory)
        self._client.will_set(*will, qos=1, retain=True)
        self._client.connect_timeout = _TCP_CONNECT_TIMEOUT_SECONDS
        self._client.on_connect = self._on_connect
        self._client.on_disconnect = self._on_disconnect
        self._client.on_publish = self._on_publish

    def connect(self, cancel: threading.Event) -> None:
        """Connect, or raise `ConnectionError` with the cause. `cancel` ends the wait for the broker."""
        try:
            self._client.connect(*self._broker_address, KEEPALIVE_SECONDS)
        except (OSError, ValueError) as error:
            raise ConnectionError(f"cannot reach the broker ({summarize_exception(error)})") from error
        # Not in paho's own loop, which stops waiting for the CONNACK after the keep-alive interval.
        deadline = time.monotonic() + _CONNACK_TIMEOUT_SECONDS
        while self._connack is None:
            broker_socket = self._client.socket()
            if broker_socket is None:
                raise HandshakeClosedError("the broker closes the connection")
            if cancel.is_set() or time.monotonic() > deadline:
                raise ConnectionError(f"the broker does not answer within {_CONNACK_TIMEOUT_SECONDS:g} s")
            select.select([broker_socket], [], [], _POLL_INTERVAL_SECONDS)
            try:
                self._client.loop_write()
                self._client.loop_read()
            except Exception as error:  # paho has no common base class for its parsing errors
                raise HandshakeClosedError(
                    f"the broker's answer is not valid ({summarize_exception(error)})"
                ) from error
        if self._connack.is_failure:
            is_version_error = self._connack.value == _UNSUPPORTED_PROTOCOL_VERSION
            error_type = ProtocolVersionError if is_version_error else ConnectionError
            raise error_type(f"the broker refuses the connection ({self._connack})")
        self._client.loop_start()

    def publish(self, topic: str, payloads: Sequence[str], retain: bool = False) -> list[str]:
        """Publish `payloads` on `topic` at QoS 1 with the flag `retain`, and return the cause for each one that the
        broker did not accept.
        """
        failures: list[str] = []
        with self._publish_lock:  # the broker's limit on messages in flight covers every topic
            for start in range(0, len(payloads), self._window_size):
                failures += self._publish_window(topic, payloads[start : start + self._window_size], retain)
        return failures

    def close(self) -> None:
        """Disconnect cleanly, so that the broker sends no last will."""
        self.is_connected = False
        self._client.disconnect()
        with suppress(AttributeError):  # paho's thread clears its own reference as it ends
            self._client.loop_stop()

    def _publish_window(self, topic: str, payloads: Sequence[str], retain: bool) -> list[str]:
        """Publish one flow-control window of `payloads` on `topic`, and return the cause of each failure."""
        if not self.is_connected:
            return [CONNECTION_LOST] * len(payloads)
        message_ids = [self._client.publish(topic, payload, qos=1, retain=retain).mid for payload in payloads]
        with self._acknowledged:
            self._acknowledged.wait_for(
                lambda: len(self._reason_by_message_id) >= len(message_ids) or not self.is_connected,
                CONFIRM_TIMEOUT_SECONDS,
            )
            reasons = [self._reason_by_message_id.pop(message_id, None) for message_id in message_ids]
        timeout_cause = f"the broker confirms nothing within {CONFIRM_TIMEOUT_SECONDS:g} s"
        unconfirmed_cause = timeout_cause if self.is_connected else CONNECTION_LOST
        failures = []
        for reason in reasons:
            if reason is None:
                failures.append(unconfirmed_cause)
                self._abort_connection()
            elif reason.is_failure:
                failures.append(f"the broker refuses messages on {topic} ({reason})")
        return failures

    def _abort_connection(self) -> None:
        """Abort the connection with a TCP reset, or the kernel would still deliver what was counted as missed."""
        self.is_connected = False
        broker_socket: Any = self._client.socket()
        with suppress(OSError, AttributeError):
            broker_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            broker_socket.shutdown(socket.SHUT_RDWR)

    def _on_connect(self, _client: object, _data: object, _flags: object, reason: ReasonCode, properties: Any) -> None:
        """Record the CONNACK's `reason`, and the flow-control limit in its `properties`."""
        # A broker disconnects a client that exceeds its Receive Maximum, which paho does not apply.
        self._window_size = min(MAX_MESSAGES_IN_FLIGHT, getattr(properties, "ReceiveMaximum", MAX_MESSAGES_IN_FLIGHT))
        self.is_connected = not reason.is_failure
        self._connack = reason

    def _on_disconnect(self, *_: object) -> None:
        """Wake any publisher that waits for acknowledgements."""
        with self._acknowledged:
            self.is_connected = False
            self._acknowledged.notify_all()

    def _on_publish(self, _client: object, _data: object, message_id: int, reason: ReasonCode, _: object) -> None:
        """Record the broker's `reason` code for `message_id`."""
        with self._acknowledged:
            self._reason_by_message_id[message_id] = reason
            self._acknowledged.notify_all()


def _apply_settings(client: mqtt.Client, settings: MqttSettings, directory: Path) -> tuple[str, int]:
    """Give `client` the credentials and certificates of `settings`, and return the broker's host and port.

    Certificate paths are relative to `directory`.
    """
    try:
        url = urlsplit(settings.url.get_secret_value())
        if url.scheme not in _DEFAULT_PORTS or not url.hostname or url.path.strip("/") or url.query or url.fragment:
            raise ValueError
        address = url.hostname, url.port or _DEFAULT_PORTS[url.scheme]
    except ValueError:
        raise FlawlineError(
            "[mqtt] url must be mqtt://HOST or mqtts://USER:PASSWORD@HOST:PORT. In a password, write / ? # % as "
            "%2F %3F %23 %25."
        ) from None
    if url.username:
        client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
    tls_paths = [
        str(directory / path) if path else None
        for path in (settings.ca_file, settings.certificate_file, settings.key_file)
    ]
    if url.scheme == "mqtts":
        try:
            client.tls_set(ca_certs=tls_paths[0], certfile=tls_paths[1], keyfile=tls_paths[2])
        except (OSError, ssl.SSLError, ValueError) as error:
            raise FlawlineError(f"[mqtt] cannot load ca_file, certificate_file or key_file: {error}.") from error
    elif any(tls_paths):
        raise FlawlineError("[mqtt] has a certificate but no encryption. Begin its url with mqtts://.")
    return address
