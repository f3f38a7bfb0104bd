"""The topics and ACLs that each role needs, and topic creation."""

from collections.abc import Iterable

from kafka import KafkaAdminClient
from kafka.errors import KafkaError, TopicAuthorizationFailedError

from trailcast.errors import TrailcastError, UsageError
from trailcast.fed_agg.federation.identity import list_site_names
from trailcast.stream.kafka.admin import topic_config
from trailcast.stream.kafka.admin.acls import Acl, check_acls, find_missing_topics
from trailcast.stream.kafka.admin.topic_creation import (
    CREATION_TIMEOUT_MS,
    TopicSpec,
    check_replication,
    create_topics,
    repair_auto_created_topic,
)
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.errors import UnreachableError
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings, get_input_topics, load_hub_settings

ROLES = ("intake", "worker", "learner", "aggregator")
OPERATOR = "operator"
"""The principal that runs every command other than `run`."""
BATCH_TOPIC_KEY, STATE_TOPIC_KEY, POI_TOPIC_KEY = "packs", "state", "places"
"""The stored keys of `ChangelogMetadata.topic_ids`."""
_GATEWAY_ROLES = ("intake", "worker")
"""The roles whose HTTP API accepts events and looks up a user's worker."""


def plan_topics(settings: Settings, roles: Iterable[str] = ROLES) -> list[TopicSpec]:
    """Return the topics that `roles` read or write."""
    names, partition_count, selected_roles = settings.kafka.topic_names, settings.windows.partitions, set(roles)
    worker, learner, operator = ("worker",), ("learner",), (OPERATOR,)
    worker_and_operator = ("worker", OPERATOR)
    site_aggregator = ("aggregator",) if settings.kafka.site else ()
    is_hub = bool(settings.federation.trusted_keys) and not settings.kafka.site
    catalog_readers = worker_and_operator if is_hub else (*worker_and_operator, "aggregator")
    writers_by_input = {names.events: (*_GATEWAY_ROLES, OPERATOR), names.backfill: operator}
    metadata_roles = ("intake", "worker", *site_aggregator, OPERATOR)
    # Another deployment's output topics may have any partition count.
    output_setting = "" if settings.kafka.output_prefix else "partitions"
    input_topics = [
        TopicSpec(
            name=name,
            partitions=partition_count,
            config_profile="log" if name in writers_by_input else "",
            readers=("intake",),
            writers=writers_by_input.get(name, ()),
        )
        for name in get_input_topics(settings.kafka)
    ]
    service_topics = [
        # Name, partitions, profile, readers, writers, partition setting.
        TopicSpec(names.recommendations, partition_count, "output table", worker_and_operator, worker, output_setting),
        TopicSpec(names.trails, partition_count, "log", operator, worker, output_setting),
        TopicSpec(names.corrections, 1, "log", operator, worker),
        TopicSpec(names.rejected, 1, "log", operator, ("intake", "worker")),
        TopicSpec(
            names.event_batches,
            partition_count,
            "large log",
            worker_and_operator,
            ("intake", "worker", OPERATOR),
            "partitions",
        ),
        TopicSpec(names.metadata, 2, "table", metadata_roles, metadata_roles),
        TopicSpec(names.state, partition_count, "state", worker_and_operator, worker, "partitions"),
        TopicSpec(names.pois, partition_count, "pois", catalog_readers, worker, "partitions"),
        TopicSpec(names.examples, settings.rounds.shards, "large log", learner, worker, "shards"),
        TopicSpec(names.shards, 2, "table", learner, learner),
        TopicSpec(names.updates, 2, "table", ("learner", "aggregator", OPERATOR), ("learner", OPERATOR)),
        TopicSpec(names.models, 2, "table", ("worker", "learner", "aggregator", OPERATOR), ("aggregator",)),
    ]
    if is_hub:
        site_topics = map(names.get_site_topic, list_site_names(settings.federation.trusted_keys))
        service_topics += [TopicSpec(name, 2, "table", ("aggregator",), ()) for name in site_topics]
    return [topic for topic in input_topics + service_topics if selected_roles & {*topic.readers, *topic.writers}]


