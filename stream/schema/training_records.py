"""The records that workers send to learners. All records of one user reach the same shard, in order."""

from collections.abc import Iterable

import msgspec

from trailcast.learners.core.visit_records import VISIT_DTYPE, TrainingTrail
from trailcast.stream.schema.codec import VersionedCodec


class RankingExample(msgspec.Struct, array_like=True, tag=1, frozen=True, gc=False):
    """The ranking network's candidates and features before a visit, and the visited POI. `user` is a hashed id."""

    user: int
    features: bytes


class Erasure(msgspec.Struct, array_like=True, tag=2, frozen=True, gc=False):
    """An instruction to delete the vector and the buffered records of the user with this hashed id."""

    user: int


class PoiReplacement(msgspec.Struct, array_like=True, tag=3, frozen=True, gc=False):
    """An instruction to every shard to count its buffered visits to the POI key `poi` for the POI key `into`."""

    poi: int
    into: int


class NetworkExample(msgspec.Struct, array_like=True, tag=4, frozen=True, gc=False):
    """An example for the discovery ranker or a time model. `network` is the prefix of its parameters' names."""

    user: int
    network: str
    features: bytes


TrainingRecord = TrainingTrail | RankingExample | NetworkExample | Erasure | PoiReplacement
TRAINING_RECORDS_FORMAT: VersionedCodec[list[TrainingRecord]] = VersionedCodec(
    "a batch of training records", 2, list[TrainingRecord]
)


def group_by_shard(records: Iterable[TrainingRecord], shard_count: int) -> dict[int, list[TrainingRecord]]:
    groups: dict[int, list[TrainingRecord]] = {}
    for record in records:
        for index in range(shard_count) if isinstance(record, PoiReplacement) else (record.user % shard_count,):
            groups.setdefault(index, []).append(record)
    return groups


def count_visits(records: Iterable[TrainingRecord]) -> int:
    """Return the number of visits in the trails among `records`."""
    return sum(len(record.history) for record in records if isinstance(record, TrainingTrail)) // VISIT_DTYPE.itemsize
