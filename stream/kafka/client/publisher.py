"""Publishing of events to the service's own input topics, keyed by user to preserve each user's event order."""

import asyncio
from collections.abc import Iterable
from typing import Self

from aiokafka.errors import KafkaConnectionError, TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.schema.events import Event, encode_event, get_event_key
from trailcast.stream.settings import Settings

_PUBLISH_TIMEOUT_SECONDS = 60


class Publisher:
    """An asynchronous context manager that holds one producer connection.

    With `backfill`, events go to the topic that intake forwards only as fast as the workers have spare capacity.
    """

    def __init__(self, settings: Settings, backfill: bool = False) -> None:
        names = settings.kafka.topic_names
        self._kafka_settings, self._topic = settings.kafka, names.backfill if backfill else names.events

    async def __aenter__(self) -> Self:
        try:
            self._batch_producer = await BatchProducer(self._kafka_settings).__aenter__()
        except KafkaConnectionError:
            raise connection.build_unreachable_error(self._kafka_settings) from None
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._batch_producer.__aexit__(*exception_info)

    async def publish_events(self, events: Iterable[Event]) -> None:
        """Send `events`, and return once Kafka has acknowledged them."""
        try:
            async with asyncio.timeout(_PUBLISH_TIMEOUT_SECONDS):
                await self._send_events(events)
        except UnknownTopicOrPartitionError:
            raise TrailcastError(f"there is no topic {self._topic}; run `trailcast topics --create`") from None
        except TopicAuthorizationFailedError:
            raise TrailcastError(f"Kafka does not allow Write on topic {self._topic}") from None
        except TimeoutError:
            raise connection.build_unreachable_error(self._kafka_settings) from None

    async def _send_events(self, events: Iterable[Event]) -> None:
        producer, topic = self._batch_producer, self._topic
        records = ((get_event_key(event).encode(), encode_event(event)) for event in events)
        groups = await producer.group_by_partition(topic, records)
        enqueue_calls = (producer.enqueue_records(topic, index, group) for index, group in groups.items())
        for batches in await asyncio.gather(*enqueue_calls):
            for send_future, _ in batches:
                await asyncio.shield(send_future)
