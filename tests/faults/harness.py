"""The fault harness: service instances and traffic on real Kafka, with checks of the output against a reference."""

import json
import os
import random
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

from tests.faults.reference import MergeReference, OutputReference
from tests.faults.traffic import TrafficGenerator
from tests.support.service import create_service, read_records
from tests.support.tcp_proxy import TcpProxy
from trailcast.fed_agg import serialization
from trailcast.learners.core.keys import hash_id
from trailcast.ops.runtime import role_process
from trailcast.stream.kafka.admin.topics import ROLES
from trailcast.stream.kafka.stores.blob_store import BlobStore

WAIT_TIMEOUT_SECONDS = 600
UNREADY_TIMEOUT_SECONDS = 120
REQUEST_TIMEOUT_SECONDS = 60
COMMAND_TIMEOUT_SECONDS = 300
_COUNT_TIMEOUT_SECONDS = 90
_SLOW_POLL_SECONDS = 0.7
PARTITION_COUNT = 4
SHARD_COUNT = 2
OUTCOMES = ("applied", "duplicate", "erased", "rejected", "skipped", "lost")


def build_hook_environment(hook_directory):
    """Return the environment variables that make role processes install the hooks of `hooks/sitecustomize.py`."""
    search_paths = (Path(__file__).with_name("hooks"), Path(__file__).parents[2])
    return {
        "PYTHONPATH": os.pathsep.join(map(str, search_paths)),
        # A run starts hundreds of processes, which would each compile every module where bytecode caching is off.
        "PYTHONDONTWRITEBYTECODE": "",
        "FAULT_HOOK_DIRECTORY": str(hook_directory),
        "FAULT_ROLE_MODULE": role_process.__name__,
    }


