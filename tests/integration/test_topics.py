"""Topic creation and validation, on a Kafka broker."""

import json
import time

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from trailcast.ops.cli import main
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import topic_config, topics
from trailcast.stream.kafka.client import connection

WEEK_MS = "604800000"


class TopicAdmin:
    def __init__(self, address, prefix, capsys):
        self.address, self.prefix, self.capsys = address, prefix, capsys
        self.admin = AdminClient({"bootstrap.servers": address})

    def run_command(self, *flags):
        self.capsys.readouterr()
        status = main(["topics", "--broker", self.address, "--prefix", self.prefix, *flags])
        return status, self.capsys.readouterr().err

    def create_topic(self, name, config, partitions=4):
        name = self.prefix + name
        self.admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result()
        with connection.create_admin_client(build_settings({"broker": self.address}).kafka) as admin:
            admin.wait_for_topics([name], 60_000)

    def list_topics(self):
        all_topics = self.admin.list_topics(timeout=60).topics
        return {name.removeprefix(self.prefix) for name in all_topics if name.startswith(self.prefix)}

    def wait_for_config(self, name, key, value):
        """Return whether `key` has `value` within 30 s. Configuration changes propagate asynchronously."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            (described,) = self.admin.describe_configs([ConfigResource("topic", self.prefix + name)]).values()
            if described.result()[key].value == value:
                return True
        return False


@pytest.fixture
def topic_admin(broker, prefix, capsys):
    return TopicAdmin(broker.address, prefix, capsys)


def test_topics_are_created_as_listed_and_validate_without_warnings(topic_admin, capsys):
    assert main(["topics", "--json", "--prefix", topic_admin.prefix]) == 0
    expected_configs = {
        t["name"].removeprefix(topic_admin.prefix): t["config"] for t in json.loads(capsys.readouterr().out)["topics"]
    }
    assert [topic_admin.run_command("--create") for _ in range(2)] == [(0, "")] * 2
    assert topic_admin.list_topics() == set(expected_configs)
    for name, config in expected_configs.items():
        assert config.get("retention.ms") == WEEK_MS or 0 < int(config["max.compaction.lag.ms"]) < int(WEEK_MS) / 2
        assert topic_admin.wait_for_config(name, "cleanup.policy", config["cleanup.policy"])


@pytest.mark.parametrize(
    ("name", "profile", "key", "value"),
    [
        ("state", "state", "cleanup.policy", "delete"),
        ("state", "state", "cleanup.policy", "compact,delete"),
        ("state", "state", "max.message.bytes", "1048588"),
        ("trails", "log", "cleanup.policy", "compact"),
        ("trails", "log", "max.message.bytes", "100000"),
        ("packs", "large log", "message.timestamp.type", "CreateTime"),
    ],
)
def test_unsafe_topic_config_is_rejected_until_updated(topic_admin, name, profile, key, value):
    topic_admin.create_topic(
        name, (expected_config := topic_config.build_topic_configs(7 * 86400)[profile]) | {key: value}
    )
    status, stderr = topic_admin.run_command("--create", "--role=worker", "--retention=86400")
    assert status == 1 and f"{topic_admin.prefix}{name} has {key}={value}, expected" in stderr
    assert topic_admin.run_command("--update", "--role=worker")[0] == 0
    assert topic_admin.wait_for_config(name, key, expected_config[key])


def test_only_explicit_retention_updates_generated_topics(topic_admin):
    topic_admin.create_topic("trails", {"message.timestamp.type": "LogAppendTime", "retention.ms": "123456789"})
    assert topic_admin.run_command("--create")[0] == 0
    status, stderr = topic_admin.run_command("--create", "--retention=2592000")
    assert status == 0 and f"{topic_admin.prefix}trails has retention.ms=123456789" in stderr
    assert topic_admin.wait_for_config("events", "retention.ms", "2592000000")
    assert topic_admin.wait_for_config("state", "max.compaction.lag.ms", "740571428")

    assert f"{topic_admin.prefix}events has retention.ms=2592000000, but" in topic_admin.run_command("--create")[1]
    assert topic_admin.wait_for_config("events", "retention.ms", "2592000000")
    assert topic_admin.wait_for_config("trails", "retention.ms", "123456789")


def test_version_1_topics_are_upgraded_and_keep_their_retention(topic_admin):
    configs = topic_config.build_topic_configs(14 * 86400)
    topic_admin.create_topic("recommendations", configs["table"])
    topic_admin.create_topic("places", configs["pois"] | {"segment.bytes": str(2**24)})
    assert topic_admin.run_command("--create")[0] == 0
    assert topic_admin.wait_for_config("recommendations", "delete.retention.ms", "1209600000")
    assert topic_admin.wait_for_config("places", "segment.bytes", str(2**26))
    assert topic_admin.wait_for_config("places", "segment.ms", configs["pois"]["segment.ms"])
    assert {"corrections", "backfill", "metadata"} <= topic_admin.list_topics()
    assert "has replication factor 1, expected 3" in topic_admin.run_command("--create", "--replication-factor=3")[1]


def test_user_input_topics_are_neither_created_nor_altered(topic_admin):
    topic_admin.create_topic("visits", {"retention.ms": "123456789", "cleanup.policy": "compact"}, partitions=1)
    status, stderr = topic_admin.run_command(
        "--create", f"--input-topics={topic_admin.prefix}visits,{topic_admin.prefix}vists"
    )
    assert status == 2 and f"there is no topic {topic_admin.prefix}vists" in stderr
    assert topic_admin.list_topics() == {"visits"}

    status, stderr = topic_admin.run_command("--update", f"--input-topics={topic_admin.prefix}visits", "--retention=60")
    assert status == 0 and "may drop unread events" in stderr
    assert topic_admin.wait_for_config("visits", "retention.ms", "123456789")
    assert topic_admin.wait_for_config("events", "retention.ms", "60000")


@pytest.mark.parametrize(("name", "message"), [("state", "set --partitions 1"), ("models", "expected 2")])
def test_wrong_partition_count_is_rejected_before_topic_creation(topic_admin, name, message):
    topic_admin.create_topic(name, {"cleanup.policy": "compact"}, partitions=1)
    status, stderr = topic_admin.run_command("--create")
    assert status == 2 and message in stderr
    assert topic_admin.list_topics() == {name}


def test_acls_are_minimal_and_user_input_topics_are_not_writable():
    acls = {acl.name: acl for acl in topics.list_acls(build_settings({"input_topics": "first,second"}))}
    assert acls["first"].operations == acls["second"].operations == ("Read",)
    assert acls["trailcast.events"].optional == ("Write", "DescribeConfigs")
    assert {name for acl in acls.values() for name in acl.operations} == {"Read", "Write", "DescribeConfigs"}
