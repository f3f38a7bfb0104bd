"""The offsets that Kafka retains for one partition."""

from typing import NamedTuple


class OffsetRange(NamedTuple):
    """The first retained changelog offset, and the retained event batches: `batch_start <= offset < batch_end`."""

    changelog_start: int
    batch_start: int
    batch_end: int
