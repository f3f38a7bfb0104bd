"""`trailcast topics`: list or create the topics, and list the ACLs, that the service requires."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from trailcast.stream.kafka.admin import topic_config, topics
from trailcast.stream.kafka.admin.acls import Acl
from trailcast.stream.kafka.admin.topic_creation import MAX_DEFAULT_REPLICATION_FACTOR, build_durability_config
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("kafka", "windows", "rounds", "federation")
_PRINCIPALS = (*topics.ROLES, topics.OPERATOR)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--create", action="store_true", help="create missing topics and validate existing ones")
    parser.add_argument("--update", action="store_true", help="also apply the listed configuration to existing topics")
    parser.add_argument(
        "--role", action="append", choices=_PRINCIPALS, help="restrict to this role; operator covers the other commands"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace, settings: Settings) -> None:
    roles, kafka = args.role or _PRINCIPALS, settings.kafka
    configs = topic_config.build_topic_configs(kafka.retention, kafka.topic_overrides)
    replication_factor = kafka.replication_factor or MAX_DEFAULT_REPLICATION_FACTOR
    durability_config = build_durability_config(replication_factor, kafka)
    if args.create or args.update:
        topics.ensure_topics(settings, roles, args.update)
    managed_topics = [topic for topic in topics.plan_topics(settings, roles) if topic.config_profile]
    acls = topics.list_acls(settings, roles)
    hub_acls = topics.list_hub_acls(settings.kafka) if settings.kafka.site and "aggregator" in roles else []
    if args.json:
        requirements = {
            "topics": [
                {"name": topic.name, "partitions": topic.partitions, "config": configs[topic.config_profile]}
                for topic in managed_topics
            ],
            "replication": {"factor": replication_factor, "config": durability_config},
            "rights": [_describe_acl(acl) for acl in acls],
            "hub_rights": [_describe_acl(acl) for acl in hub_acls],
        }
        print(json.dumps(requirements, indent=2))
        return
    print("Topics")
    for topic in managed_topics:
        config = " ".join(f"{name}={value}" for name, value in sorted(configs[topic.config_profile].items()))
        print(f"  {topic.name}  partitions={topic.partitions} {config}")
    durability = "".join(f" {name}={value}" for name, value in durability_config.items())
    print(f"  Each topic, if the cluster has enough brokers: replication.factor={replication_factor}{durability}")
    _print_acls("Groups and access rights", acls)
    if hub_acls:
        _print_acls("Access rights on the hub", hub_acls)


def _describe_acl(acl: Acl) -> dict[str, Any]:
    """Return `acl` as `--json` prints it. The keys are a public interface."""
    return {
        "resource": acl.resource,
        "name": acl.name,
        "operations": acl.operations,
        "prefixed": acl.prefixed,
        "optional": acl.optional,
    }


def _print_acls(title: str, acls: Iterable[Acl]) -> None:
    print(f"\n{title}")
    for acl in acls:
        resource_type = acl.resource + (" prefix" if acl.prefixed else "")
        print(f"  {resource_type:24} {acl.name:28} {', '.join(acl.operations)}")
