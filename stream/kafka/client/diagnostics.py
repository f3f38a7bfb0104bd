"""Diagnosis of failed connections.

The client libraries retry silently whatever the cause, and kafka-python discards a response if the broker disconnects
after it. So this module attempts one login on a socket of its own. Only an explicit response counts as a rejection:
a broker that just disconnects may be starting or stopping.
"""

import socket
import ssl
from typing import Any

from kafka.errors import IllegalSaslStateError, KafkaError

from trailcast.stream.kafka.client import security
from trailcast.stream.kafka.client.errors import ConnectionRejectedError
from trailcast.stream.kafka.compat.sasl_connection import SaslConnection, open_sasl_connection
from trailcast.stream.settings.kafka import KafkaSettings


def probe_broker(settings: KafkaSettings, server: str) -> bool:
    """Return True if `server` accepts `settings` and False if it is unreachable.

    Raises:
        ConnectionRejectedError: The broker responds and rejects the settings.
    """
    security_options = security.build_security_options(settings, blocking=True)
    try:
        with open_sasl_connection(server, security_options["ssl_context"]) as connection:
            if not (cause := _diagnose_login(connection, settings, security_options)):
                return True
    except (TimeoutError, ConnectionRefusedError, socket.gaierror):
        return False
    except (OSError, KafkaError) as error:
        cause = _diagnose_certificate(settings, error) or _diagnose_protocol(settings, server)
    if cause:
        raise ConnectionRejectedError(f"Kafka at {server} {cause}")
    return False


def _diagnose_login(connection: SaslConnection, settings: KafkaSettings, security_options: dict[str, Any]) -> str:
    """Log in, and return the cause of the rejection, or an empty string on success."""
    handshake = connection.send_handshake(settings.sasl)
    if handshake.error_code == IllegalSaslStateError.errno:
        return "does not support SASL on this port; omit --sasl, or use its SASL port" if settings.sasl else ""
    if handshake.error_code:
        return f"requires authentication; pass --sasl with one of {', '.join(sorted(handshake.mechanisms))}"
    if connection.send_credentials(settings.sasl, security_options):
        return ""
    if settings.sasl == "OAUTHBEARER":
        return f"rejected the token from {settings.oauth_token_file or settings.oauth_url}; it may have expired"
    return f"rejected the user name or password of {settings.sasl_username} ({settings.sasl})"


def _diagnose_certificate(settings: KafkaSettings, error: Exception) -> str:
    """Return the cause if `error` concerns the broker's or the client's certificate, or else an empty string."""
    if isinstance(error, ssl.SSLCertVerificationError):
        fix = "use the host name in its certificate" if "mismatch" in error.verify_message else "check --tls-ca"
        return f"has a certificate that is not trusted ({error.verify_message.rstrip('.')}); {fix}"
    reason = getattr(error, "reason", None) or ""
    if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
        if settings.tls_cert:
            return f"rejected the client certificate {settings.tls_cert}"
        return "requires a client certificate; pass --tls-cert and --tls-key"
    return ""


def _diagnose_protocol(settings: KafkaSettings, server: str) -> str:
    """Connect with the opposite TLS setting, without credentials. Return the cause if that works, or else ""."""
    try:
        with open_sasl_connection(server, None if settings.uses_tls else ssl.create_default_context()) as connection:
            if not settings.uses_tls:
                return "requires TLS; pass --tls"
            connection.send_handshake()
    except ssl.SSLCertVerificationError:
        return "requires TLS; pass --tls-ca with the CA of its certificate"
    except (OSError, KafkaError):
        return ""
    return "does not support TLS on this port; use its TLS port" + (
        ", or pass --sasl-plaintext" if settings.sasl else ""
    )
