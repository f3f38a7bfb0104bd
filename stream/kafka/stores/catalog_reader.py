"""Reading of the POI catalog from the `places` topic."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from kafka import TopicPartition

from trailcast.learners.catalog.catalog import Catalog
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.writer_epoch import EpochFilter
from trailcast.stream.settings import Settings
from trailcast.stream.state.pois.poi_statistics import apply_poi_row, apply_poi_rows

_MIN_BULK_RECORD_COUNT = 64
_MAX_POLL_RECORDS = 10_000


class CatalogFeed:
    """Applies records to `catalog`. `stale_keys` has, by partition, the keys whose last record is stale."""

    def __init__(self, catalog: Catalog, stale_keys: dict[int, set[bytes]]) -> None:
        self._catalog, self._stale_keys, self._epoch_filter = catalog, stale_keys, EpochFilter()

    def apply_records(self, partition_index: int, records: Iterable[Any]) -> None:
        for headers, group in groupby(records, attrgetter("headers")):
            run = list(group)
            keys = [record.key for record in run]
            if self._epoch_filter.is_stale(partition_index, headers):
                self._stale_keys[partition_index].update(keys)
                continue
            if stale_keys := self._stale_keys[partition_index]:
                stale_keys.difference_update(keys)
            if len(run) >= _MIN_BULK_RECORD_COUNT:
                apply_poi_rows(self._catalog, partition_index, keys, [record.value or b"" for record in run])
            else:
                for record in run:
                    apply_poi_row(self._catalog, partition_index, record.key, record.value)


class CatalogReader:
    def __init__(self, settings: Settings, catalog: Catalog | None = None) -> None:
        self._catalog = Catalog(settings.privacy) if catalog is None else catalog
        topic = settings.kafka.topic_names.pois
        self._consumer = connection.create_consumer(
            settings.kafka, fetch_max_wait_ms=20, max_poll_records=_MAX_POLL_RECORDS
        )
        self._partitions = [TopicPartition(topic, index) for index in self._consumer.partitions_for_topic(topic) or ()]
        self._consumer.assign(self._partitions)
        self._feed = CatalogFeed(self._catalog, defaultdict(set))

    def read_catalog(self) -> Catalog:
        """Apply the rows written since the last call, and return the catalog."""
        records = connection.read_to_end(self._consumer, self._partitions) if self._partitions else iter(())
        while chunk := list(islice(records, _MAX_POLL_RECORDS)):
            for partition_index, group in groupby(chunk, attrgetter("partition")):
                self._feed.apply_records(partition_index, group)
        return self._catalog

    def close(self) -> None:
        self._consumer.close()
