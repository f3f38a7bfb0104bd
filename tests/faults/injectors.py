"""Fault injectors. Each takes a `FaultHarness`, injects one fault, and returns once its cause is removed."""

import resource
import shutil
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.faults.cluster import start_brokers
from tests.faults.harness import PARTITION_COUNT, REQUEST_TIMEOUT_SECONDS
from tests.faults.input_injectors import (
    add_input_partition,
    expire_input,
    recreate_input_topic,
    send_compressed_input,
    send_transactional_input,
    truncate_input_log,
)
from tests.faults.lifecycle_injectors import CUTOVER_FAULTS, MERGE_FAULTS
from tests.faults.network_injectors import build_network_faults
from tests.support.service import read_records

COMPRESSION_CODECS = ("gzip", "snappy", "lz4", "zstd")
CHANGELOG_REWRITTEN_MESSAGE = "rewrote the changelog"
SERVICE_STARTED_MESSAGE = "running on Kafka"
WAITING_FOR_BROKER_MESSAGE = "waiting for Kafka"


def kill_role(role, harness):
    harness.wait_seconds(harness.rng.random())
    harness.wait_for_role_process(role).kill()
    harness.wait_until_unready(role)


def kill_role_at_hook(role, hook_name, harness):
    harness.arm_hook(hook_name)
    harness.wait_for_hook(hook_name)
    harness.wait_until_unready(role)


def kill_service(harness):
    with _keep_service_killed(harness):
        pass


def restart_service(harness):
    assert harness.service.stop() == 0
    harness.service.start(wait=False)


def wipe_data(harness):
    with _keep_service_killed(harness):
        shutil.rmtree(harness.data_directory)


def wipe_data_while_running(harness):
    worker = harness.wait_for_role_process("worker")
    shutil.rmtree(harness.data_directory.rename(harness.directory / "wiped"))
    harness.wait_until(lambda: not _is_running(worker), "the worker to exit without its data directory")


def kill_worker_in_recovery(harness):
    hook_name = "after a batch of recovery"
    with _keep_service_killed(harness):
        shutil.rmtree(harness.data_directory)
        harness.arm_hook(hook_name)
    harness.wait_for_hook(hook_name)


