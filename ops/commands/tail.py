"""`trailcast tail`: print an output topic as JSON lines."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from kafka import KafkaConsumer, TopicPartition

from trailcast.stream.kafka.admin import acls
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.kafka_python_patches import install_compiled_parser
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("kafka",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "topic", nargs="?", choices=("recommendations", "trails", "corrections", "rejected"), default="recommendations"
    )
    parser.add_argument("--user", help="print only this user's records")
    parser.add_argument("--new", action="store_true", help="skip the records already in the topic")
    parser.add_argument("--exit", action="store_true", help="stop at the end of the topic, instead of waiting for more")
    parser.add_argument("--limit", type=int, metavar="N", help="stop after N records")


def run(args: argparse.Namespace, settings: Settings) -> None:
    topic = getattr(settings.kafka.topic_names, args.topic)
    offset_reset = "latest" if args.new else "earliest"
    with (
        acls.checked_access(settings.kafka, acls.Acl("topic", topic, ("Read",))),
        closing(
            connection.create_consumer(settings.kafka, auto_offset_reset=offset_reset, max_poll_records=10_000)
        ) as consumer,
    ):
        partitions = [TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic)]
        install_compiled_parser(consumer).assign(partitions)
        records = connection.read_to_end(consumer, partitions) if args.exit else _poll_records(consumer)
        key = args.user and args.user.encode()
        values = (
            record.value or _format_tombstone(record.key)
            for record in records
            # A tombstone with an empty key only closes a segment.
            if (record.value or record.key) and (not key or record.key == key)
        )
        for value in itertools.islice(values, args.limit and max(args.limit, 0)):
            sys.stdout.buffer.write(value + b"\n")
        sys.stdout.buffer.flush()


def _format_tombstone(key: bytes) -> bytes:
    return encode_json({"user": key.decode(errors="replace"), "deleted": True})


def _poll_records(consumer: KafkaConsumer) -> Iterator[Any]:
    while True:
        yield from itertools.chain.from_iterable(consumer.poll(500).values())
        sys.stdout.buffer.flush()
