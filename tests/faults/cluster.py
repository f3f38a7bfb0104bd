"""Local Kafka clusters for the long run."""

import uuid
from base64 import urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor

from trailcast.ops.broker import LocalBroker, find_free_port

FAST_CLEANUP_CONFIG = {
    "log.cleaner.backoff.ms": 500,
    "log.retention.check.interval.ms": 500,
    "log.initial.task.delay.ms": 500,
}


def create_brokers(directory, broker_count, auto_create_topics=False):
    """Return `broker_count` brokers that form one cluster. They are not started."""
    common_config = FAST_CLEANUP_CONFIG | {"auto.create.topics.enable": auto_create_topics}
    if broker_count == 1:
        return [LocalBroker(directory / "kafka", 0, common_config)]
    cluster_id = urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    controller_addresses = {node_id: f"127.0.0.1:{find_free_port()}" for node_id in range(1, broker_count + 1)}
    cluster_config = common_config | {
        "offsets.topic.replication.factor": broker_count,
        "transaction.state.log.replication.factor": broker_count,
        "controller.quorum.voters": ",".join(
            f"{node_id}@{address}" for node_id, address in controller_addresses.items()
        ),
    }
    brokers = []
    for node_id, controller_address in controller_addresses.items():
        port = find_free_port()
        listeners = f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://{controller_address}"
        config = cluster_config | {"node.id": node_id, "listeners": listeners}
        brokers.append(LocalBroker(directory / f"kafka-{node_id}", port, config, cluster_id=cluster_id))
    return brokers


def start_brokers(brokers):
    """Start the brokers concurrently, because none becomes ready without a controller quorum."""
    with ThreadPoolExecutor(len(brokers)) as pool:
        list(pool.map(LocalBroker.start, brokers))