def corrupt_rocksdb(harness):
    """Overwrite the middle of RocksDB's table, log or manifest files with random bytes."""
    pattern = harness.rng.choice(("*.sst", "*.log", "MANIFEST-*"))
    with _keep_service_killed(harness):
        for path in harness.data_directory.rglob(pattern):
            with path.open("r+b") as file:
                file.seek(path.stat().st_size // 2)
                file.write(harness.rng.randbytes(200))


def fill_disk(harness):
    """Simulate a full disk by limiting the worker's file size to one byte."""
    worker = harness.wait_for_role_process("worker")
    worker.rlimit(resource.RLIMIT_FSIZE, (1, 1))
    harness.wait_until(lambda: not _is_running(worker), "the worker to exit after a failed write")
    harness.wait_until_unready("worker")


def add_and_remove_instance(role, harness):
    with _run_extra_instance(role, harness):
        pass


def pause_role(role, hook_name, harness):
    """Suspend a role until a second instance has processed its input, then resume it.

    The role is suspended at `hook_name`, or at an arbitrary instruction if that is None.
    """
    with _run_extra_instance(role, harness) as extra_instance:
        if hook_name:
            harness.arm_hook(hook_name, "SIGSTOP")
            process = psutil.Process(harness.wait_for_hook(hook_name))
        else:
            process = harness.wait_for_role_process(role)
            process.suspend()
        paused_instance = extra_instance if process.ppid() == extra_instance.process.pid else harness.service
        harness.wait_until_unready(role, paused_instance)
        visit_count = len(harness.traffic.visits)
        harness.wait_until(lambda: not harness.output.find_missing_visits(visit_count), "partition reassignment")
        with suppress(psutil.NoSuchProcess):  # The supervisor may already have killed it as unresponsive.
            process.resume()
        if role == "worker":
            harness.wait_until(lambda: not _is_running(process), "the resumed worker to exit")
        harness.wait_until_consistent()


def freeze_role(role, harness):
    process = harness.wait_for_role_process(role)
    process.suspend()
    harness.wait_until_unready(role)
    harness.wait_until(lambda: not _is_running(process), f"the supervisor to kill the unresponsive {role}")


def compact_changelog(harness):
    """Force compaction of the state topic, then make the worker recover from it."""
    end_offsets = harness.read_end_offsets("state")

    def is_compacted():
        keys = [
            (record.partition(), record.key())
            for record in read_records(harness.address, harness.prefix + "state")
            if record.offset() < end_offsets[record.partition()]
        ]
        return len(keys) == len(set(keys))

    fast_compaction_config = {
        "segment.ms": "500",
        "min.compaction.lag.ms": "0",
        "max.compaction.lag.ms": "500",
        "delete.retention.ms": "500",
    }
    original_config = harness.configure_topic("state", fast_compaction_config)
    harness.wait_until(is_compacted, "compaction")
    harness.configure_topic("state", original_config)
    wipe_data(harness)


def truncate_changelog(harness):
    """Truncate the state topic. The worker must rewrite it, so that wiping its data afterwards loses nothing."""
    expected_count = harness.count_log_matches(CHANGELOG_REWRITTEN_MESSAGE) + PARTITION_COUNT
    harness.truncate_topic("state")
    harness.wait_for_log_message(CHANGELOG_REWRITTEN_MESSAGE, expected_count)
    wipe_data(harness)


def truncate_changelog_and_wipe_data(harness):
    with _keep_service_killed(harness):
        harness.truncate_topic("state")
        shutil.rmtree(harness.data_directory)


def delete_changelog(harness):
    expected_count = harness.count_log_matches(SERVICE_STARTED_MESSAGE) + 1
    harness.delete_topic("state")
    harness.wait_for_log_message(SERVICE_STARTED_MESSAGE, expected_count)
    assert len(harness.list_partitions("state")) == PARTITION_COUNT


def restart_broker(downtime_seconds, harness):
    (broker,) = harness.brokers
    harness.rng.choice((broker.kill, broker.stop))()
    harness.wait_until_unready()
    harness.wait_seconds(downtime_seconds)
    assert not harness.service.is_ready()
    broker.start()


def start_service_without_broker(harness):
    with _keep_service_killed(harness):
        for broker in harness.brokers:
            broker.kill()
        expected_count = harness.count_log_matches(WAITING_FOR_BROKER_MESSAGE) + 1
    harness.wait_for_log_message(WAITING_FOR_BROKER_MESSAGE, expected_count)
    harness.wait_until_unready()
    start_brokers(harness.brokers)


def kill_one_broker(harness):
    """Kill one broker of a cluster. The service must keep producing output while it is down."""
    broker = harness.rng.choice(harness.brokers)
    broker.kill()
    visit_count = len(harness.traffic.visits)
    harness.wait_until(lambda: len(harness.traffic.visits) > visit_count + 20, "traffic to resume")
    harness.wait_until_consistent()
    broker.start()

    def are_replicas_in_sync():
        topics = harness.admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics.values()
        partitions = (partition for topic in topics for partition in topic.partitions.values())
        return all(len(partition.isrs) == len(harness.brokers) for partition in partitions)

    harness.wait_until(are_replicas_in_sync, "all replicas to be in sync")


@contextmanager
def _keep_service_killed(harness):
    """Kill the supervisor, wait for its roles to exit, and start the service again after the `with` block."""
    processes = harness.find_role_processes()
    harness.wait_seconds(harness.rng.random())
    harness.service.kill()
    harness.wait_until(lambda: not any(map(_is_running, processes)), "the roles to exit after their supervisor")
    yield
    harness.service.start(wait=False)


@contextmanager
def _run_extra_instance(role, harness):
    """Run a second instance on the same data directory, then stop or kill it with equal probability."""
    instance = harness.create_instance([role]).start(wait=False)
    harness.extra_instances.append(instance)
    harness.wait_until_consistent()
    yield instance
    harness.extra_instances.remove(instance)
    if harness.rng.random() < 0.5:
        assert instance.stop() == 0
    else:
        instance.kill()


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _build_kill_faults(role, *hook_names):
    """Return, by name, a fault that kills `role` at a random time and one that kills it at each hook."""
    hook_faults = {f"kill {role} {name}": partial(kill_role_at_hook, role, name) for name in hook_names}
    return {f"kill {role}": partial(kill_role, role), **hook_faults}


WORKER_FAULTS = {
    **_build_kill_faults("worker", "before trails", "amid trails", "after trails", "before state", "amid state"),
    **_build_kill_faults("worker", "before RocksDB", "after RocksDB"),
    "kill worker in recovery": kill_worker_in_recovery,
    "kill service": kill_service,
    "restart service": restart_service,
    "wipe data": wipe_data,
    "wipe data while running": wipe_data_while_running,
    "corrupt RocksDB": corrupt_rocksdb,
    "full disk": fill_disk,
    "worker joins and leaves": partial(add_and_remove_instance, "worker"),
    "pause worker": partial(pause_role, "worker", None),
    "pause worker before state": partial(pause_role, "worker", "before state"),
    "pause worker before trails": partial(pause_role, "worker", "before trails"),
    "compact changelog": compact_changelog,
    "truncate changelog": truncate_changelog,
    "truncate changelog and wipe data": truncate_changelog_and_wipe_data,
    "delete changelog": delete_changelog,
}
INPUT_FAULTS = {
    **_build_kill_faults("intake", "between packs", "before intake's commit", "after intake's commit"),
    **{f"{codec} input": partial(send_compressed_input, codec) for codec in COMPRESSION_CODECS},
    "transactional input": send_transactional_input,
    "intake joins and leaves": partial(add_and_remove_instance, "intake"),
    "pause intake": partial(pause_role, "intake", None),
    "freeze intake": partial(freeze_role, "intake"),
    "recreate input": recreate_input_topic,
    "grow input": add_input_partition,
    "expire input": expire_input,
    "expire input and offsets": partial(expire_input, expire_offsets=True),
}
SERVING_FAULTS = {
    **_build_kill_faults("worker", "before recommendations", "after recommendations", "after places", "after examples"),
    "pause worker before recommendations": partial(pause_role, "worker", "before recommendations"),
}
TRAINING_FAULTS = {
    **_build_kill_faults("learner", "before updates commit", "after updates commit"),
    **_build_kill_faults("learner", "before checkpoints commit", "after checkpoints commit"),
    **_build_kill_faults("aggregator", "before aggregator commit", "after aggregator commit"),
    "learner joins and leaves": partial(add_and_remove_instance, "learner"),
    "pause learner": partial(pause_role, "learner", "before updates commit"),
    "pause aggregator": partial(pause_role, "aggregator", None),
}
BROKER_FAULTS = {
    "broker down at start": start_service_without_broker,
    "restart broker": partial(restart_broker, 0),
    "broker down for a minute": partial(restart_broker, 60),
    "truncate input log": truncate_input_log,
}
CLUSTER_FAULTS = {"kill one broker of three": kill_one_broker}
AUTO_CREATION_FAULTS = {"delete changelog with auto-creation": delete_changelog}
SERVING_NETWORK_FAULTS = build_network_faults("intake", "worker")
TRAINING_NETWORK_FAULTS = build_network_faults("learner", "aggregator")
ALL_FAULTS = {
    **WORKER_FAULTS,
    **INPUT_FAULTS,
    **SERVING_FAULTS,
    **TRAINING_FAULTS,
    **BROKER_FAULTS,
    **CLUSTER_FAULTS,
    **AUTO_CREATION_FAULTS,
    **MERGE_FAULTS,
    **CUTOVER_FAULTS,
    **SERVING_NETWORK_FAULTS,
    **TRAINING_NETWORK_FAULTS,
}


def inject_fault(fault_name, harness):
    """Inject the fault, then wait until the service has recovered and its output is correct."""
    harness.replace_admin_client()
    ALL_FAULTS[fault_name](harness)
    affects_training = fault_name in TRAINING_FAULTS | TRAINING_NETWORK_FAULTS
    harness.wait_until_consistent(check_training=harness.is_training and affects_training)
