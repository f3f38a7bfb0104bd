"""The expected configuration of each topic profile, and the validation of existing topics against it."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource, ConfigResourceType

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.client.connection import MAX_INTERNAL_RECORD_BYTES
from trailcast.stream.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)
TopicConfig = dict[str, str]
_MIN_MESSAGE_LIMIT_BYTES = 1_000_000
_UPDATE_HINT = "`trailcast topics --update` applies the configuration that `trailcast topics` lists"


def build_topic_configs(retention_seconds: float, overrides: TopicConfig | None = None) -> dict[str, TopicConfig]:
    """Return the expected configuration by profile. The empty profile is for input topics that the user manages."""
    retention_ms = round(retention_seconds * 1000)
    segment_ms = max(retention_ms // 7, 100)
    common_config = {
        # The broker's timestamp is the workers' stream time, and makes retention independent of a visit's age.
        "message.timestamp.type": "LogAppendTime",
        "segment.ms": str(segment_ms),
        "max.message.bytes": str(2**20 + 12),
    }
    log_config = common_config | {
        "cleanup.policy": "delete",
        "retention.ms": str(retention_ms),
        "retention.bytes": "-1",
    }
    table_config = common_config | {
        "cleanup.policy": "compact",
        "segment.bytes": str(2**26),  # Confluent Cloud's minimum is 50 MiB.
        # A tombstone's key is a user id, and only the second compaction removes it. Both fit within the retention.
        "max.compaction.lag.ms": str(2 * segment_ms),
        "delete.retention.ms": str(segment_ms),
    }
    large_records = {"max.message.bytes": str(MAX_INTERNAL_RECORD_BYTES)}
    configs = {
        "": {},
        "log": log_config,
        "large log": log_config | large_records,
        "table": table_config,
        # A consumer that is up to `retention` behind must still see each erasure.
        "output table": table_config | {"delete.retention.ms": str(retention_ms)},
        # The lag gives a worker time to overwrite a stale row before compaction could retain it as the last value.
        "state": table_config | large_records | {"min.compaction.lag.ms": str(min(segment_ms, 600_000))},
        "pois": table_config | large_records,
    }
    return {profile: apply_overrides(config, overrides or {}) for profile, config in configs.items()}


def apply_overrides(config: TopicConfig, overrides: TopicConfig) -> TopicConfig:
    """Replace the values of the keys that `config` has. An empty value removes the key.

    >>> apply_overrides({"a": "1", "b": "2"}, {"a": "", "b": "3", "c": "4"})
    {'b': '3'}
    """
    return {key: value for key, default in config.items() if (value := overrides.get(key, default))}


def get_segment_roll_seconds(retention_seconds: float) -> float:
    """Return the interval at which an idle compacted topic needs a record, so that Kafka rolls and compacts it."""
    return min(retention_seconds / 14, 3600)


def reconcile_topic_configs(
    admin: KafkaAdminClient, profiles_by_topic: Mapping[str, str], settings: KafkaSettings, update: bool
) -> None:
    """Raise for topics whose configuration would lose data, and warn of those with a different retention.

    With `update`, the expected configuration is applied first. Without it, a non-default retention is applied only to
    topics that still have a generated configuration. The default retention is never applied implicitly, so that
    omitting --retention cannot delete records. A configuration that an earlier release generated is upgraded.
    """
    is_custom_retention, overrides = settings.retention != KafkaSettings().retention, settings.topic_overrides
    errors: list[str] = []
    warnings: list[str] = []
    for topic, entries in _describe_topic_configs(admin, list(profiles_by_topic)).items():
        profile, actual = profiles_by_topic[topic], _get_config_values(entries)
        expected = build_topic_configs(settings.retention, overrides)[profile]
        generated_retention = _find_generated_retention(actual, profile, overrides)
        retention = (
            settings.retention if update or (is_custom_retention and generated_retention) else generated_retention
        )
        new_config = build_topic_configs(retention, overrides)[profile] if retention else {}
        if not new_config.items() <= actual.items():
            if alter_error := alter_topic_config(admin, topic, new_config):
                (errors if update else warnings).append(f"{topic} could not be changed ({alter_error})")
            else:
                log.info("updated the configuration of topic %s for --retention %g", topic, retention)
                actual |= new_config
        errors += [f"{topic} has {error}" for error in _find_config_errors(actual, expected)]
        warnings += [f"{topic} has {warning}" for warning in _find_config_warnings(actual, expected)]
    if errors:
        raise TrailcastError(f"these topics would lose data: {'; '.join(errors)}. {_UPDATE_HINT}")
    for warning in warnings:
        log.warning("topic %s", warning)


def find_unconfigured_topics(
    admin: KafkaAdminClient, profiles_by_topic: Mapping[str, str], settings: KafkaSettings
) -> set[str]:
    """Return the topics that have no topic-level setting, and that would lose data with the broker's defaults."""
    configs = build_topic_configs(settings.retention, settings.topic_overrides)
    return {
        topic
        for topic, entries in _describe_topic_configs(admin, list(profiles_by_topic)).items()
        if all(entry["config_source"] != "DYNAMIC_TOPIC_CONFIG" for entry in entries.values())
        and any(_find_config_errors(_get_config_values(entries), configs[profiles_by_topic[topic]]))
    }


