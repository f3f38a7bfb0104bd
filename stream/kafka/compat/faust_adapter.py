"""The worker's interface to Faust, and all use of Faust's private API.

Faust assigns partitions, opens each partition's RocksDB and decides when its changelog has been recovered. Records are
intercepted at its consumer, in batches, and bypass its streams: streams cost more per record than the rest of a
worker, and drop records around a rebalance.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import faust
from aiokafka.errors import IllegalStateError, KafkaError
from faust.exceptions import ConsistencyError
from faust.stores import rocksdb
from faust.transport.drivers import aiokafka as aiokafka_driver
from faust.types import TP

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore, open_database

_BUSY_FETCH_WAIT_MS, _IDLE_FETCH_WAIT_MS = 25, 500
"""aiokafka omits a partition from a fetch once its records have waited 0.1 s, so long fetches slow a busy worker."""
_IDLE_AFTER_SECONDS = 1
_MAX_HEARTBEAT_BYTES = 64
"""A fetch with at most this many bytes per partition holds only clock heartbeats."""
_LEAVE_GROUP_TIMEOUT_SECONDS = 5

# Faust's services log every step under the module that defines their class, which for the subclasses is this one.
logging.getLogger(__name__).setLevel(logging.ERROR)


class PartitionHandler(Protocol):
    """Receives assignment changes and event batches. All dictionaries are keyed by partition index."""

    async def assign_partitions(
        self, stores: dict[int, RocksDbStore], offset_ranges: dict[int, OffsetRange], /
    ) -> None:
        """Start processing partitions whose changelogs have been recovered."""

    async def revoke_partitions(self) -> None:
        """Checkpoint and release all partitions."""

    def replay_changelog(self, store: RocksDbStore, records: list[Any], /) -> None:
        """Write changelog records to `store` during recovery."""

    async def process_batches(self, records: dict[int, list[Any]], /) -> dict[int, int]:
        """Apply each partition's records. Return the offset to seek to, for each partition whose fetch had a gap."""


class _RecoveryPlan(NamedTuple):
    """The changelog offsets to read under one assignment, by partition index. End offsets are exclusive."""

    start_offsets: dict[int, int]
    end_offsets: dict[int, int]


class _Store(rocksdb.Store):
    app: Any

    def _open_for_partition(self, partition: int) -> Any:
        return open_database(self.partition_path(partition))

    def apply_changelog_batch(self, *_: Any, **__: Any) -> None:
        """Do nothing: `FaustAdapter.intercept_records` has already written these rows."""

    def persisted_offset(self, tp: TP) -> int:
        return self.app.adapter.get_store(tp.partition).position


class _Table(faust.Table):
    def _new_store(self) -> Any:
        return _Store("rocksdb://", self.app, self, table_name=self.name)


class _Consumer(aiokafka_driver.Consumer):
    app: Any

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        records = await super()._getmany(active_partitions, timeout)
        return await self.app.adapter.intercept_records(records)

    async def highwaters(self, *partitions: TP) -> Any:
        """Faust calls this at the start of each recovery."""
        return await self.app.adapter.plan_recovery(partitions)


class _Transport(aiokafka_driver.Transport):
    Consumer = _Consumer


class _App(faust.App):
    adapter: "FaustAdapter"

    def _init_fixups(self) -> Any:
        """Faust would set up Django if DJANGO_SETTINGS_MODULE is set."""
        return []

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)


def is_store_failure(error: Exception) -> bool:
    """Return whether `error` means that the local RocksDB state is unusable.

    rocksdict raises plain `Exception`. Faust raises `ConsistencyError` for a store that is ahead of its changelog.
    """
    return type(error) in (Exception, ConsistencyError)