def list_acls(settings: Settings, roles: Iterable[str] = ROLES) -> list[Acl]:
    """Return the ACLs that `roles` need if the topics already exist."""
    prefix, selected_roles = settings.kafka.prefix, set(roles)
    acls = [_build_topic_acl(settings.kafka, topic, selected_roles) for topic in plan_topics(settings, selected_roles)]
    acls += [Acl("group", prefix + role, ("Read",)) for role in ROLES if role in selected_roles]
    is_site_aggregator = bool(settings.kafka.site) and "aggregator" in selected_roles
    if (selected_roles & {"intake", OPERATOR} or is_site_aggregator) and "worker" not in selected_roles:
        acls.append(Acl("group", prefix + "worker", ("Describe",)))
    if selected_roles & {"worker", OPERATOR} and "intake" not in selected_roles:
        acls.append(Acl("group", prefix + "intake", ("Describe",), optional=("Describe",)))
    if "learner" in selected_roles:
        acls.append(Acl("transactional id", prefix + "shard-", ("Write",), prefixed=True))
    transactional_roles = [role for role in ("aggregator", OPERATOR) if role in selected_roles]
    return acls + [Acl("transactional id", prefix + role, ("Write",)) for role in transactional_roles]


def list_model_acls(settings: KafkaSettings, action: str) -> list[Acl]:
    """Return the ACLs that `trailcast model ACTION` needs."""
    names = settings.topic_names
    request_acls = [
        Acl("topic", names.updates, ("Read", "Write")),
        Acl("transactional id", settings.prefix + OPERATOR, ("Write",)),
    ]
    acls_by_action = {
        "export": [Acl("topic", names.pois, ("Read",))],
        "import": [
            *request_acls,
            Acl("topic", names.pois, ("Read",)),
            Acl("topic", names.event_batches, ("Read", "Write")),
        ],
        "rollback": request_acls,
    }
    return [Acl("topic", names.models, ("Read",)), *acls_by_action.get(action, ())]


def list_hub_acls(settings: KafkaSettings) -> list[Acl]:
    """Return the ACLs that a site's aggregator needs on the hub."""
    hub_settings = load_hub_settings(settings)
    return [
        Acl("topic", hub_settings.topic_names.get_site_topic(settings.site), ("Read", "Write")),
        Acl("topic", hub_settings.topic_names.models, ("Read",)),
        Acl("transactional id", f"{hub_settings.prefix}site-{settings.site}", ("Write",)),
    ]


def ensure_topics(settings: Settings, roles: Iterable[str] = ROLES, update: bool = False) -> None:
    """Create the missing topics of `roles`, and raise for missing ACLs and incompatible topics.

    With `update`, existing topics get the expected configuration, whoever created them. Input topics that the user
    manages are never changed.
    """
    roles = tuple(roles)
    topics, kafka_settings = plan_topics(settings, roles), settings.kafka
    timeouts = {"request_timeout_ms": CREATION_TIMEOUT_MS, "connections_max_idle_ms": 2 * CREATION_TIMEOUT_MS}
    with connection.create_admin_client(kafka_settings, **timeouts) as admin:
        try:
            missing_names = find_missing_topics(admin, [topic.name for topic in topics])
            missing_topics = [topic for topic in topics if topic.name in missing_names]
            existing_topics = [topic for topic in topics if topic.name not in missing_names]
            if missing_inputs := [topic.name for topic in missing_topics if not topic.config_profile]:
                raise UsageError(f"--input-topics: there is no topic {', '.join(missing_inputs)}; correct or create it")
            auto_created_topics = _find_auto_created_topics(admin, existing_topics, kafka_settings)
            _check_partition_counts(admin, [topic for topic in existing_topics if topic not in auto_created_topics])
            for topic in auto_created_topics:
                repair_auto_created_topic(admin, topic, kafka_settings)
                existing_topics.remove(topic)
            create_topics(admin, missing_topics, kafka_settings)
            check_acls(admin, list_acls(settings, roles))
            _check_partition_counts(admin, missing_topics)  # Another process may have created them first.
            profiles_by_topic = {topic.name: topic.config_profile for topic in existing_topics}
            topic_config.reconcile_topic_configs(admin, profiles_by_topic, kafka_settings, update)
            check_replication(admin, [topic.name for topic in existing_topics if topic.config_profile], kafka_settings)
        except KafkaError as error:
            raise UnreachableError(
                f"Kafka at {kafka_settings.broker or connection.LOCAL_BROKER} accepted the connection, but a request "
                f"failed ({error}); every address in its advertised.listeners must be reachable from this host"
            ) from None