def _find_config_errors(actual: TopicConfig, expected: TopicConfig) -> Iterator[str]:
    if not expected:
        return
    required_keys = ["cleanup.policy"]
    if expected["cleanup.policy"] == "delete":
        required_keys.append("message.timestamp.type")
    for key in required_keys:
        if actual.get(key, expected[key]) != expected[key]:
            yield f"{key}={actual[key]}, expected {expected[key]}"
    has_large_records = expected["max.message.bytes"] == str(MAX_INTERNAL_RECORD_BYTES)
    min_limit_bytes = MAX_INTERNAL_RECORD_BYTES if has_large_records else _MIN_MESSAGE_LIMIT_BYTES
    if int(actual.get("max.message.bytes", min_limit_bytes)) < min_limit_bytes:
        yield f"max.message.bytes={actual['max.message.bytes']}, expected at least {min_limit_bytes}"


def _find_config_warnings(actual: TopicConfig, expected: TopicConfig) -> Iterator[str]:
    for key in (
        "retention.ms",
        "max.compaction.lag.ms",
        "min.compaction.lag.ms",
        "delete.retention.ms",
        "retention.bytes",
    ):
        if key in expected and actual.get(key, expected[key]) != expected[key]:
            yield f"{key}={actual[key]}, but --retention implies {expected[key]}; {_UPDATE_HINT}"
            break
    if not expected and "compact" in actual.get("cleanup.policy", ""):
        yield "cleanup.policy=compact, so Kafka may drop unread events that share a key"
    if actual.get("unclean.leader.election.enable") == "true":
        yield "unclean.leader.election.enable=true, so a broker failure may lose acknowledged records"


def _find_generated_retention(actual: TopicConfig, profile: str, overrides: TopicConfig) -> float | None:
    """Return the retention in seconds for which this or an earlier release generates `actual`, if there is one."""
    segment_ms = int(actual.get("segment.ms", 0))
    exact_key = "retention.ms" if "log" in profile else "delete.retention.ms"
    version_1_values = {
        "output table": {"delete.retention.ms": str(segment_ms)},
        "pois": {"segment.bytes": str(2**24)},
    }.get(profile, {})
    for retention_ms in (int(actual.get(exact_key, 0)), 7 * segment_ms):
        config = build_topic_configs(retention_ms / 1000, overrides)[profile]
        if config.items() <= actual.items() or (config | version_1_values).items() <= actual.items():
            return retention_ms / 1000
    return None


def _describe_topic_configs(admin: KafkaAdminClient, topics: list[str]) -> dict[str, dict[str, Any]]:
    """Return the configuration entries of each topic on which the client has DescribeConfigs."""
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
    descriptions = admin.describe_configs(resources, config_filter="all").get("topic", {}) if topics else {}
    return {topic: entries for topic, entries in descriptions.items() if entries}


def _get_config_values(entries: dict[str, Any]) -> TopicConfig:
    return {key: entry["value"] for key, entry in entries.items()}


def alter_topic_config(admin: KafkaAdminClient, topic: str, config: TopicConfig) -> str:
    """Apply `config`. Return the error message, or an empty string on success."""
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, config)
    result = admin.alter_configs([resource], raise_on_unknown=False)["topic"][topic]
    if result == "OK":
        return ""
    return "the AlterConfigs ACL is required" if "Authorization" in result else result
