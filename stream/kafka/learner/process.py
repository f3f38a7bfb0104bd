"""The learner role: it trains the shards that its consumer group assigns to it."""

import math
import time
from contextlib import closing, suppress
from threading import Event

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import CommitFailedError, KafkaTimeoutError, RebalanceInProgressError

from trailcast.fed_agg.messages import Model
from trailcast.stream import metrics
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.admin.topic_config import get_segment_roll_seconds
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.learner.assigned_shard import AssignedShard
from trailcast.stream.kafka.learner.erasure_scanner import ErasureScanner
from trailcast.stream.kafka.role_control import RoleControl
from trailcast.stream.kafka.stores.blob_store import BlobStore
from trailcast.stream.kafka.stores.model_store import ROUND_REQUEST_BLOB, ModelStore
from trailcast.stream.settings import Settings
from trailcast.stream.training.compute_budget import ComputeBudget
from trailcast.stream.training.round_trigger import RoundTrigger
from trailcast.stream.training.shard import Shard
from trailcast.stream.training.text_encoder import get_text_encoder

_ERASURE_SCAN_SECONDS = 2
_COMMIT_TIMEOUT_MS = 5000
_MAX_BUFFERED_ROUNDS = 2
_ACKNOWLEDGMENT_TIMEOUT_SECONDS = 120
"""How long a model may take to acknowledge an update, in addition to twice `merge_deadline`."""


