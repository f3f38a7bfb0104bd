"""The settings that must be equal in all workers, because results would otherwise depend on a user's partition."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict

from trailcast.errors import UsageError
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.stores.metadata_store import SETTINGS_PARTITION, read_metadata, write_settings_metadata
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)
_METADATA_KEY = "settings"
_UNCHECKED_NAMES = ("history", "duplicate_horizon", "partitions", "timezone")
"""Stored for the commands that read the state. Workers may differ in them, or the topics are checked instead."""
_MEMBER_POLL_SECONDS = 0.5


def is_required(settings: Settings, roles: Iterable[str]) -> bool:
    """Return whether any of `roles` uses the shared settings. A site's aggregator uses them to select public POIs."""
    return any(role == "worker" or (role == "aggregator" and settings.kafka.site) for role in roles)


def store_shared_settings(settings: Settings) -> None:
    """Store this instance's values, or raise `UsageError` if a worker is running with other values."""
    stored_values, values = read_stored_settings(settings.kafka), _collect_values(settings)
    if differences := _describe_differences(stored_values, values):
        if not _wait_for_empty_worker_group(settings):
            raise _build_conflict_error(differences)
        log.warning("the shared settings have changed: %s", differences)
    if stored_values != values:
        write_settings_metadata(settings.kafka, {_METADATA_KEY: values})


def check_shared_settings(settings: Settings) -> None:
    """Raise `UsageError` if the stored values differ from this instance's."""
    if differences := _describe_differences(read_stored_settings(settings.kafka), _collect_values(settings)):
        raise _build_conflict_error(differences)


def read_stored_settings(settings: KafkaSettings) -> dict[str, Any]:
    """Return the values by setting name. There are none until a worker has started."""
    return msgspec.json.decode(read_metadata(settings, SETTINGS_PARTITION).get(_METADATA_KEY, b"{}"))


def _collect_values(settings: Settings) -> dict[str, Any]:
    values = asdict(settings.privacy) | asdict(settings.windows)
    values |= {"score": settings.recommendations.score, "timezone": settings.inputs.timezone}
    return {name: sorted(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _describe_differences(stored_values: dict[str, Any], values: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} is {value}, but {stored_values[name]} is stored"
        for name, value in values.items()
        if stored_values.get(name, value) != value and name not in _UNCHECKED_NAMES
    )


def _build_conflict_error(differences: str) -> UsageError:
    return UsageError(
        f"all workers must have the same settings: {differences}. Use the stored values, or stop every worker before "
        "starting one with new values"
    )


def _wait_for_empty_worker_group(settings: Settings) -> bool:
    """Return whether the group has no members. A killed worker remains a member until its session times out."""
    group_id = settings.kafka.prefix + "worker"
    deadline = time.monotonic() + settings.kafka.session_timeout + 2
    with connection.create_admin_client(settings.kafka) as admin:
        while admin.describe_groups([group_id])[group_id]["members"]:
            if time.monotonic() > deadline:
                return False
            time.sleep(_MEMBER_POLL_SECONDS)
    return True
