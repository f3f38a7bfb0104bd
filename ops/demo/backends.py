"""The demo's backends: the service on a local Kafka broker, or an in-process replay when Kafka is unavailable."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
from kafka import TopicPartition

from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.publisher import Publisher
from trailcast.stream.schema.events import Event, Visit
from trailcast.stream.schema.outputs import Recommendation

_DEMO_OPTIONS = {"text_encoder": "none", "round_deadline": 1, "merge_deadline": 2}
"""No text encoder download, and short deadlines, because a simulated day takes seconds."""


class KafkaBackend:
    """Starts a broker and the service with their data in `data_directory`. `stack` stops both."""

    def __init__(self, data_directory: Path, stack: ExitStack) -> None:
        broker = stack.enter_context(LocalBroker(data_directory / "kafka", port=0))
        options = _DEMO_OPTIONS | {"broker": broker.address, "data_dir": data_directory}
        self.service = stack.enter_context(ServiceProcess(options, log=data_directory / "service.log"))
        kafka, partition_count = self.service.settings.kafka, self.service.settings.windows.partitions
        self._consumer = stack.enter_context(closing(connection.create_consumer(kafka, max_poll_records=100_000)))
        topic = kafka.topic_names.recommendations
        self._consumer.assign([TopicPartition(topic, partition_index) for partition_index in range(partition_count)])
        self._model_version = 0

    def process_events(self, events: list[Event]) -> list[Recommendation]:
        """Publish `events` and return their recommendations, after waiting for a newer model to be served."""
        asyncio.run(self._publish_events(events))
        last_visit_ids = {event.user: event.id for event in events if isinstance(event, Visit)}
        recommendations: list[Recommendation] = []

        def has_all_recommendations() -> bool:
            for records in self._consumer.poll(200).values():
                recommendations.extend(msgspec.json.decode(record.value, type=Recommendation) for record in records)
            received = {(recommendation.user, recommendation.after) for recommendation in recommendations}
            return last_visit_ids.items() <= received

        def get_newer_version() -> int:
            version = int(self.service.get_metric("trailcast_model_number", role="worker"))
            return version if version > self._model_version else 0

        self.service.wait_until(has_all_recommendations, "recommendations")
        self._model_version = self.service.wait_until(get_newer_version, "a new model")
        return recommendations

    async def _publish_events(self, events: list[Event]) -> None:
        async with Publisher(self.service.settings) as publisher:
            await publisher.publish_events(events)


class ReplayBackend:
    """Processes events in this process, with no broker."""

    def __init__(self) -> None:
        from trailcast.stream.offline.replay import Replay  # Only this backend loads Numba into the demo's process.

        self._replay = Replay(build_settings(_DEMO_OPTIONS))

    def process_events(self, events: list[Event]) -> list[Recommendation]:
        """Apply `events` and return their recommendations."""
        return [
            recommendation for event in events for recommendation in self._replay.process_event(event).recommendations
        ]
