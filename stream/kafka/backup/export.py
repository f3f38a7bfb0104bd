"""Computing every user's recommendation from the state, the catalog and the model that are stored in Kafka."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from trailcast.fed_agg.messages import Model
from trailcast.stream.backup.temporary_store import open_temporary_store
from trailcast.stream.kafka.backup.state_reader import StateReader
from trailcast.stream.kafka.stores.catalog_reader import CatalogReader
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.settings import Settings
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.effect_buffer import EffectBuffer
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore
from trailcast.stream.state.storage.rows import RowStore
from trailcast.stream.state.users.user_editor import UserEditor

_USERS_PER_BATCH = 256
_CACHE_BYTES = 2**26
_PENDING_BATCH_OFFSET = 2**62
"""Higher than the offset of any stored row. A row that already includes an event drops it as a duplicate."""


def compute_recommendations(settings: Settings, model: Model) -> Iterator[list[bytes]]:
    """Yield the recommendation of each user who has a visit as JSON, in batches."""
    recommender = Recommender(settings)
    with closing(CatalogReader(settings, recommender.catalog)) as catalog_reader:
        catalog_reader.read_catalog()
    recommender.activate_model(recommender.prepare_model(model))
    with closing(StateReader(settings.kafka)) as reader:
        for index in range(reader.partition_count):
            with open_temporary_store() as store:
                _load_partition(reader, index, store, settings)
                yield from rank_users(store, settings, recommender)


def _load_partition(reader: StateReader, index: int, store: RocksDbStore, settings: Settings) -> None:
    """Load the checkpoint and apply the later batches, so that erasures count even if the workers are behind."""
    checkpoint = reader.load_checkpoint(index, store)
    partition = Partition(index, store, settings)
    for batch in reader.read_pending_batches(checkpoint):
        partition.apply_batch(batch, max(partition.cursor.offset + 1, _PENDING_BATCH_OFFSET), timestamp_ms=0)
        partition.take_effects()
        store.write_rows(partition.take_changes().get_rows(), store.position)
        partition.shrink_cache(_CACHE_BYTES)


def rank_users(store: RowStore, settings: Settings, recommender: Recommender) -> Iterator[list[bytes]]:
    """Yield the recommendations of the users in `store` as JSON, in batches."""
    cursor = Cursor()
    effects = EffectBuffer(0, 1, cursor)
    editor = UserEditor(store, settings, cursor, effects, expires_users=False)
    users = editor.table.iterate_stored_users()
    while batch := list(islice(users, _USERS_PER_BATCH)):
        for _, user, archive in batch:
            editor.request_prediction(user, *user.get_full_history(archive))
        (result,) = recommender.build_recommendations([effects.take_effects()])
        yield [record for _, record in result.records]
