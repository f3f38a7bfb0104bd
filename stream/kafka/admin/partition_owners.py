"""Lookup of the workers and their partitions. A worker's client id in the consumer group is its HTTP URL."""

from typing import NamedTuple

from trailcast.stream.kafka.client import connection
from trailcast.stream.settings.kafka import KafkaSettings


class WorkerAssignment(NamedTuple):
    """The members of the worker group. During a rebalance, `urls_by_partition` is empty."""

    worker_urls: list[str]
    urls_by_partition: dict[int, str]


def fetch_worker_assignment(settings: KafkaSettings) -> WorkerAssignment:
    group_id = settings.prefix + "worker"
    with connection.create_admin_client(settings) as admin:
        members = admin.describe_groups([group_id])[group_id]["members"]
    return WorkerAssignment(
        worker_urls=sorted({member["client_id"] for member in members}),
        urls_by_partition={
            partition_index: member["client_id"]
            for member in members
            if member["member_assignment"]
            for topic in member["member_assignment"]["assigned_partitions"]
            for partition_index in topic["partitions"]
        },
    )
