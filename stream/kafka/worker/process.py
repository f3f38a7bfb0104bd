"""The worker process: its state directory, subscriptions, Faust app and periodic tasks."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing, suppress
from functools import partial
from threading import Event

from trailcast.errors import TrailcastError
from trailcast.stream import metrics
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.kafka.admin.topic_config import get_segment_roll_seconds
from trailcast.stream.kafka.admin.topics import BATCH_TOPIC_KEY, STATE_TOPIC_KEY, fetch_state_topic_ids
from trailcast.stream.kafka.client import connection, security
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.compat.faust_adapter import FaustAdapter, is_store_failure
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.kafka.role_control import RoleControl
from trailcast.stream.kafka.worker import loss_acceptance
from trailcast.stream.kafka.worker.changelog import Changelog
from trailcast.stream.kafka.worker.metrics_reporter import MetricsReporter
from trailcast.stream.kafka.worker.pause_detector import PauseDetector
from trailcast.stream.kafka.worker.processor import Worker
from trailcast.stream.kafka.worker.recommendation_audit import RecommendationAuditor
from trailcast.stream.kafka.worker.state_directory import StateDirectory
from trailcast.stream.kafka.worker.subscriptions import subscribe_to_catalog, subscribe_to_models
from trailcast.stream.kafka.worker.task_supervision import run_supervised
from trailcast.stream.serving.queries import QueryService
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.serving.warm_up import warm_up_kernels
from trailcast.stream.settings import Settings

CHECKPOINT_INTERVAL_SECONDS = 1.0
_GIL_SWITCH_SECONDS = 0.0005
"""A recommendation acquires the GIL after each system call and kernel, and may wait this long for another thread."""
_HEALTH_CHECK_INTERVAL_SECONDS = 0.2
_METRICS_INTERVAL_SECONDS = 2.0
_OFFSET_CHECK_INTERVAL_SECONDS = 3.0
_OFFSET_COMMIT_INTERVAL_SECONDS = 1.0
_REFRESH_TIMEOUT_SECONDS = 5
_READINESS_TIMEOUT_SECONDS, _PROGRESS_TIMEOUT_SECONDS = 20, 120
"""With unprocessed batches and no progress, a worker is not ready after the first, and exits after the second."""
_STALL_CAUSE = f"no checkpoint or recovery has advanced for {_READINESS_TIMEOUT_SECONDS} s"
HttpServerFactory = Callable[[Settings, QueryService], AbstractAsyncContextManager[str]]
"""Returns a context manager that serves the queries over HTTP and yields the server's URL."""


