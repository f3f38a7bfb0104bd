from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import PoiMetadata, PoiStatistics
from trailcast.learners.settings import PrivacySettings
from trailcast.stream.kafka.client.writer_epoch import build_epoch_headers
from trailcast.stream.kafka.stores.catalog_reader import CatalogFeed
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.pois.poi_statistics import DAILY_USERS_KEY, METADATA_TAG, STATISTICS_TAG, encode_poi_key
from trailcast.stream.state.storage.rows import ROW_HEADER


def build_record(key, value, version=2, epoch=2):
    encoded = value and ROW_HEADER.pack(0, 0) + VersionedCodec("a row", version, object).encode(value)
    return SimpleNamespace(key=key, value=encoded, headers=build_epoch_headers(epoch))


@pytest.mark.parametrize("metadata_version", [1, 2])
def test_large_batches_give_the_same_catalog_as_single_records(metadata_version):
    rng, records = np.random.default_rng(0), [build_record(DAILY_USERS_KEY, {1: 5}, version=1)]
    poi_keys = rng.integers(1, 2**63, 40).tolist()
    for step, key in enumerate(rng.choice(poi_keys, 300).tolist()):
        statistics, metadata = PoiStatistics(f"p{key}", step % 30 + 1), PoiMetadata(f"p{key}", f"name {step}")
        tag, value, version = (
            (STATISTICS_TAG, statistics, 2) if step % 2 else (METADATA_TAG, metadata, metadata_version)
        )
        records.append(build_record(tag + encode_poi_key(key), value if step % 7 != 5 else None, version))
    stale_record = build_record(METADATA_TAG + encode_poi_key(1), PoiMetadata("stale"), epoch=1)
    results = []
    for batches in ([[*records, stale_record]], [[record] for record in (*records, stale_record)]):
        catalog, stale_keys = Catalog(PrivacySettings()), defaultdict(set)
        feed = CatalogFeed(catalog, stale_keys)
        for batch in batches:
            feed.apply_records(3, batch)
        assert stale_keys == {3: {stale_record.key}} and 1 not in catalog and len(catalog) > 30
        results.append((list(map(catalog.get_description, poi_keys)), catalog.arrays.day_starts.tolist()))
    assert results[0] == results[1]
