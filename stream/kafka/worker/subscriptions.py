"""The topics that every worker reads in full: the POI rows of all partitions, and the served model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import wait
from contextlib import asynccontextmanager
from threading import Event

from aiokafka import AIOKafkaConsumer, TopicPartition

from trailcast.stream import metrics
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.raw_records import enable_raw_records
from trailcast.stream.kafka.stores.catalog_reader import CatalogFeed
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.kafka.worker.model_loader import ModelLoader
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings

_MAX_LOADING_RECORDS = 5000
_MAX_POLL_RECORDS = 200
"""Small polls let the event loop serve recommendations in between."""
_STOP_TIMEOUT_SECONDS = 1


@asynccontextmanager
async def open_consumer(settings: KafkaSettings) -> AsyncIterator[AIOKafkaConsumer]:
    """Yield a started consumer that belongs to no group."""
    consumer = AIOKafkaConsumer(
        **connection.build_client_options(settings),
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        fetch_max_bytes=connection.MAX_FETCH_BYTES,
    )
    try:
        await consumer.start()
        yield consumer
    finally:
        # The worker's exit waits for this task, so an unreachable broker must not block it.
        await asyncio.wait([asyncio.ensure_future(consumer.stop())], timeout=_STOP_TIMEOUT_SECONDS)


async def subscribe_to_catalog(
    settings: Settings, recommender: Recommender, loaded: asyncio.Event, stale_keys: dict[int, set[bytes]]
) -> None:
    """Apply POI rows to the catalog until cancelled. `loaded` is set once the initial end offsets are reached.

    `stale_keys` is kept up to date with the keys of each partition whose last record is a stale worker's.
    """
    partitions = [
        TopicPartition(settings.kafka.topic_names.pois, index) for index in range(settings.windows.partitions)
    ]
    catalog = recommender.catalog
    feed = CatalogFeed(catalog, stale_keys)
    enable_raw_records(settings.kafka.topic_names.pois)
    async with open_consumer(settings.kafka) as consumer:
        consumer.assign(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        while True:
            # Reading the catalog applies its pending rows. At a start, that is done once for all of them.
            if loaded.is_set() or all([await consumer.position(tp) >= end for tp, end in end_offsets.items()]):
                catalog.refresh_decayed_counts()
                loaded.set()
            max_records = _MAX_POLL_RECORDS if loaded.is_set() else _MAX_LOADING_RECORDS
            for partition, records in (await consumer.getmany(timeout_ms=1000, max_records=max_records)).items():
                feed.apply_records(partition.partition, records)
            await asyncio.sleep(0)


async def subscribe_to_models(
    settings: Settings, recommender: Recommender, loaded: asyncio.Event, catalog_loaded: asyncio.Event
) -> None:
    """Activate each served model until cancelled, the first after `catalog_loaded` is set. It then sets `loaded`.

    Models are read and prepared in a thread, so that the event loop keeps serving recommendations.
    """
    loop, stop = asyncio.get_running_loop(), Event()

    def run_on_loop(function: Callable[[], None]) -> None:
        async def call_function() -> None:
            await catalog_loaded.wait()
            function()

        future = asyncio.run_coroutine_threadsafe(call_function(), loop)
        while not wait([future], _STOP_TIMEOUT_SECONDS).done:
            if stop.is_set():
                raise asyncio.CancelledError
        future.result()

    def poll_models() -> None:
        model_store, loaded_version = ModelStore(settings.kafka), -1
        loader = ModelLoader(settings, model_store, recommender, run_on_loop)
        while not stop.is_set():
            if model_store.served_version != loaded_version:
                loaded_version = loader.activate_served_model()
                loop.call_soon_threadsafe(loaded.set)
                metrics.MODEL.labels("worker").set(loaded_version)
                metrics.MODEL_TIME.set(model_store.get_publish_time(loaded_version) if loaded_version else 0)
                loader.update_index()
            model_store.poll_manifests(1)

    try:
        await asyncio.to_thread(poll_models)
    finally:
        stop.set()
