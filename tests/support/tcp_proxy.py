"""A loopback TCP proxy that degrades the connections to one port."""

import socket
import struct
import time
from contextlib import suppress
from threading import Lock, Thread

HOST = "127.0.0.1"
_CHUNK_BYTES = 2**14
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
"""The SO_LINGER value with which closing a socket sends RST."""


class _Connection:
    def __init__(self, client, server):
        self.sockets, self.is_silent = (client, server), False


class TcpProxy:
    """Forwards connections from `port` to `target_port` until it is closed.

    Attributes:
        delay_seconds: The pause before each chunk of at most 16 KiB is forwarded, in both directions.
        bytes_per_second: The bandwidth of each connection in each direction, or None for no limit.
    """

    def __init__(self, target_port):
        self.delay_seconds, self.bytes_per_second = 0, None
        self._target_port, self._listener = target_port, socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._connections, self._lock = set(), Lock()
        Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset_connections()

    def reset_connections(self):
        """Send RST to both ends of every open connection, and return the number of connections."""
        with self._lock:
            for connection in self._connections:
                for endpoint in connection.sockets:
                    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    with suppress(OSError):
                        endpoint.shutdown(socket.SHUT_RD)  # Wakes the forwarding thread without sending FIN.
            return len(self._connections)

    def silence_connections(self):
        """Discard all further data of the open connections, as a NAT gateway does after losing its table.

        Neither end sees the other close. New connections work. Returns the number of connections.
        """
        with self._lock:
            for connection in self._connections:
                connection.is_silent = True
            return len(self._connections)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve_client, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve_client(self, client):
        with client, suppress(OSError), socket.create_connection((HOST, self._target_port)) as server:
            connection = _Connection(client, server)
            with self._lock:
                self._connections.add(connection)
            response_thread = Thread(target=self._forward_data, args=(connection, server, client), daemon=True)
            response_thread.start()
            self._forward_data(connection, client, server)
            response_thread.join()
            with self._lock:
                self._connections.remove(connection)

    def _forward_data(self, connection, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(_CHUNK_BYTES):
                bytes_per_second = self.bytes_per_second
                time.sleep(self.delay_seconds + (len(chunk) / bytes_per_second if bytes_per_second else 0))
                if not connection.is_silent:
                    destination.sendall(chunk)
        if not connection.is_silent:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RD)  # Ends the opposite direction, so that both sockets are closed.
