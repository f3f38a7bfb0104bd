"""A single-node Apache Kafka broker on loopback, used when no `--broker` is given."""

from trailcast.ops.broker.jars import JarsUnavailableError
from trailcast.ops.broker.local import LocalBroker, find_free_port

__all__ = ["JarsUnavailableError", "LocalBroker", "find_free_port"]
