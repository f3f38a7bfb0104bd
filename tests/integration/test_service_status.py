"""The backlog as read from Kafka, with no role running."""

from contextlib import closing, suppress

from kafka.errors import CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError

from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import service_status, topics
from trailcast.stream.kafka.admin.service_status import Backlog, fetch_service_status
from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, SourcePartition
from trailcast.stream.schema.events import ErasureEvent, PoiEventReplica, PoiMetadataEvent


def test_backlog_counts_each_event_once(broker, prefix, monkeypatch):
    settings = build_settings({"broker": broker.address, "prefix": prefix})
    names = settings.kafka.topic_names
    topics.ensure_topics(settings, ["intake", "worker"])
    status = None
    while not status:
        with suppress(CoordinatorNotAvailableError, CoordinatorLoadInProgressError, NotCoordinatorError):
            status = fetch_service_status(settings.kafka)  # A new broker creates its offsets topic on first use.
    assert not status.has_input

    source, replica = SourcePartition(names.events, "id", 0), PoiEventReplica(PoiMetadataEvent("p"))
    with closing(connection.create_producer(settings.kafka)) as producer:
        for topic in [names.events] * 10 + [names.backfill] * 5:
            producer.send(topic, b"{}", partition=0)
        for offset in (0, 3):  # Intake has forwarded six records, and has not committed them.
            batch = EventBatch(
                [ErasureEvent("u"), replica, ErasureEvent("v")], source, [offset, offset + 1, offset + 2]
            )
            producer.send(names.event_batches, EVENT_BATCH_CODEC.encode(batch), partition=0)
        producer.flush()
    assert fetch_service_status(settings.kafka).backlog == Backlog(intake=4, backfill=5, worker=4, is_estimate=False)

    monkeypatch.setattr(service_status, "_MAX_SAMPLE_BATCH_COUNT", 1)
    backlog = fetch_service_status(settings.kafka).backlog
    assert (backlog.worker, backlog.is_estimate) == (4, True)