class FaustAdapter:
    """Runs a Faust app that delivers assignments and event batches to `handler`.

    Args:
        bootstrap_servers: Brokers as HOST:PORT.
        credentials: Faust's credentials object, or None for plain text.
        state_directory: The directory of the RocksDB databases.
        changelog_topic_id: Kafka's id of the state topic.
        client_id: The worker's URL, which other processes read from the consumer group's description.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        handler: PartitionHandler,
        *,
        bootstrap_servers: Sequence[str],
        credentials: Any,
        request_timeout_seconds: float,
        max_fetch_bytes: int,
        state_directory: Path,
        changelog_topic_id: str,
        client_id: str,
    ) -> None:
        self._handler, self._changelog_topic_id = handler, changelog_topic_id
        self._batch_topic, self._changelog_topic = settings.topic_names.event_batches, settings.topic_names.state
        self._callback_failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._recovery_plan: _RecoveryPlan | None = None
        self._has_assignment = self._is_handler_assigned = False
        self._stores: dict[int, RocksDbStore] = {}
        self._last_busy_time, self._max_fetch_bytes = 0.0, max_fetch_bytes
        app = _App(
            settings.prefix + "worker",
            broker=[f"kafka://{server}" for server in bootstrap_servers],
            broker_credentials=credentials,
            broker_client_id=client_id,
            broker_session_timeout=settings.session_timeout,
            broker_heartbeat_interval=settings.session_timeout / 5,
            broker_request_timeout=request_timeout_seconds,
            broker_commit_interval=3600,
            broker_max_poll_records=2000,
            consumer_max_fetch_size=2**21,
            env={},  # Otherwise variables such as APP_VERSION and BROKER_URL override these arguments.
            datadir=state_directory,
            store="rocksdb://",
            Table=_Table,
            table_standby_replicas=0,
            stream_recovery_delay=0.1,
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )
        app.adapter = self
        topic_options: dict[str, Any] = {"key_serializer": "raw", "value_serializer": "raw", "acks": False}
        changelog_topic = app.topic(self._changelog_topic, **topic_options)
        self._table: Any = app.Table("state", changelog_topic=changelog_topic, on_recover=self._on_recovered)
        app.topics.add(app.topic(self._batch_topic, **topic_options))
        app.on_partitions_revoked.connect(self._on_revoked, weak=False)
        app.on_partitions_assigned.connect(self._on_assigned, weak=False)
        self._app: Any = app

    @property
    def is_recovered(self) -> bool:
        return self._is_handler_assigned and not self._app.rebalancing

    @property
    def changelog_positions(self) -> list[int]:
        """Each store's last changelog offset, which advances with every checkpoint and during recovery."""
        return [store.position for store in self._stores.values()]

    async def run(self) -> None:
        """Start Faust, then wait until cancelled, or raise the first exception of a handler or store.

        The process must exit after such an exception, because its state may be ahead of its checkpoint. Cancellation
        does not reach Faust, whose services would have to finish pending Kafka requests before they stop.
        """
        await asyncio.gather(asyncio.shield(self._app.start()), self._callback_failure)

    async def leave_group(self) -> None:
        """Stop the consumer, so that the group rebalances without waiting for the session timeout."""
        await asyncio.wait([asyncio.ensure_future(self._app.consumer.stop())], timeout=_LEAVE_GROUP_TIMEOUT_SECONDS)

    def check_running(self) -> None:
        """Raise if Faust has crashed or stopped."""
        if self._app.crashed or self._app.should_stop:
            raise self._app.crash_reason or TrailcastError("Faust stopped unexpectedly")

    def get_lag(self, next_offsets: dict[int, int]) -> int:
        """Return the number of event batches at or after `next_offsets`, as of the last fetch."""
        end_offsets = {index: self._app.consumer.highwater(TP(self._batch_topic, index)) for index in next_offsets}
        return sum(max(end_offset - next_offsets[index], 0) for index, end_offset in end_offsets.items() if end_offset)

    async def fetch_offset_ranges(self) -> dict[int, OffsetRange] | None:
        """Return the retained offsets of the assigned partitions, or None if the request fails."""
        with suppress(KafkaError):
            return await self._request_offset_ranges(list(self._stores))
        return None

    async def commit_offsets(self, next_offsets: dict[int, int]) -> None:
        """Commit the checkpointed offsets to the group. They are only a hint: the cursor rows are authoritative."""
        if next_offsets:
            offsets = {TP(self._batch_topic, index): offset for index, offset in next_offsets.items()}
            await self._app.consumer._commit(offsets)

    def get_store(self, partition_index: int) -> RocksDbStore:
        """Return the partition's store, opening its database on first use."""
        if partition_index not in self._stores:
            faust_store = self._table.data
            self._stores[partition_index] = RocksDbStore(
                faust_store._db_for_partition(partition_index), faust_store.offset_key, self._changelog_topic_id
            )
        return self._stores[partition_index]

    async def plan_recovery(self, partitions: tuple[TP, ...]) -> dict[TP, int]:
        """Record the changelog offsets that this recovery must read, and return the end offsets."""
        generation = self._app.rebalancing_count
        consumer_thread = self._app.consumer._thread
        end_offsets = await consumer_thread.highwaters(*partitions)
        earliest_offsets = await consumer_thread.earliest_offsets(*partitions)
        if self._has_assignment and generation == self._app.rebalancing_count:
            for tp, earliest_offset in earliest_offsets.items():
                store = self.get_store(tp.partition)
                if earliest_offset > store.position + 1:
                    store.record_gap(earliest_offset)
            self._recovery_plan = _RecoveryPlan(
                start_offsets={tp.partition: self.get_store(tp.partition).position + 1 for tp in partitions},
                end_offsets={tp.partition: end_offset for tp, end_offset in end_offsets.items()},
            )
        return end_offsets

    async def intercept_records(self, fetched: dict[TP, list[Any]]) -> dict[TP, list[Any]]:
        """Process one fetch. Return only each partition's last changelog record, which Faust needs to end recovery."""
        try:
            changelogs = {
                tp: records for tp, records in fetched.items() if tp.topic == self._changelog_topic and records
            }
            # A fetch can outlast its assignment, or the recovery that requested it.
            if self._recovery_plan and not self._is_handler_assigned:
                for tp, records in changelogs.items():
                    store = self.get_store(tp.partition)
                    if new_records := [record for record in records if record.offset > store.position]:
                        self._handler.replay_changelog(store, new_records)
            if batches := {tp.partition: records for tp, records in fetched.items() if tp.topic == self._batch_topic}:
                for partition_index, offset in (await self._handler.process_batches(batches)).items():
                    await self._rewind_partition(TP(self._batch_topic, partition_index), offset)
            self._adjust_fetcher(sum(len(record.value) for records in batches.values() for record in records))
        except Exception as error:
            await self._report_failure(error)
        return {tp: records[-1:] for tp, records in changelogs.items()}

    async def _rewind_partition(self, tp: TP, offset: int) -> None:
        consumer = self._app.consumer
        if (earliest_offset := (await consumer.earliest_offsets(tp))[tp]) > offset:
            raise TrailcastError(
                f"{tp.topic} partition {tp.partition}: offsets {offset} to {earliest_offset - 1} "
                "expired before they were read"
            )
        with suppress(IllegalStateError):  # The partition has just been revoked.
            await consumer.seek_wait({tp: offset})

    def _adjust_fetcher(self, received_bytes: int) -> None:
        """Set the fetch options that Faust does not expose."""
        if received_bytes > _MAX_HEARTBEAT_BYTES * len(self._stores):
            self._last_busy_time = time.monotonic()
        is_busy = time.monotonic() < self._last_busy_time + _IDLE_AFTER_SECONDS
        fetcher = self._app.consumer._thread._consumer._fetcher
        fetcher._fetch_max_bytes = self._max_fetch_bytes
        fetcher._fetch_max_wait_ms = _BUSY_FETCH_WAIT_MS if is_busy else _IDLE_FETCH_WAIT_MS

    async def _request_offset_ranges(self, partition_indexes: list[int]) -> dict[int, OffsetRange]:
        consumer_thread = self._app.consumer._thread
        changelog_partitions = [TP(self._changelog_topic, index) for index in partition_indexes]
        batch_partitions = [TP(self._batch_topic, index) for index in partition_indexes]
        earliest_offsets = await consumer_thread.earliest_offsets(*changelog_partitions, *batch_partitions)
        end_offsets = await consumer_thread.highwaters(*batch_partitions)
        return {
            batch_partition.partition: OffsetRange(
                changelog_start=earliest_offsets[changelog_partition],
                batch_start=earliest_offsets[batch_partition],
                batch_end=end_offsets[batch_partition],
            )
            for changelog_partition, batch_partition in zip(changelog_partitions, batch_partitions, strict=True)
        }

    async def _on_recovered(self) -> None:
        """Faust also calls this when a rebalance interrupts a recovery, so check the positions against the plan."""
        try:
            plan = self._recovery_plan
            if not plan or any(self.get_store(index).position + 1 < end for index, end in plan.end_offsets.items()):
                return
            offset_ranges = await self._request_offset_ranges(list(plan.end_offsets))
            if plan is not self._recovery_plan or self._is_handler_assigned:
                return
            for index, offset_range in offset_ranges.items():
                if offset_range.changelog_start > plan.start_offsets[index]:
                    self.get_store(index).record_gap(offset_range.changelog_start)
            self._is_handler_assigned = True
            stores = {index: self.get_store(index) for index in offset_ranges}
            await self._handler.assign_partitions(stores, offset_ranges)
            if plan is self._recovery_plan:
                self._delete_unassigned_databases(list(offset_ranges))
        except Exception as error:
            await self._report_failure(error)

    def _delete_unassigned_databases(self, assigned_indexes: list[int]) -> None:
        """A user's erasure would never reach the local copy of a partition that another worker now owns."""
        faust_store = self._table.data
        for directory in set(faust_store.path.glob("*.db")) - set(map(faust_store.partition_path, assigned_indexes)):
            shutil.rmtree(directory)

    async def _on_assigned(self, *_: Any, **__: Any) -> None:
        self._has_assignment = True

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        try:
            self._recovery_plan, self._has_assignment, self._is_handler_assigned = None, False, False
            await self._handler.revoke_partitions()
            self._stores.clear()
        except Exception as error:
            await self._report_failure(error)

    async def _report_failure(self, error: Exception) -> None:
        """Raise `error` from `run`, and block the caller forever: Faust would log the error and continue."""
        if not self._callback_failure.done():
            self._callback_failure.set_exception(error)
        await asyncio.Event().wait()
