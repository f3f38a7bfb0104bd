"""A blocking connection for one SASL login, built on kafka-python's protocol parser and SASL mechanisms."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from aiokafka.conn import get_ip_port_afi
from kafka.net.sasl import get_sasl_mechanism
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from trailcast.errors import UsageError

_SOCKET_TIMEOUT_SECONDS = 5


class HandshakeResponse(NamedTuple):
    error_code: int
    mechanisms: list[str]


class SaslConnection:
    """Unlike kafka-python's client, it returns a response even if the broker disconnects right after sending it."""

    def __init__(self, connected_socket: socket.socket) -> None:
        self._socket, self._protocol = connected_socket, KafkaProtocol(client_id="trailcast")

    def send_handshake(self, mechanism_name: str = "") -> HandshakeResponse:
        """Every listener responds: with its SASL mechanisms, or with ILLEGAL_SASL_STATE if it has none."""
        response = self._send_request(SaslHandshakeRequest(mechanism=mechanism_name or "NONE", version=1))
        return HandshakeResponse(error_code=response.error_code, mechanisms=response.mechanisms)

    def send_credentials(self, mechanism_name: str, security_options: dict[str, Any]) -> bool:
        """Run the SASL exchange, after a successful handshake. Return whether the broker accepted the credentials."""
        mechanism = get_sasl_mechanism(mechanism_name)(**security_options)
        while not mechanism.is_done():
            response = self._send_request(SaslAuthenticateRequest(auth_bytes=mechanism.auth_bytes(), version=0))
            if response.error_code:
                return False
            mechanism.receive(response.auth_bytes)
        return True

    def _send_request(self, request: Any) -> Any:
        self._protocol.send_request(request)
        with suppress(OSError):  # A broker that has disconnected may have sent the reason first.
            self._socket.sendall(self._protocol.send_bytes())
        while data := self._socket.recv(4096):
            for _, response in self._protocol.receive_bytes(data):
                return response
        raise ConnectionResetError


@contextmanager
def open_sasl_connection(server: str, tls_context: ssl.SSLContext | None) -> Iterator[SaslConnection]:
    """Connect to `server` (HOST:PORT), in plain text if `tls_context` is None."""
    try:
        host, port, _ = get_ip_port_afi(server)
    except ValueError:
        raise UsageError(f"expected a broker as HOST:PORT, got {server!r}") from None
    with ExitStack() as stack:
        connected_socket = stack.enter_context(socket.create_connection((host, port), _SOCKET_TIMEOUT_SECONDS))
        if tls_context:
            tls_socket = tls_context.wrap_socket(connected_socket, server_hostname=host.rstrip("."))
            connected_socket = stack.enter_context(tls_socket)
        yield SaslConnection(connected_socket)
