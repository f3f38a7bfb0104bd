"""The workers' batch producer, for synchronous code. kafka-python's producer encodes each record in Python."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.batch_producer import BatchProducer, KeyValue
from trailcast.stream.settings.kafka import KafkaSettings

SendRecords = Callable[[str, int, Sequence[KeyValue]], None]
"""Sends records to a topic's partition, and returns once Kafka has acknowledged them."""
_SEND_TIMEOUT_SECONDS = 300


@contextmanager
def open_blocking_producer(settings: KafkaSettings) -> Iterator[SendRecords]:
    async def start_producer() -> BatchProducer:
        return await BatchProducer(settings).__aenter__()

    async def send_records(topic: str, partition_index: int, records: Sequence[KeyValue]) -> None:
        try:
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await producer.send_records(topic, partition_index, records)
                await producer.wait_for_acks()
        except TimeoutError:
            raise connection.build_unreachable_error(settings) from None

    with asyncio.Runner() as runner:
        producer = runner.run(start_producer())
        try:
            yield lambda *arguments: runner.run(send_records(*arguments))
        finally:
            runner.run(producer.__aexit__())
