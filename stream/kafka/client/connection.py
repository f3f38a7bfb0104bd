"""Construction of Kafka clients with the service's connection settings and defaults."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaConnectionError, KafkaTimeoutError

from trailcast.stream.kafka.client import diagnostics, security
from trailcast.stream.kafka.client.errors import ConnectionRejectedError, UnreachableError
from trailcast.stream.kafka.compat.aiokafka_patches import disable_topic_auto_creation
from trailcast.stream.kafka.compat.kafka_python_patches import GroupConsumer
from trailcast.stream.settings.kafka import KafkaSettings

LOCAL_BROKER = "127.0.0.1:9092"
MAX_INTERNAL_RECORD_BYTES = 8 * 2**20
_COMMON_CLIENT_CONFIG = {"reconnect_backoff_max_ms": 2000, "bootstrap_timeout_ms": 10_000}
MAX_FETCH_BYTES = 4 * 2**20
"""A fetch response must arrive within the request timeout, even on a slow link."""
_MIN_REQUEST_TIMEOUT_SECONDS = 12
_READ_TIMEOUT_SECONDS = 60
_POSITION_TIMEOUT_MS = 30_000
_GROUP_MAX_IDLE_MS = 3_600_000
_verified_settings: set[KafkaSettings] = set()
"""The settings that a broker has accepted, which need no probe before the next connection."""

disable_topic_auto_creation()


def get_request_timeout(settings: KafkaSettings) -> float:
    """Return the seconds after which a connection that does not respond is replaced.

    It exceeds the session timeout, for which a request to join a group may wait on a member that has died.
    """
    return max(settings.session_timeout + 2, _MIN_REQUEST_TIMEOUT_SECONDS)


def get_bootstrap_servers(settings: KafkaSettings) -> list[str]:
    return [server.strip() for server in (settings.broker or LOCAL_BROKER).split(",")]


def build_unreachable_error(settings: KafkaSettings) -> UnreachableError:
    return UnreachableError(
        f"Kafka is unreachable at {settings.broker or LOCAL_BROKER}; start `trailcast run`, or pass --broker"
    )


def build_client_options(settings: KafkaSettings, blocking: bool = False) -> dict[str, Any]:
    """Return connection options for aiokafka, or for kafka-python if `blocking`."""
    request_timeout_ms = round(get_request_timeout(settings) * 1000)
    return {
        "bootstrap_servers": get_bootstrap_servers(settings),
        "request_timeout_ms": request_timeout_ms,
        # After a network failure, idle connections then expire together, instead of each costing a request timeout.
        "connections_max_idle_ms": request_timeout_ms + 1,
        **security.build_security_options(settings, blocking),
    }


def create_admin_client(settings: KafkaSettings, **config: Any) -> KafkaAdminClient:
    return _create_client(KafkaAdminClient, settings, **config)


def create_consumer(settings: KafkaSettings, group: str | None = None, **config: Any) -> KafkaConsumer:
    """Return a read-committed consumer without auto-commit. Its group id is the prefix + `group`."""
    defaults = {
        "group_id": group and settings.prefix + group,
        "metrics_enabled": False,
        "enable_auto_commit": False,
        "allow_auto_create_topics": False,
        "auto_offset_reset": "earliest",
        "fetch_max_bytes": MAX_FETCH_BYTES,
        "isolation_level": "read_committed",
        "session_timeout_ms": round(settings.session_timeout * 1000),
        "heartbeat_interval_ms": round(settings.session_timeout * 200),
    }
    if group:  # kafka-python also closes a connection as idle while a request to join the group is pending.
        defaults["connections_max_idle_ms"] = _GROUP_MAX_IDLE_MS
    return _create_client(GroupConsumer if group else KafkaConsumer, settings, **defaults | config)


def create_producer(settings: KafkaSettings, **config: Any) -> KafkaProducer:
    """Return an idempotent producer that waits for all replicas. `config` overrides the defaults."""
    defaults = {
        "metrics_enabled": False,
        "allow_auto_create_topics": False,
        "max_request_size": MAX_INTERNAL_RECORD_BYTES,
        "batch_size": 2**18,
    }
    return _create_client(KafkaProducer, settings, **defaults | config)


def read_to_end(consumer: KafkaConsumer, partitions: list[TopicPartition]) -> Iterator[Any]:
    """Yield the records from the consumer's positions up to the current end offsets of `partitions`."""
    end_offsets = consumer.end_offsets(partitions)
    last_record_time = time.monotonic()
    while any(
        (consumer.position(partition, _POSITION_TIMEOUT_MS) or 0) < end for partition, end in end_offsets.items()
    ):
        for records in consumer.poll(100).values():
            last_record_time = time.monotonic()
            yield from records
        if time.monotonic() > last_record_time + _READ_TIMEOUT_SECONDS:
            raise UnreachableError(f"Kafka returned no record of {partitions[0].topic} for {_READ_TIMEOUT_SECONDS} s")


def get_consumer_lag(consumer: KafkaConsumer, partitions: Iterable[TopicPartition]) -> int:
    """Return the number of records after the consumer's positions in `partitions`, as of its last fetch."""
    end_offsets = {partition: consumer.highwater(partition) for partition in partitions}
    return sum(max(end - (consumer.position(partition, 0) or end), 0) for partition, end in end_offsets.items() if end)


def _create_client(client_class: Any, settings: KafkaSettings, **config: Any) -> Any:
    if settings not in _verified_settings:
        _verify_settings(settings)
    try:
        return client_class(**build_client_options(settings, blocking=True) | _COMMON_CLIENT_CONFIG | config)
    except (KafkaTimeoutError, KafkaConnectionError):
        _verify_settings(settings)
        raise build_unreachable_error(settings) from None


def _verify_settings(settings: KafkaSettings) -> None:
    """Raise `ConnectionRejectedError`, with the cause, if a broker rejects `settings` and none accepts them."""
    _verified_settings.discard(settings)
    rejection = None
    for server in get_bootstrap_servers(settings):
        try:
            if diagnostics.probe_broker(settings, server):
                _verified_settings.add(settings)
                return
        except ConnectionRejectedError as error:
            rejection = error
    if rejection:
        raise rejection