def fetch_topic_ids(admin: KafkaAdminClient, names: Iterable[str]) -> dict[str, str]:
    """Return Kafka's id of each existing topic, by name. A topic that is deleted and recreated gets a new id.

    Brokers before Kafka 2.8 have no ids. Their topics all get the id "None", so recreation appears as truncation.
    """
    descriptions = admin.describe_topics(list(names))
    for topic in descriptions:
        if topic["error_code"] == TopicAuthorizationFailedError.errno:
            raise TrailcastError(f"Kafka does not allow Read on topic {topic['name']}; see `trailcast topics`")
    return {topic["name"]: str(topic.get("topic_id")) for topic in descriptions if not topic["error_code"]}


def fetch_state_topic_ids(settings: KafkaSettings) -> dict[str, str]:
    """Return the ids of the topics on which the state depends, keyed as in `ChangelogMetadata.topic_ids`."""
    names = settings.topic_names
    keys_by_topic = {names.event_batches: BATCH_TOPIC_KEY, names.state: STATE_TOPIC_KEY, names.pois: POI_TOPIC_KEY}
    with connection.create_admin_client(settings) as admin:
        ids_by_topic = fetch_topic_ids(admin, keys_by_topic)
    if missing_topics := [topic for topic in keys_by_topic if topic not in ids_by_topic]:
        raise TrailcastError(f"there is no topic {missing_topics[0]}")
    return {keys_by_topic[topic]: topic_id for topic, topic_id in ids_by_topic.items()}


def _build_topic_acl(settings: KafkaSettings, topic: TopicSpec, roles: set[str]) -> Acl:
    names = settings.topic_names
    operations = ("Read",) * bool(roles & {*topic.readers}) + ("Write",) * bool(roles & {*topic.writers})
    optional_operations: tuple[str, ...] = ()
    if topic.name == names.events and "Write" in operations:
        optional_operations = ("Write",)
        if operations == optional_operations:  # The readiness check describes the topic, even without Write.
            operations = ("Describe", "Write")
    # The status page reads these topics for the backlog and the latest rejections.
    if topic.name in (names.event_batches, names.rejected) and roles & {*_GATEWAY_ROLES} and "Read" not in operations:
        operations, optional_operations = ("Read", *operations), ("Read",)
    validation_operations = ("DescribeConfigs",) * bool(topic.config_profile and roles & {*ROLES})
    return Acl(
        "topic", topic.name, operations + validation_operations, optional=optional_operations + validation_operations
    )


def _find_auto_created_topics(
    admin: KafkaAdminClient, topics: list[TopicSpec], settings: KafkaSettings
) -> list[TopicSpec]:
    """Return the topics that a broker with `auto.create.topics.enable` created for some client.

    Input topics are excluded, because a new retention could delete their records.
    """
    profiles = {topic.name: topic.config_profile for topic in topics if topic.name not in get_input_topics(settings)}
    names = topic_config.find_unconfigured_topics(admin, profiles, settings)
    return [topic for topic in topics if topic.name in names]


def _check_partition_counts(admin: KafkaAdminClient, topics: list[TopicSpec]) -> None:
    descriptions = admin.describe_topics([topic.name for topic in topics]) if topics else []
    partition_counts = {description["name"]: len(description["partitions"]) for description in descriptions}
    for topic in topics:
        actual_count = partition_counts[topic.name] or topic.partitions
        if topic.partition_setting and actual_count != topic.partitions:
            raise UsageError(
                f"topic {topic.name} has {actual_count} partitions, but --{topic.partition_setting} is "
                f"{topic.partitions}; user state depends on the partition count, so set --{topic.partition_setting} "
                f"{actual_count}, or start with empty state under another --prefix"
            )
        if topic.config_profile == "table" and actual_count < topic.partitions:
            raise UsageError(
                f"topic {topic.name} has {actual_count} partition, expected {topic.partitions}; add a partition"
            )
