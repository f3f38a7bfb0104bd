"""Limits `accept_loss` to one incident, even if the setting is left on."""

import time

import msgspec

from trailcast.stream.kafka.stores.metadata_store import SETTINGS_PARTITION, read_metadata, write_settings_metadata
from trailcast.stream.settings.kafka import KafkaSettings

_KEY_PREFIX = "accepted-loss/"
_INCIDENT_SECONDS = 3600
"""Losses in different partitions that are accepted within this time belong to one incident."""


def is_acceptance_used(settings: KafkaSettings, partition_index: int) -> bool:
    """Return whether a loss in this partition would be a second incident since `reset_acceptance`."""
    times = _read_acceptance_times(settings)
    first_time = min(times.values(), default=time.time())
    return f"{_KEY_PREFIX}{partition_index}" in times or time.time() > first_time + _INCIDENT_SECONDS


def record_acceptance(settings: KafkaSettings, partition_index: int) -> None:
    write_settings_metadata(settings, {f"{_KEY_PREFIX}{partition_index}": time.time()})


def reset_acceptance(settings: KafkaSettings) -> None:
    """Make `accept_loss` effective again. Call it when a worker starts without that setting."""
    if keys := _read_acceptance_times(settings).keys():
        write_settings_metadata(settings, dict.fromkeys(keys))


def _read_acceptance_times(settings: KafkaSettings) -> dict[str, float]:
    values = read_metadata(settings, SETTINGS_PARTITION)
    return {key: msgspec.json.decode(value) for key, value in values.items() if key.startswith(_KEY_PREFIX)}
