"""Reading a topic with aiokafka without building a `ConsumerRecord`, which costs more than parsing the record."""

from typing import Any

from aiokafka.consumer import fetcher

_raw_topics: set[str] = set()


class _RawPartitionRecords(fetcher.PartitionRecords):
    def __init__(self, partition: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(partition, *args, **kwargs)
        if partition.topic in _raw_topics:
            self._consumer_record = _keep_record


def _keep_record(_: Any, record: Any) -> Any:
    return record


def enable_raw_records(topic: str) -> None:
    """Make this process's consumers return the parser's records for `topic`, which have no topic or partition."""
    _raw_topics.add(topic)
    fetcher.PartitionRecords = _RawPartitionRecords
