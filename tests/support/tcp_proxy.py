"""A TCP proxy on loopback whose connections a test can interrupt and restore."""

import select
import socket
import threading
from contextlib import suppress


class TcpProxy:
    """A loopback proxy from `port` to `server_port`, whose connections a test can break."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._peer_by_socket = {}
        self._abandoned_sockets = []
        self._is_connected = True
        self._is_closing = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._relay_traffic, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closing = True
        self._thread.join()
        for endpoint in (*self._peer_by_socket, *self._abandoned_sockets, self._listener):
            endpoint.close()

    def disconnect(self, silently):
        """Drop all connections and refuse new ones. If `silently`, the peers get no FIN, as with a pulled cable."""
        with self._lock:
            for endpoint in () if silently else self._peer_by_socket:
                with suppress(OSError):
                    endpoint.shutdown(socket.SHUT_RDWR)
            self._abandoned_sockets += self._peer_by_socket
            self._peer_by_socket = {}
            self._is_connected = False

    def reconnect(self):
        """Accept new connections again. Those from before `disconnect` stay unusable."""
        self._is_connected = True

    def _relay_traffic(self):
        while not self._is_closing:
            readable = select.select([self._listener, *self._peer_by_socket], [], [], 0.02)[0]
            with self._lock:
                for endpoint in readable:
                    if endpoint is self._listener:
                        self._accept_client()
                    elif endpoint in self._peer_by_socket:
                        self._forward_data(endpoint)

    def _accept_client(self):
        client = self._listener.accept()[0]
        if not self._is_connected:
            return client.close()
        server = socket.create_connection(("127.0.0.1", self._server_port))
        self._peer_by_socket |= {client: server, server: client}

    def _forward_data(self, endpoint):
        with suppress(OSError):
            if data := endpoint.recv(1 << 16):
                return self._peer_by_socket[endpoint].sendall(data)
        for closed_socket in (endpoint, self._peer_by_socket.pop(endpoint)):
            self._peer_by_socket.pop(closed_socket, None)
            closed_socket.close()
