"""Service processes for tests, and topic access through confluent-kafka, a client that the service does not use."""

import json

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.schema.events import encode_event

FAST_OPTIONS = {"text_encoder": "none", "session_timeout": 4, "grace": 2, "merge_deadline": 2, "round_deadline": 2}


def create_service(address, prefix, directory, roles=(), **options):
    """Return an unstarted `ServiceProcess` with short timeouts and no text encoder download."""
    options = FAST_OPTIONS | {"broker": address, "prefix": prefix, "data_dir": directory / "data"} | options
    return ServiceProcess(options, roles, directory / "service.log")


def publish_events(service, events, topic="events", **config):
    """Send events, dicts or raw bytes, keyed by user if they have one."""
    producer = Producer({"bootstrap.servers": service.settings.kafka.broker, "enable.idempotence": True, **config})
    for event in events:
        if isinstance(event, dict):
            key, value = event.get("user"), json.dumps(event)
        else:
            key, value = getattr(event, "user", None), event if isinstance(event, bytes | None) else encode_event(event)
        while True:
            try:
                producer.produce(service.settings.kafka.prefix + topic, value, key and str(key))
                break
            except BufferError:
                producer.poll(0.1)
    assert producer.flush(60) == 0


def read_records(address, topic):
    """Return every committed record currently in `topic`."""
    options = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    consumer = Consumer({"bootstrap.servers": address, "auto.offset.reset": "earliest", **options})
    try:
        unread_partitions = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in unread_partitions])
        records = []
        while unread_partitions:
            for message in consumer.consume(10_000, 0.05):
                if message.error():
                    unread_partitions.discard(message.partition())
                else:
                    records.append(message)
        return records
    finally:
        consumer.close()


def read_json_values(service, topic):
    """Return the decoded values of an output topic. `topic` excludes the prefix."""
    kafka = service.settings.kafka
    return [json.loads(record.value()) for record in read_records(kafka.broker, kafka.prefix + topic) if record.value()]


def read_latest_recommendations(service):
    """Return each user's last recommendation, as after log compaction."""
    kafka = service.settings.kafka
    values_by_user = {
        record.key().decode(): record.value() for record in read_records(kafka.broker, kafka.prefix + "recommendations")
    }
    return {user: json.loads(value) for user, value in values_by_user.items() if value}
