"""Removal of erased POIs' and categories' rows from every model on the `models` topic."""

import logging
import time

import msgspec
import numpy as np

from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.erasure import NO_KEYS, collect_row_keys, erase_unreferenced_rows, select_unreferenced_keys
from trailcast.fed_agg.messages import Model
from trailcast.learners.core.keys import merge_sorted_keys
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.admin.topic_config import get_segment_roll_seconds
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.catalog_reader import CatalogReader
from trailcast.stream.kafka.stores.model_publisher import ModelPublisher
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
EXTERNAL_KEYS_BLOB = "external-keys"
_SEGMENT_ROLL_BLOB = "segment-roll"
_MIN_INTERVAL_SECONDS = 5
_IDLE_TIME_FACTOR = 10
"""The next pass waits this many times the duration of the last one, so rewriting large models delays few rounds."""


class RowEraser:
    """Rewrites models under their versions, so it waits for no round and no evaluation.

    The keys of rows that did not come from this service's users, as after an import, are stored as external. Their
    rows stay although the catalog does not know them. A key stops being external once the catalog knows it.
    """

    def __init__(
        self,
        settings: Settings,
        aggregator: Aggregator,
        model_store: ModelStore,
        publisher: ModelPublisher,
        writer: BlobWriter,
        catalog_reader: CatalogReader,
    ) -> None:
        self._aggregator, self._publisher, self._writer = aggregator, publisher, writer
        self._read_catalog = catalog_reader.read_catalog
        self._segment_roll_seconds = get_segment_roll_seconds(settings.kafka.retention)
        self._next_pass_time, self._next_segment_roll_time = 0.0, time.monotonic() + self._segment_roll_seconds
        topic = settings.kafka.topic_names.pois
        with connection.create_admin_client(settings.kafka) as admin:
            self._catalog_topic_id = topics.fetch_topic_ids(admin, [topic])[topic]
        self._external_keys = np.frombuffer(model_store.read_required_blob(EXTERNAL_KEYS_BLOB) or b"", "<i8")
        if manifest := model_store.manifests.get(EXTERNAL_KEYS_BLOB):
            # A recreated topic is incomplete until the workers have filled it again.
            is_origin_unknown = msgspec.json.decode(manifest.metadata, type=str) != self._catalog_topic_id
        else:
            is_origin_unknown = bool(aggregator.served.header.installed_version) or not len(self._read_catalog())
        if is_origin_unknown or not manifest:
            blob = self.add_external_rows(aggregator.latest if is_origin_unknown else Model())
            writer.write_blobs({EXTERNAL_KEYS_BLOB: blob})

    def add_external_rows(self, model: Model) -> Blob:
        """Mark the rows of `model` that the catalog does not know as external. Return the new `EXTERNAL_KEYS_BLOB`."""
        keys = merge_sorted_keys([self._external_keys, collect_row_keys(model.weights)])
        self._external_keys = select_unreferenced_keys(keys, self._read_catalog())
        return Blob(self._catalog_topic_id, self._external_keys.astype("<i8").tobytes())

    def is_pass_due(self) -> bool:
        return time.monotonic() >= self._next_pass_time

    def erase_rows(self, hub_keys: np.ndarray = NO_KEYS) -> None:
        """Rewrite the models that have erased rows. The rows of `hub_keys` belong to the federation, and stay."""
        start_time, external_count = time.monotonic(), len(self._external_keys)
        blob = self.add_external_rows(Model())
        if len(self._external_keys) != external_count:
            self._writer.write_blobs({EXTERNAL_KEYS_BLOB: blob})
        catalog, retained_keys = self._read_catalog(), merge_sorted_keys([self._external_keys, hub_keys])
        models = self._aggregator.rewrite_models(lambda model: erase_unreferenced_rows(model, catalog, retained_keys))
        blobs = self._publisher.erase_rows(models, lambda keys: select_unreferenced_keys(keys, catalog, retained_keys))
        if blobs:
            self._writer.write_blobs(blobs)
            log.debug("removed erased rows from %d blobs", len(blobs))
        if start_time >= self._next_segment_roll_time:  # Kafka compacts only segments that a later record has closed.
            self._writer.write_blobs({_SEGMENT_ROLL_BLOB: Blob(None, b"-")})
            self._next_segment_roll_time = start_time + self._segment_roll_seconds
        end_time = time.monotonic()
        self._next_pass_time = end_time + max(_MIN_INTERVAL_SECONDS, _IDLE_TIME_FACTOR * (end_time - start_time))
