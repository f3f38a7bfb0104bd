"""Fault hooks for role processes. Python imports this module at startup when its directory is on PYTHONPATH.

The harness arms a hook by writing a signal name to the file FAULT_HOOK_DIRECTORY/HOOK_NAME. The first role to reach
that hook renames the file to HOOK_NAME.PID and sends itself the signal.
"""

import os
import signal
import socket
import sys
import traceback
from pathlib import Path

_FATAL_EXIT_STATUS = 2
"""The supervisor stops, instead of restarting the role, on this exit status."""
_MAX_HEARTBEAT_BYTES = 64
_MAX_CURSOR_ONLY_BATCH_BYTES = 300


def get_hook_path(name):
    return Path(os.environ["FAULT_HOOK_DIRECTORY"], name)


def is_armed(hook_name):
    return get_hook_path(hook_name).exists()


def trigger_hook(hook_name):
    """Send this process the hook's signal, if the hook is armed."""
    path = get_hook_path(hook_name)
    try:
        signal_name = path.rename(f"{path}.{os.getpid()}").read_text()
    except FileNotFoundError:
        return
    signal.raise_signal(signal.Signals[signal_name])


def replace_attribute(owner, name, replacement):
    """Replace an attribute and return its previous value. Raises AttributeError if it does not exist."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


def redirect_connections(broker_port, proxy_port):
    """Connect to the proxy instead of the broker. A setting cannot do this, because Kafka advertises its own port."""

    def redirect_address(address):
        return (address[0], proxy_port) if address[1] == broker_port else address

    connect, connect_ex = socket.socket.connect, socket.socket.connect_ex
    socket.socket.connect = lambda self, address: connect(self, redirect_address(address))
    socket.socket.connect_ex = lambda self, address: connect_ex(self, redirect_address(address))


def install_intake_hooks():
    from kafka import KafkaConsumer, KafkaProducer

    def commit_with_hooks(self, offsets, timeout_ms=None):
        trigger_hook("before intake's commit")
        original_commit(self, offsets, timeout_ms)
        trigger_hook("after intake's commit")

    def send_with_hook(self, topic, value, **options):
        future = original_send(self, topic, value, **options)
        if len(value) > _MAX_HEARTBEAT_BYTES and is_armed("between packs"):
            self.flush()
            trigger_hook("between packs")
        return future

    original_commit = replace_attribute(KafkaConsumer, "commit", commit_with_hooks)
    original_send = replace_attribute(KafkaProducer, "send", send_with_hook)


def install_worker_hooks():
    from aiokafka import AIOKafkaProducer

    from trailcast.stream.kafka.client.batch_producer import BatchProducer
    from trailcast.stream.state.storage.rocksdb_store import RocksDbStore

    wait_for_acks = BatchProducer.wait_for_acks

    async def send_records_with_hooks(self, topic, partition_index, records):
        topic_suffix, records = topic.rpartition(".")[2], list(records)
        if len(records) > 2 and is_armed(f"amid {topic_suffix}"):
            await original_send_records(self, topic, partition_index, records[: len(records) // 2])
            await wait_for_acks(self)
            trigger_hook(f"amid {topic_suffix}")
        futures = await original_send_records(self, topic, partition_index, records)
        if records and is_armed(f"after {topic_suffix}"):
            await wait_for_acks(self)
            trigger_hook(f"after {topic_suffix}")
        return futures

    async def send_batch_with_hook(self, batch, topic, **options):
        # This runs after the worker's pause check, so a worker that is suspended here sends a stale batch.
        if batch.size() > _MAX_CURSOR_ONLY_BATCH_BYTES:
            trigger_hook(f"before {topic.rpartition('.')[2]}")
        return await original_send_batch(self, batch, topic, **options)

    def write_rows_with_hooks(*arguments):
        trigger_hook("before RocksDB")
        original_write_rows(*arguments)
        trigger_hook("after RocksDB")

    def replay_rows_with_hook(*arguments):
        original_replay_rows(*arguments)
        trigger_hook("after a batch of recovery")

    original_send_records = replace_attribute(BatchProducer, "send_records", send_records_with_hooks)
    original_send_batch = replace_attribute(AIOKafkaProducer, "send_batch", send_batch_with_hook)
    original_write_rows = replace_attribute(RocksDbStore, "write_rows", write_rows_with_hooks)
    original_replay_rows = replace_attribute(RocksDbStore, "replay_rows", replay_rows_with_hook)


def install_transaction_hooks():
    from kafka import KafkaProducer

    def commit_with_hooks(self):
        writer_name = self.config["transactional_id"].rpartition(".")[2]
        self.flush()
        trigger_hook(f"before {writer_name} commit")
        original_commit(self)
        trigger_hook(f"after {writer_name} commit")

    original_commit = replace_attribute(KafkaProducer, "commit_transaction", commit_with_hooks)


def install_learner_hooks():
    from trailcast.stream.kafka.learner import assigned_shard

    # Frequent checkpoints, so that faults coincide with them.
    replace_attribute(assigned_shard, "CHECKPOINT_SECONDS", 3)
    install_transaction_hooks()


def install_backup_hooks():
    from trailcast.stream.backup.directory import BackupWriter

    def write_rows_with_hook(*arguments):
        original_write_rows(*arguments)
        trigger_hook("amid backup")

    original_write_rows = replace_attribute(BackupWriter, "write_rows", write_rows_with_hook)


def install_restore_hooks():
    from trailcast.stream.kafka.backup import restoration

    def send_rows_with_hook(*arguments):
        original_send_rows(*arguments)
        trigger_hook("amid restore")

    def commit_positions_with_hook(*arguments):
        topics = original_commit_positions(*arguments)
        trigger_hook("before restore's commit")
        return topics

    original_send_rows = replace_attribute(restoration, "_send_state_rows", send_rows_with_hook)
    original_commit_positions = replace_attribute(restoration, "commit_input_positions", commit_positions_with_hook)


def install_role_hooks(role):
    """Install the hooks of a role or command, or exit: Python would ignore an exception and run without them."""
    installers = {
        "intake": install_intake_hooks,
        "worker": install_worker_hooks,
        "learner": install_learner_hooks,
        "aggregator": install_transaction_hooks,
        "backup": install_backup_hooks,
        "restore": install_restore_hooks,
    }
    try:
        installers[role]()
        if ports := os.environ.get(f"FAULT_{role.upper()}_PORTS"):
            redirect_connections(*map(int, ports.split()))
        get_hook_path(f"{role}.installed").touch()
    except Exception:
        print(f"Cannot install the fault hooks of role {role!r}; update {__file__}", file=sys.stderr)
        traceback.print_exc()
        os._exit(_FATAL_EXIT_STATUS)


if "FAULT_HOOK_DIRECTORY" in os.environ:
    if os.environ["FAULT_ROLE_MODULE"] in sys.orig_argv:
        install_role_hooks(sys.orig_argv[-2])
    elif commands := {"backup", "restore"}.intersection(sys.orig_argv):
        install_role_hooks(*commands)
    else:
        # The supervisor lowers a learner's priority, which delays its startup by minutes on a loaded machine.
        replace_attribute(os, "setpriority", lambda *_: None)
