"""Topic creation, with errors that name the settings that a cluster's policy refuses."""

import logging
from typing import Any, NamedTuple

from kafka import KafkaAdminClient
from kafka.errors import (
    InvalidConfigurationError,
    InvalidPartitionsError,
    InvalidRequestError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.admin import topic_config
from trailcast.stream.kafka.admin.topic_config import TopicConfig
from trailcast.stream.settings.kafka import ADJUSTABLE_TOPIC_KEYS, KafkaSettings

log = logging.getLogger(__name__)
CREATION_TIMEOUT_MS = 30_000
MAX_DEFAULT_REPLICATION_FACTOR = 3
_SUCCESS_CODES = (0, TopicAlreadyExistsError.errno)
_POLICY_ERROR_CODES = (PolicyViolationError.errno, InvalidConfigurationError.errno, InvalidRequestError.errno)


class TopicSpec(NamedTuple):
    """A topic and the roles that use it.

    Attributes:
        partitions: The partition count with which the topic is created.
        config_profile: A key of `build_topic_configs`; empty for an input topic that the user manages.
        partition_setting: The setting that the topic's partition count must equal, if any.
    """

    name: str
    partitions: int
    config_profile: str
    readers: tuple[str, ...]
    writers: tuple[str, ...]
    partition_setting: str = ""


def build_durability_config(replication_factor: int, settings: KafkaSettings) -> TopicConfig:
    """Return the configuration with which a topic tolerates the loss of one replica."""
    config = {"min.insync.replicas": str(max(replication_factor - 1, 1))}
    return topic_config.apply_overrides(config, settings.topic_overrides)


def create_topics(admin: KafkaAdminClient, topics: list[TopicSpec], settings: KafkaSettings) -> None:
    """Create `topics`, and wait until they have leaders. A topic that already exists is not an error."""
    if not topics:
        return
    replication_factor = _resolve_replication_factor(admin, settings)
    configs_by_profile = topic_config.build_topic_configs(settings.retention, settings.topic_overrides)
    new_topics: dict[str, Any] = {
        topic.name: {
            "num_partitions": topic.partitions,
            "replication_factor": replication_factor,
            "configs": configs_by_profile[topic.config_profile] | build_durability_config(replication_factor, settings),
        }
        for topic in topics
    }
    if failures := _request_creation(admin, new_topics):
        reason = failures[0].get("error_message") or for_code(failures[0]["error_code"]).message
        rejected_names = [result["name"] for result in failures if result["error_code"] in _POLICY_ERROR_CODES]
        advice = _explain_rejection(admin, {name: new_topics[name] for name in rejected_names})
        raise TrailcastError(
            f"there is no topic {', '.join(sorted(result['name'] for result in failures))}, and Kafka rejected its "
            f"creation ({reason.rstrip('.')}); {advice or '`trailcast topics` lists the required topics'}"
        )
    admin.wait_for_topics(list(new_topics), CREATION_TIMEOUT_MS)


def repair_auto_created_topic(admin: KafkaAdminClient, topic: TopicSpec, settings: KafkaSettings) -> None:
    """Give a topic that has the broker's defaults its partition count and configuration."""
    actual_count = len(admin.describe_topics([topic.name])[0]["partitions"])
    error_message = ""
    if actual_count < topic.partitions:
        error_code = admin.create_partitions({topic.name: topic.partitions}, raise_errors=False).results[0].error_code
        if error_code not in (0, InvalidPartitionsError.errno):  # Another process may have added them.
            error_message = f"adding partitions failed with {for_code(error_code).message}"
    elif actual_count > topic.partitions and topic.partition_setting:
        error_message = f"it has {actual_count} partitions, expected {topic.partitions}"
    config = topic_config.build_topic_configs(settings.retention, settings.topic_overrides)[topic.config_profile]
    if error_message := error_message or topic_config.alter_topic_config(admin, topic.name, config):
        raise TrailcastError(
            f"topic {topic.name} was created with the broker's defaults and cannot be repaired ({error_message}); "
            "delete it and run `trailcast topics --create`"
        )
    log.warning("topic %s was created with the broker's defaults; applied the service's configuration", topic.name)
    admin.wait_for_topics([topic.name], CREATION_TIMEOUT_MS)


def check_replication(admin: KafkaAdminClient, topic_names: list[str], settings: KafkaSettings) -> None:
    """Warn of each topic that has fewer replicas than a new topic would get."""
    if not topic_names:
        return
    expected_count = _resolve_replication_factor(admin, settings)
    for topic in admin.describe_topics(topic_names):
        replica_counts = [len(partition["replica_nodes"]) for partition in topic["partitions"]]
        if (actual_count := min(replica_counts, default=expected_count)) < expected_count:
            log.warning(
                "topic %s has replication factor %d, expected %d, so a broker failure may lose acknowledged records; "
                "reassign its partitions, or set --replication-factor",
                topic["name"],
                actual_count,
                expected_count,
            )


def _resolve_replication_factor(admin: KafkaAdminClient, settings: KafkaSettings) -> int:
    return settings.replication_factor or min(len(admin.describe_cluster()["brokers"]), MAX_DEFAULT_REPLICATION_FACTOR)


def _request_creation(
    admin: KafkaAdminClient, new_topics: dict[str, Any], validate_only: bool = False
) -> list[dict[str, Any]]:
    """Return the results of the topics that Kafka refused."""
    response = admin.create_topics(new_topics, validate_only=validate_only, raise_errors=False, wait_for_metadata=False)
    return [result for result in response["topics"] if result["error_code"] not in _SUCCESS_CODES]


def _explain_rejection(admin: KafkaAdminClient, rejected_topics: dict[str, Any]) -> str:
    """Validate each setting alone, and return advice that names the refused ones. A policy's message may not."""
    rejected_settings = set()
    for name, options in rejected_topics.items():
        if _request_creation(admin, {name: options | {"configs": {}}}, validate_only=True):
            return (
                f"the cluster refuses {options['num_partitions']} partitions or replication factor "
                f"{options['replication_factor']}; set --partitions or --replication-factor"
            )
        rejected_settings |= {
            (key, value)
            for key, value in options["configs"].items()
            if _request_creation(admin, {name: options | {"configs": {key: value}}}, validate_only=True)
        }
    if not rejected_settings:
        return ""
    advice = f"the cluster refuses {', '.join(f'{key}={value}' for key, value in sorted(rejected_settings))}"
    if all(key in ADJUSTABLE_TOPIC_KEYS for key, _ in rejected_settings):
        advice += "; pass --topic-config KEY=VALUE with a value that it allows, or KEY= to leave the key unset"
    return advice
