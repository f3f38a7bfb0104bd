"""A shard applies corrections to its buffers, in the order of the records."""

import numpy as np

from trailcast.learners.core.visit_records import TrainingTrail, encode_visit
from trailcast.stream.schema.training_records import Erasure, PoiReplacement, group_by_shard
from trailcast.stream.settings import Settings
from trailcast.stream.training.shard import Shard

HOME, CAFE, DUPLICATE_CAFE = 0x1111_2222_3333_4444, 0x2222_3333_4444_5555, 0x3333_4444_5555_6666


def build_trail(trail_id: int, user: int, pois: list[int], category: str = "Cafe") -> TrainingTrail:
    history = b"".join(encode_visit(poi, 3_600_000 * index, 0) for index, poi in enumerate(pois))
    return TrainingTrail(trail_id, user, False, history, [(category,)] * len(pois), [()] * len(pois))


def get_buffered_pois(shard: Shard) -> list[int]:
    return shard.embedder.export_state()["trail_pois"].tolist()


def test_corrected_trail_with_same_id_replaces_erased_trail():
    shard = Shard(0, Settings(), None)
    shard.add_records([build_trail(1, 7, [HOME, CAFE])])
    corrected = build_trail(1, 7, [CAFE])
    assert shard.add_records([Erasure(7), corrected, corrected])
    assert not shard.add_records([corrected])
    assert get_buffered_pois(shard) == [CAFE]


def test_erased_poi_and_category_are_in_no_checkpoint_or_update():
    shard = Shard(0, Settings(), None)
    shard.add_records([build_trail(1, 7, [HOME, CAFE], "Secret club"), build_trail(2, 8, [CAFE, CAFE])])
    assert np.int64(HOME).tobytes() in shard.create_checkpoint(0)
    shard.add_records([Erasure(7)])
    checkpoint = shard.create_checkpoint(0)
    assert np.int64(HOME).tobytes() not in checkpoint
    assert b"Secret club" not in checkpoint
    assert all(HOME not in rows.keys for rows in shard.train_round().weights.tables.values())


def test_poi_replacement_rewrites_restored_buffers():
    original, shard = Shard(0, Settings(), None), Shard(0, Settings(), None)
    original.add_records([build_trail(1, 7, [HOME, DUPLICATE_CAFE])])
    shard.restore_checkpoint(original.create_checkpoint(0))
    shard.add_records([build_trail(2, 8, [DUPLICATE_CAFE]), PoiReplacement(DUPLICATE_CAFE, CAFE)])
    assert get_buffered_pois(shard) == [HOME, CAFE, CAFE]
    assert np.int64(DUPLICATE_CAFE).tobytes() not in shard.create_checkpoint(0)


def test_poi_replacement_reaches_every_shard():
    replacement = PoiReplacement(DUPLICATE_CAFE, CAFE)
    assert group_by_shard([Erasure(3), replacement], 2) == {0: [replacement], 1: [Erasure(3), replacement]}
