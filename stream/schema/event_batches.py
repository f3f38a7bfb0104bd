"""Event batches: validated events for one user partition, as stored in the `packs` topic.

The log of batches alone determines every trail. The structs are stored as arrays: never reorder their fields.
"""

from collections.abc import Iterator

import msgspec
from murmurhash2 import murmurhash2

from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.stream.schema.codec import VersionedCodec, encode_in_chunks
from trailcast.stream.schema.events import Event, PoiEventReplica

_KAFKA_MURMUR2_SEED = 0x9747B28C


class SourcePartition(msgspec.Struct, array_like=True, frozen=True):
    """A partition of an input topic. Kafka's `topic_id` changes when the topic is recreated.

    `leader_epoch` is that of the records. Together with their offsets it increases even if the log is truncated.
    """

    topic: str
    topic_id: str
    partition_index: int
    leader_epoch: int = 0

    @property
    def key(self) -> str:
        return f"{self.topic_id}/{self.partition_index}"


class RoutedCount(msgspec.Struct, array_like=True, frozen=True, tag=30, gc=False):
    """The number of records from `start_offset` of an input partition that intake has sent to a user partition."""

    start_offset: int
    record_count: int


class RefreshRequest(msgspec.Struct, array_like=True, tag=4):
    """A request to resend the recommendation of `user`, which a stale one may have overwritten."""

    user: str


class ImportedRow(msgspec.Struct, array_like=True, tag=5):
    """A version 1 state row from a replay. It is imported only if the service has no row for `key`."""

    key: bytes
    row: bytes


class UserAddress(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A user's row key and routing hash, which identify the row without the id. None routes to all partitions."""

    key: bytes
    routing_hash: int | None


class ImportedUser(msgspec.Struct, array_like=True, tag=20):
    """A user's whole state from another deployment, to be merged into this one's.

    Attributes:
        user: The id, which is empty for an erased or merged user.
        state: The encoded state, including the archive.
        is_restore: Whether the user's idle time continues instead of restarting.
        retrain: Whether the history is also sent to the learners.
    """

    address: UserAddress
    user: str
    state: bytes
    is_restore: bool = False
    retrain: bool = False


class ImportedPoi(msgspec.Struct, array_like=True, tag=21):
    """A POI's metadata from another deployment or a merged POI. It fills only the fields that are unknown."""

    metadata: PoiMetadata


class ImportedPrivateVotes(msgspec.Struct, array_like=True, tag=22):
    """The private votes of erased visitors of the POI with the key `poi_key`."""

    poi_key: int
    vote_count: int


class ImportMarker(msgspec.Struct, array_like=True, tag=23):
    """The start or the end of an import, in every partition."""

    import_id: str
    is_complete: bool = False


class UserTransfer(msgspec.Struct, array_like=True, tag=24):
    """The encoded `state` of a merged user, on its way to the user `user`.

    Attributes:
        requested_ms: The time of the merge, or None if the transfer cannot overlap with other events.
        path: The row keys of the merged users that it has passed, in order.
    """

    user: str
    state: bytes
    requested_ms: int | None
    path: tuple[bytes, ...]


class AliasErasure(msgspec.Struct, array_like=True, tag=25):
    """Removes a merged user's reference to a user who was erased. Events up to `cutoff_ms` are then dropped."""

    address: UserAddress
    cutoff_ms: int


class TrailHold(msgspec.Struct, array_like=True, tag=29):
    """Stops or resumes the closing of days, so that two deployments never close the same day during a cut-over.

    With `is_restore`, no timeout is due during the hold. Otherwise those that were due at its start still apply.
    """

    is_held: bool
    is_restore: bool = False


# Sweeps run at arbitrary times, so they change shared statistics only by appending these entries to their own log.


class UserExpiry(msgspec.Struct, array_like=True, tag=26):
    """Erases the user with the row key `key`, if that user is still idle."""

    key: bytes


class UserRemap(msgspec.Struct, array_like=True, tag=27):
    """Moves the visits of `user` from merged POIs to the POIs that they were merged into."""

    user: str


class PoiPurge(msgspec.Struct, array_like=True, tag=28):
    """Deletes what remains of a POI whose last visitor was erased. Its metadata is deleted too if `poi` is set."""

    poi_key: int
    poi: str


StateEntry = ImportedUser | ImportedPoi | ImportedPrivateVotes
SweepEntry = UserExpiry | UserRemap | PoiPurge
BatchEntry = (
    Event
    | PoiEventReplica
    | RoutedCount
    | RefreshRequest
    | ImportedRow
    | StateEntry
    | ImportMarker
    | TrailHold
    | UserTransfer
    | AliasErasure
    | SweepEntry
)


class EventBatch(msgspec.Struct, array_like=True):
    """Events for one user partition. A batch without events is a heartbeat, which only advances the stream time.

    Attributes:
        source: The input partition that the events were read from, if any.
        offsets: The offset of each event in `source`, or its sequence number in `origin`.
        origin: The index of the partition that forwarded the events, and the offset of the batch that caused it.
    """

    events: list[BatchEntry] = []
    source: SourcePartition | None = None
    offsets: list[int] = []
    origin: tuple[int, int] | None = None

    def encode_chunks(self) -> Iterator[bytes]:
        """Encode the batch as one or more smaller batches, each of which fits in a Kafka record."""

        def encode_slice(event_slice: slice) -> bytes:
            chunk = EventBatch(self.events[event_slice], self.source, self.offsets[event_slice], self.origin)
            return EVENT_BATCH_CODEC.encode(chunk)

        return encode_in_chunks(encode_slice, 0, len(self.events))


EVENT_BATCH_CODEC: VersionedCodec[EventBatch] = VersionedCodec("an event batch", 2, EventBatch)


def get_partition_index(key: str, partition_count: int) -> int:
    """Return the partition that Kafka's Java client assigns to `key`.

    >>> get_partition_index("u1", 4)
    0
    """
    return compute_routing_hash(key) % partition_count


def compute_routing_hash(key: str) -> int:
    return murmurhash2(key.encode(), _KAFKA_MURMUR2_SEED) & 0x7FFFFFFF
