"""Connection errors."""

from trailcast.errors import TrailcastError


class UnreachableError(TrailcastError):
    """Kafka or the OAuth token endpoint does not respond. A retry may succeed."""


class ConnectionRejectedError(UnreachableError):
    """The server responds, but rejects the TLS or SASL settings."""