async def run_worker(settings: Settings, stop: RoleControl, ready: Event, serve_http: HttpServerFactory) -> None:
    """Process event batches until `stop` is set. `ready` is set while the worker is recovered and making progress."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    topic_ids = fetch_state_topic_ids(settings.kafka)
    if not settings.service.accept_loss:
        loss_acceptance.reset_acceptance(settings.kafka)
    with closing(StateDirectory(settings, topic_ids[BATCH_TOPIC_KEY])) as state_directory:
        try:
            process = WorkerProcess(settings, stop, ready, state_directory)
            await run_supervised(partial(process.run, topic_ids, serve_http))
        except Exception as error:
            if is_store_failure(error):
                state_directory.delete_state()
                raise TrailcastError(
                    f"RocksDB failed, and will be rebuilt from Kafka: {_redact_store_error(error)}"
                ) from None
            raise


class WorkerProcess:
    """Connects `Worker` to Faust and runs its periodic tasks. The first failure of any task ends all of them."""

    def __init__(self, settings: Settings, stop: RoleControl, ready: Event, state_directory: StateDirectory) -> None:
        self._settings, self._stop, self._ready, self._state_directory = settings, stop, ready, state_directory
        self._recommender = _create_recommender(settings) if settings.recommendations.score else None
        self._stale_poi_keys: dict[int, set[bytes]] = defaultdict(set)
        self._last_progress_time = 0.0
        self._metrics_reporter = MetricsReporter(self._recommender)

    async def run(
        self, topic_ids: dict[str, str], serve_http: HttpServerFactory, task_group: asyncio.TaskGroup
    ) -> None:
        settings = self._settings
        await self._start_subscriptions(task_group)
        pause_detector = PauseDetector(settings.kafka.session_timeout)
        async with BatchProducer(settings.kafka, before_send=pause_detector.raise_if_paused) as producer:
            worker = Worker(settings, producer, Changelog(settings, producer, topic_ids), self._recommender)
            async with serve_http(settings, QueryService(settings, worker.get_partition, self._recommender)) as url:
                adapter = FaustAdapter(
                    settings.kafka,
                    worker,
                    bootstrap_servers=connection.get_bootstrap_servers(settings.kafka),
                    credentials=security.build_faust_credentials(settings.kafka),
                    request_timeout_seconds=connection.get_request_timeout(settings.kafka),
                    max_fetch_bytes=connection.MAX_FETCH_BYTES,
                    state_directory=self._state_directory.path,
                    changelog_topic_id=topic_ids[STATE_TOPIC_KEY],
                    client_id=url,
                )
                try:
                    # A nested group, so that the tasks that use the producer end before it is closed.
                    await run_supervised(partial(self._process_partitions, adapter, worker, producer, pause_detector))
                except (Exception, asyncio.CancelledError):  # A failed subscription cancels this task.
                    await self._request_refresh(worker, producer)
                    raise
                await adapter.leave_group()

    async def _start_subscriptions(self, task_group: asyncio.TaskGroup) -> None:
        """Start the subscriptions, and wait until the catalog and the served model are loaded."""
        if self._recommender:
            catalog_loaded, model_loaded = asyncio.Event(), asyncio.Event()
            task_group.create_task(
                subscribe_to_catalog(self._settings, self._recommender, catalog_loaded, self._stale_poi_keys)
            )
            task_group.create_task(subscribe_to_models(self._settings, self._recommender, model_loaded, catalog_loaded))
            await catalog_loaded.wait()
            await model_loaded.wait()

    async def _process_partitions(
        self,
        adapter: FaustAdapter,
        worker: Worker,
        producer: BatchProducer,
        pause_detector: PauseDetector,
        task_group: asyncio.TaskGroup,
    ) -> None:
        """Run Faust and the periodic tasks until shutdown is requested, then write the final checkpoints."""
        task_group.create_task(adapter.run())
        task_group.create_task(self._run_checkpoint_loop(worker))
        task_group.create_task(self._run_purge_loop(worker))
        task_group.create_task(self._run_offset_check_loop(adapter, worker))
        task_group.create_task(self._run_offset_commit_loop(adapter, worker))
        if self._recommender:
            task_group.create_task(RecommendationAuditor(self._settings, worker, producer, self._recommender).run())
        try:
            await self._monitor_until_stopped(adapter, worker, pause_detector)
            await worker.revoke_partitions()
        except BaseException:
            # Before any await: Faust still runs, and must not store a cursor past a cancelled checkpoint's outputs.
            producer.disable_sending()
            self._ready.clear()
            raise

    async def _run_checkpoint_loop(self, worker: Worker) -> None:
        """Stagger the partitions' checkpoints, so that a recommendation waits for at most one."""
        while True:
            partition_indexes = list(worker.assigned) or [0]
            for partition_index in partition_indexes:
                await asyncio.sleep(CHECKPOINT_INTERVAL_SECONDS / len(partition_indexes))
                await worker.checkpoint_partition(partition_index)
                if worker.assigned.get(partition_index) and self._stale_poi_keys[partition_index]:
                    await worker.repair_poi_rows(partition_index, self._stale_poi_keys.pop(partition_index))

    async def _run_offset_commit_loop(self, adapter: FaustAdapter, worker: Worker) -> None:
        """Commit the checkpointed offsets periodically, and at once if intake is waiting for them."""
        committed_state = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_OFFSET_COMMIT_INTERVAL_SECONDS):
                    await worker.backfill_checkpointed.wait()
            worker.backfill_checkpointed.clear()
            offsets = {index: assigned.checkpoint_offset + 1 for index, assigned in worker.assigned.items()}
            if adapter.is_recovered and (state := (worker.writer_epoch, offsets)) != committed_state:
                committed_state = state
                await adapter.commit_offsets(offsets)

    async def _run_purge_loop(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(get_segment_roll_seconds(self._settings.kafka.retention))
            await worker.purge_erased_data()
            self._state_directory.delete_abandoned_state()

    async def _run_offset_check_loop(self, adapter: FaustAdapter, worker: Worker) -> None:
        """Repair truncated changelogs. A worker that has checkpointed every batch counts as making progress."""
        while True:
            await asyncio.sleep(_OFFSET_CHECK_INTERVAL_SECONDS)
            self._state_directory.record_heartbeat()
            read_offsets = {index: assigned.next_batch_offset for index, assigned in worker.assigned.items()}
            if adapter.is_recovered and (offset_ranges := await adapter.fetch_offset_ranges()) is not None:
                self._raise_if_truncated(read_offsets, offset_ranges)
                await worker.repair_changelogs(offset_ranges)
                if all(
                    assigned.checkpoint_offset + 1 >= offset_ranges[index].batch_end
                    for index, assigned in worker.assigned.items()
                    if index in offset_ranges
                ):
                    self._last_progress_time = time.monotonic()

    def _raise_if_truncated(self, read_offsets: dict[int, int], offset_ranges: dict[int, OffsetRange]) -> None:
        """Batches at offsets that were already read would be skipped. The restart decides how to continue."""
        for index in read_offsets.keys() & offset_ranges.keys():
            if (end_offset := offset_ranges[index].batch_end) < read_offsets[index]:
                metrics.DATA_LOSS_TIME.labels(BATCH_TOPIC_KEY).set_to_current_time()
                raise TrailcastError(
                    f"{self._settings.kafka.topic_names.event_batches} partition {index} was truncated to offset "
                    f"{end_offset} after it had been read up to offset {read_offsets[index]}"
                )

    async def _monitor_until_stopped(
        self, adapter: FaustAdapter, worker: Worker, pause_detector: PauseDetector
    ) -> None:
        """Check health, and update readiness and metrics."""
        last_metrics_time = 0.0
        last_positions: list[int] | None = None
        while not self._stop.is_set():
            self._stop.reset_watchdog()
            await asyncio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)
            pause_detector.raise_if_paused()
            adapter.check_running()
            if (positions := adapter.changelog_positions) != last_positions:
                last_positions, self._last_progress_time = positions, time.monotonic()
            if (stall_seconds := time.monotonic() - self._last_progress_time) > _PROGRESS_TIMEOUT_SECONDS:
                raise TrailcastError(
                    f"the worker has made no progress for {stall_seconds:.0f} s (limit {_PROGRESS_TIMEOUT_SECONDS} s)"
                )
            is_stalled = stall_seconds > _READINESS_TIMEOUT_SECONDS
            self._stop.report_progress(_STALL_CAUSE if is_stalled else "")
            if adapter.is_recovered:
                self._ready.set()
            else:
                self._ready.clear()
            if adapter.is_recovered and time.monotonic() > last_metrics_time + _METRICS_INTERVAL_SECONDS:
                last_metrics_time = time.monotonic()
                self._metrics_reporter.update_metrics(adapter, worker)

    async def _request_refresh(self, worker: Worker, disabled_producer: BatchProducer) -> None:
        """Before an unclean exit, ask the next owner to resend the recommendations that this worker may overwrite."""
        with suppress(Exception):
            async with asyncio.timeout(_REFRESH_TIMEOUT_SECONDS), BatchProducer(self._settings.kafka) as producer:
                await disabled_producer.producer.flush()
                await worker.request_refresh(producer)


def _redact_store_error(error: Exception) -> str:
    """Return RocksDB's error category, or the operating system's reason. The rest of the message may quote a row."""
    parts = str(error).split(": ")
    return parts[-1] if parts[0] == "IO error" else parts[0]


def _create_recommender(settings: Settings) -> Recommender:
    warm_up_kernels(settings)
    return Recommender(settings, LiveAccuracy())
