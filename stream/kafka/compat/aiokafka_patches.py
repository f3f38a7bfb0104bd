"""Options that aiokafka does not expose."""

from functools import partial

from aiokafka import client
from aiokafka.protocol.metadata import MetadataRequest


def disable_topic_auto_creation() -> None:
    """Stop every aiokafka client in this process from recreating a deleted topic with the broker's defaults."""
    client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)