class LearnerRole:
    def __init__(self, settings: Settings, consumer: KafkaConsumer) -> None:
        self._settings = settings
        self._consumer = consumer
        self._round_trigger = RoundTrigger(settings.rounds, buffer_count=settings.rounds.shards)
        self._budget = ComputeBudget(settings.rounds.learner_cpu)
        self._encode_text = get_text_encoder(settings.scorer)
        self._models = ModelStore(settings.kafka)
        self._updates, self._checkpoints = BlobStore(settings.kafka, "updates"), BlobStore(settings.kafka, "shards")
        self._served_model = self._models.read_served_model()
        self._round_request = self._models.manifests.get(ROUND_REQUEST_BLOB)
        self._candidate: Model | None = None
        self._assigned: dict[TopicPartition, AssignedShard] = {}
        self._erasure_scanner = ErasureScanner(settings.kafka)
        self._last_segment_roll = self._last_erasure_scan = time.monotonic()
        topic = settings.kafka.topic_names.examples
        with connection.create_admin_client(settings.kafka) as admin:
            self._examples_topic_id = topics.fetch_topic_ids(admin, [topic])[topic]
        consumer.subscribe([topic])

    def run_iteration(self) -> None:
        trained_visit_count = max((item.shard.trained_visit_count for item in self._assigned.values()), default=0)
        self._poll_records(self._round_trigger.compute_visit_quota(trained_visit_count))
        self._scan_erasures()
        with self._budget.charge_cpu_time():
            self._poll_models()
        self.write_due_checkpoints(time.monotonic())
        if not self._budget.is_exhausted:
            with self._budget.charge_cpu_time():
                self._send_due_updates(trained_visit_count)
        if time.monotonic() > self._last_segment_roll + get_segment_roll_seconds(self._settings.kafka.retention):
            self._last_segment_roll = time.monotonic()
            for assigned in self._assigned.values():
                assigned.force_segment_roll()
        metrics.LAG.labels("learner").set(connection.get_consumer_lag(self._consumer, self._consumer.assignment()))

    def find_stall_cause(self) -> str:
        timeout_seconds = 2 * self._settings.rounds.merge_deadline + _ACKNOWLEDGMENT_TIMEOUT_SECONDS
        if any(assigned.is_update_overdue(timeout_seconds) for assigned in self._assigned.values()):
            return f"no model has acknowledged an update within {timeout_seconds:g} s; check the aggregator"
        return ""

    def write_due_checkpoints(self, now: float) -> None:
        for partition, assigned in self._assigned.items():
            if assigned.is_checkpoint_due(now):
                assigned.write_checkpoint()
                # Recovery uses the checkpoint's offset, so a failed commit is harmless.
                with suppress(CommitFailedError, RebalanceInProgressError, KafkaTimeoutError):
                    commit = OffsetAndMetadata(assigned.next_offset, "", -1)
                    self._consumer.commit({partition: commit}, _COMMIT_TIMEOUT_MS)

    def _scan_erasures(self) -> None:
        """Read ahead of each shard for erasures. A scan that times out is continued by the next one."""
        if not self._assigned or time.monotonic() < self._last_erasure_scan + _ERASURE_SCAN_SECONDS:
            return
        start_offsets = {key: max(value.next_offset, value.scanned_offset) for key, value in self._assigned.items()}
        with suppress(KafkaTimeoutError):
            for partition, offset, erasures in self._erasure_scanner.scan_records(start_offsets):
                self._assigned[partition].apply_erasures(offset, erasures)
        self._last_erasure_scan = time.monotonic()

    def _send_due_updates(self, trained_visit_count: int) -> None:
        """If a round is due for any shard that can train, or the aggregator has requested one, train all that can."""
        previous_request, self._round_request = self._round_request, self._models.manifests.get(ROUND_REQUEST_BLOB)
        trainable = [
            assigned
            for assigned in self._assigned.values()
            if assigned.shard.pending.visit_count and not assigned.has_unacknowledged_update
        ]
        now, is_round_due = time.monotonic(), self._round_trigger.is_round_due
        if self._round_request is not previous_request or any(
            is_round_due(assigned.shard.pending.visit_count, trained_visit_count, now - assigned.pending_since)
            for assigned in trainable
        ):
            for assigned in trainable:
                assigned.send_update()

    def _poll_records(self, visit_quota: int) -> None:
        """Consume training records, pausing each shard that has buffered `_MAX_BUFFERED_ROUNDS` times `visit_quota`.

        No shard is paused while the budget is exhausted, so the lag stays low. The next round is then larger, but the
        capacities of the buffers limit its cost.
        """
        consumer, may_pause = self._consumer, not self._budget.is_exhausted
        for partition, assigned in self._assigned.items():
            is_full = assigned.shard.pending.visit_count >= _MAX_BUFFERED_ROUNDS * visit_quota
            (consumer.pause if is_full and may_pause else consumer.resume)(partition)
        expects_model = any(assigned.has_unacknowledged_update for assigned in self._assigned.values())
        records_by_partition = consumer.poll(timeout_ms=20 if expects_model else 300, max_records=16)
        assignment = consumer.assignment()
        for partition in self._assigned.keys() - assignment:
            self._assigned.pop(partition).close()
        if new_partitions := list(assignment - self._assigned.keys()):
            self._assign_shards(new_partitions)
        for partition, records in records_by_partition.items():
            if partition not in new_partitions:  # New partitions were polled before their seek.
                for record in records:
                    self._assigned[partition].consume_record(record.offset, record.value)

    def _assign_shards(self, partitions: list[TopicPartition]) -> None:
        """Fence the shards' previous owners, and only then read their last updates and checkpoints."""
        consumer = self._consumer
        for partition in partitions:
            shard = Shard(partition.partition, self._settings, self._encode_text)
            self._assigned[partition] = AssignedShard(shard, self._updates, self._checkpoints, self._examples_topic_id)
        self._updates.wait_for_open_transactions()
        self._checkpoints.wait_for_open_transactions()
        start_offsets, end_offsets = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
        for partition in partitions:
            assigned = self._assigned[partition]
            assigned.restore_state(start_offsets[partition], end_offsets[partition])
            assigned.shard.load_model(self._served_model)
            consumer.seek(partition, assigned.next_offset)

    def _poll_models(self) -> None:
        """Load a newly served model, and evaluate a new candidate."""
        models = self._models
        models.poll_manifests()
        if models.served_version != self._served_model.version:
            promoted = self._candidate if self._candidate and self._candidate.version == models.served_version else None
            self._served_model, self._candidate = promoted or models.read_served_model(), None
            for assigned in self._assigned.values():
                assigned.shard.load_model(self._served_model)
            metrics.MODEL.labels("learner").set(self._served_model.version)
        if not (version := models.candidate_version):
            return
        if evaluators := [assigned for assigned in self._assigned.values() if assigned.evaluated_version < version]:
            self._candidate = models.read_model(version)
            if self._candidate:
                for assigned in evaluators:
                    assigned.send_evaluation(self._candidate)


def run(settings: Settings, stop: RoleControl, ready: Event) -> None:
    """Run the learner until `stop` is set. `ready` is set once it has subscribed."""
    config = {"max_poll_interval_ms": 1_800_000, "fetch_max_wait_ms": 200}
    with closing(connection.create_consumer(settings.kafka, "learner", **config)) as consumer:
        role = LearnerRole(settings, consumer)
        ready.set()
        while not stop.is_set():
            stop.reset_watchdog()
            role.run_iteration()
            stop.report_progress(role.find_stall_cause())
        role.write_due_checkpoints(now=math.inf)