class FaultHarness:
    """Runs the service under continuous traffic for the duration of a `with` block.

    `service` runs `roles`, by default all that the `score` setting requires. `extra_instances` are further instances on
    the same data directory. `options` are service settings by name. Topic names are passed to methods without `prefix`.
    With `use_proxies`, each role reaches the only broker through its own entry of `proxies`. A fault that reuses input
    offsets adds the number of counted records that had them to `removed_record_count`, and one that leaves offsets
    without a record subtracts those.
    """

    def __init__(self, brokers, prefix, directory, seed, score, use_proxies=False, roles=(), **options):
        self.prefix, self.directory, self.score, self._roles = prefix, directory, score, roles
        self.is_training = score and (not roles or "learner" in roles)
        self._connect_clients(brokers)
        self.rng = random.Random(seed)
        self._options = {"prefix": prefix, "score": score, "seed": seed, "grace": 1.5} | options
        self._hook_directory = directory / "hooks"
        self._hook_directory.mkdir(parents=True)
        self.proxies = {role: TcpProxy(brokers[0].port) for role in ROLES if use_proxies}
        self.service, self.extra_instances = self.create_instance(), []
        self.data_directory = self.service.settings.service.data_dir
        self.traffic = TrafficGenerator(self.address, prefix + "events", seed)
        self.removed_record_count, self.is_original_deployment = 0, True
        self.output, self.merges = OutputReference(self.traffic.visits, self.traffic.erased_users), MergeReference()

    def __enter__(self):
        try:
            self.service.start(wait=False).wait_until(self.service.is_ready, "readiness", WAIT_TIMEOUT_SECONDS)
            assert (self._hook_directory / "worker.installed").exists(), "The worker did not install the fault hooks"
        except BaseException:
            self.service.stop()
            raise
        self._assign_output_topics()
        self.traffic.start()
        return self

    def __exit__(self, *_):
        for instance in (self.service, *self.extra_instances):
            for process in self.find_role_processes(instance=instance):
                with suppress(psutil.Error):
                    process.kill()  # A suspended role would not detect its supervisor's exit.
            instance.kill()
        self.traffic.stop()
        self.consumer.close()
        for proxy in self.proxies.values():
            proxy.close()

    def create_instance(self, roles=(), **options):
        """Return an unstarted `ServiceProcess` with fault hooks. `options` replace those of `service`."""
        options = self._options | options
        instance = create_service(self.address, options.pop("prefix"), self.directory, roles or self._roles, **options)
        # A killed supervisor does not delete its temporary metrics directory.
        instance.extra_environment = build_hook_environment(self._hook_directory) | {"TMPDIR": str(self.directory)}
        for role, proxy in self.proxies.items():
            instance.extra_environment[f"FAULT_{role.upper()}_PORTS"] = f"{self.brokers[0].port} {proxy.port}"
        return instance

    def replace_service(self, **options):
        """Start another deployment in place of `service`, which must have stopped. Its outcome counts start at 0."""
        self._options |= options
        self.service, self.is_original_deployment = self.create_instance(), False
        self.service.start(wait=False).wait_until(self.service.is_ready, "readiness", WAIT_TIMEOUT_SECONDS)

    def switch_cluster(self, brokers, **options):
        """Read the remaining trails, and continue with a deployment on `brokers`, which must resend recommendations."""
        for record in read_records(self.address, self.prefix + "trails"):
            self.output.add_trail(record.key(), record.value())
        self.output.clear_recommendations()
        self.consumer.close()
        self._connect_clients(brokers)
        self.replace_service(**options)
        self._assign_output_topics()

    def find_role_processes(self, role=None, instance=None):
        """Return the processes of `role` (default: all roles) in `instance` (default: `service`)."""
        processes = []
        with suppress(psutil.Error):
            for child in psutil.Process((instance or self.service).process.pid).children():
                with suppress(psutil.Error):
                    command = child.cmdline()
                    if role_process.__name__ in command and role in (None, command[-2]):
                        processes.append(child)
        return processes

    def wait_for_role_process(self, role):
        return self.wait_until(lambda: self.find_role_processes(role), f"the {role} process")[0]

    def arm_hook(self, hook_name, signal_name="SIGKILL"):
        """Make the first role that reaches `hook_name` send itself `signal_name`."""
        temporary_path = self._hook_directory / "new"
        temporary_path.write_text(signal_name)
        temporary_path.rename(self._hook_directory / hook_name)

    def wait_for_hook(self, hook_name):
        """Wait until an armed hook has stopped or killed a role, and return that role's process id."""
        (path,) = self.wait_until(lambda: list(self._hook_directory.glob(f"{hook_name}.*")), f"hook {hook_name!r}")
        process_id = int(path.suffix[1:])
        self.wait_until(lambda: _is_stopped_or_dead(process_id), f"process {process_id} to receive the signal")
        path.unlink()
        return process_id

    def wait_until(self, condition, description, timeout_seconds=WAIT_TIMEOUT_SECONDS):
        """Consume the output topics until `condition` returns a true value, and return that value.

        `description` is text, or a function that returns text, for the timeout's error message.
        """
        deadline = time.monotonic() + timeout_seconds
        while not (value := condition()):
            self.traffic.raise_if_failed()
            if time.monotonic() > deadline:
                text = description() if callable(description) else description
                log_tail = self._read_log()[-4000:]
                raise AssertionError(f"Timed out after {timeout_seconds} s waiting for {text}\n{log_tail}")
            self._consume_output()
        return value

    def wait_seconds(self, duration_seconds):
        """Consume the output topics for `duration_seconds`."""
        end_time = time.monotonic() + duration_seconds
        self.wait_until(lambda: time.monotonic() >= end_time, f"{duration_seconds} s to elapse")

    def wait_for_log_message(self, fragment, match_count=1):
        """Wait until the service's log contains `fragment` at least `match_count` times."""
        self.wait_until(lambda: self.count_log_matches(fragment) >= match_count, f"the log message {fragment!r}")

    def wait_until_unready(self, role=None, instance=None):
        """Wait until /readyz of `instance` (default: `service`) returns 503 and does not report `role` as ready."""

        def is_unready():
            status, body = (instance or self.service).get("/readyz")
            return status == 503 and not json.loads(body)["roles"].get(role)

        self.wait_until(is_unready, "/readyz to return 503", UNREADY_TIMEOUT_SECONDS)

    def wait_until_consistent(self, check_training=False):
        """Wait until all instances are ready and the output is correct for every visit sent so far.

        With `check_training`, the shard checkpoints and the models must also include those visits.
        """
        instances = (self.service, *self.extra_instances)
        self.wait_until(lambda: all(instance.is_ready() for instance in instances), "/readyz to return 200")
        visit_count = len(self.traffic.visits)
        self._wait_until_resolved(lambda: self.output.find_missing_visits(visit_count))
        if self.score:
            self._wait_until_resolved(lambda: self.output.find_stale_recommendations(visit_count))
        if self.is_training:
            self.merges.count_merged_visits()  # Raises if an update was merged twice.
        if check_training:
            trail_ids = {self.output.trail_id_by_visit_id[visit["id"]] for visit in self.traffic.visits[:visit_count]}
            with self._open_checkpoint_store() as store:
                self._wait_until_resolved(
                    lambda: self._find_untrained_data(store, trail_ids, visit_count), _SLOW_POLL_SECONDS
                )

    def verify_final_output(self):
        """Stop the traffic, and check that the output holds exactly the visits that were sent."""
        self.traffic.stop()
        self.traffic.raise_if_failed()
        self.wait_until_consistent(check_training=self.is_training)
        self.output.assert_complete()
        if self.is_original_deployment:
            self._wait_until_resolved(self._find_miscounted_outcomes, _SLOW_POLL_SECONDS, _COUNT_TIMEOUT_SECONDS)

    def read_checkpoint_user_keys(self):
        """Return the hashed ids of the users that have a vector in the latest shard checkpoints."""
        with self._open_checkpoint_store() as store:
            return _collect_user_keys(_read_checkpoints(store))

    def list_partitions(self, topic):
        """Return each partition of `topic` as a `TopicPartition` at its end offset."""
        name = self.prefix + topic
        partition_count = len(self.admin.list_topics(name, REQUEST_TIMEOUT_SECONDS).topics[name].partitions)
        return [TopicPartition(name, partition_index, OFFSET_END) for partition_index in range(partition_count)]

    def read_end_offsets(self, topic):
        """Ask the admin client, because the consumer's metadata lacks partitions that were added recently."""
        end_offsets = []

        def fetch_end_offsets():
            with suppress(KafkaException):  # A restarted broker is not yet the leader.
                specs = dict.fromkeys(self.list_partitions(topic), OffsetSpec.latest())
                futures = self.admin.list_offsets(specs, request_timeout=REQUEST_TIMEOUT_SECONDS)
                end_offsets[:] = [futures[partition].result().offset for partition in specs]
            return end_offsets

        self.wait_until(fetch_end_offsets, f"the end offsets of {topic}")
        return end_offsets

    def truncate_topic(self, topic):
        """Delete all current records of `topic`."""
        # Kafka does not delete records of a topic whose only cleanup policy is compaction.
        original_config = self.configure_topic(topic, {"cleanup.policy": "compact,delete"}) if topic == "state" else {}
        for future in self.admin.delete_records(self.list_partitions(topic)).values():
            future.result()
        if original_config:
            self.configure_topic(topic, original_config)

    def configure_topic(self, topic, config):
        """Apply `config` to `topic`, and return the previous values of its keys."""
        entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in config.items()]
        resource = ConfigResource("topic", self.prefix + topic, incremental_configs=entries)

        def read_config():
            (future,) = self.admin.describe_configs([ConfigResource("topic", resource.name)]).values()
            return {key: future.result()[key].value for key in config}

        previous_config = read_config()
        self.admin.incremental_alter_configs([resource])[resource].result()
        self.wait_until(lambda: read_config() == config, f"topic {topic} to have {config}")
        return previous_config

    def delete_topic(self, topic):
        name = self.prefix + topic
        self.admin.delete_topics([name], operation_timeout=REQUEST_TIMEOUT_SECONDS)[name].result()

    def delete_group(self, role):
        """Delete the committed offsets of a role that has stopped."""
        group = self.prefix + role
        self.wait_until(
            lambda: not self.admin.describe_consumer_groups([group])[group].result().members, "an empty group"
        )
        self.admin.delete_consumer_groups([group])[group].result()

    def replace_admin_client(self):
        """A client's group requests can time out once it has outlived a restart of the broker."""
        self.admin = AdminClient(self._admin_config)

    def count_log_matches(self, fragment):
        return self._read_log().count(fragment)

    def _connect_clients(self, brokers):
        self.brokers, self.address = brokers, ",".join(broker.address for broker in brokers)
        config = {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self._admin_config = config | {"allow.auto.create.topics": False}
        self.replace_admin_client()
        self.consumer = Consumer(config | {"group.id": "faults", "enable.auto.commit": False, "fetch.wait.max.ms": 200})

    def _assign_output_topics(self):
        partition_count = self.service.settings.windows.partitions
        partition_counts = {"trails": partition_count, "recommendations": partition_count, "rejected": 1}
        if self.is_training:
            partition_counts |= {"updates": 1, "models": 1}  # Partition 0 of a blob store holds its manifests.
        self.consumer.assign(
            [
                TopicPartition(self.prefix + topic, partition_index, OFFSET_BEGINNING)
                for topic, partition_count in partition_counts.items()
                for partition_index in range(partition_count)
            ]
        )

    def _read_log(self):
        return self.service.log.read_text(errors="replace")

    def _open_checkpoint_store(self):
        return closing(BlobStore(self.service.settings.kafka, "shards"))

    def _wait_until_resolved(self, find_discrepancies, interval_seconds=0, timeout_seconds=WAIT_TIMEOUT_SECONDS):
        def is_resolved():
            if discrepancies := find_discrepancies():
                self.wait_seconds(interval_seconds)
            return not discrepancies

        self.wait_until(is_resolved, lambda: f"correct output: {find_discrepancies()[:5]}", timeout_seconds)

    def _find_miscounted_outcomes(self):
        """Describe each durable count of input records that differs from what was sent. Traffic must have stopped."""
        counts = {outcome: self.service.get_metric("trailcast_input_records", outcome=outcome) for outcome in OUTCOMES}
        traffic = self.traffic
        expected_counts = {
            "applied": traffic.record_count - traffic.duplicate_count,
            "duplicate": traffic.duplicate_count,
            "erased": 0,
            "rejected": 0,
            "total": sum(self.read_end_offsets("events")) + self.removed_record_count,
        }
        counts["total"] = sum(counts.values())
        return [
            f"{name} must be {count} in {counts}" for name, count in expected_counts.items() if counts[name] != count
        ]

    def _find_untrained_data(self, store, trail_ids, visit_count):
        """Describe what the checkpoints and models lack of the first `visit_count` visits, which form `trail_ids`."""
        checkpoints = _read_checkpoints(store)
        trail_keys = {key for checkpoint in checkpoints for key in checkpoint["seen"][0].tolist()}
        user_keys = _collect_user_keys(checkpoints)
        if missing_trails := [
            f"{trail_id} or its user's vector is in no checkpoint"
            for trail_id in trail_ids
            if hash_id(trail_id) not in trail_keys or hash_id(trail_id.split("/")[0]) not in user_keys
        ]:
            return missing_trails
        trails_by_key = {hash_id(trail_id): value for trail_id, value in self.output.trails.items()}
        if not trail_keys <= trails_by_key.keys():
            return ["a checkpoint has a trail that the harness has not consumed"]
        buffered_count = sum(int(checkpoint["embedder/trail_lengths"].sum()) for checkpoint in checkpoints)
        expected_count = sum(trails_by_key[key].count(b'"poi":') for key in trail_keys)
        assert buffered_count == expected_count, f"The shards buffer {buffered_count} visits, expected {expected_count}"
        merged_count = self.merges.count_merged_visits()
        return [f"the models include {merged_count} of {visit_count} visits"] if merged_count < visit_count else []

    def _consume_output(self):
        for record in self.consumer.consume(100_000, 0.1):
            if record.error():
                continue
            key, value = record.key() or b"", record.value()
            match record.topic().removeprefix(self.prefix):
                case "rejected":
                    self.output.rejected_records.append(json.loads(value))
                case "trails":
                    self.output.add_trail(key, value)
                case "recommendations":
                    self.output.add_recommendation(key, value)
                case _:
                    self.merges.add_manifest(key, value)


def _read_checkpoints(store):
    """Return the named arrays of each shard's latest checkpoint."""
    store.poll_manifests(0.3)
    blobs = [store.read_blob(f"shard-{shard_index}") for shard_index in range(SHARD_COUNT)]
    return [serialization.deserialize_arrays(blob, "a shard checkpoint", dict)[1] for blob in blobs if blob]


def _collect_user_keys(checkpoints):
    return {key for checkpoint in checkpoints for key in checkpoint["embedder/user_keys"].tolist()}


def _is_stopped_or_dead(process_id):
    try:
        return psutil.Process(process_id).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
