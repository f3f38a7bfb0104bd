"""Detection of records from a worker that had already lost its partition.

Each assignment has a higher epoch than the previous one, and a worker puts it in a header of every record. A record
that follows one with a higher epoch is stale. This holds for deletions too, which have no value to carry a version.
"""

from collections.abc import Sequence

Headers = Sequence[tuple[str, bytes | None]]
_HEADER_NAME = "epoch"


def build_epoch_headers(epoch: int) -> list[tuple[str, bytes]]:
    return [(_HEADER_NAME, b"%d" % epoch)]


def get_writer_epoch(headers: Headers) -> int | None:
    """Return a record's epoch, or None if it was written by an earlier release or by a restore."""
    for name, value in headers:
        if name == _HEADER_NAME and value and value.isdigit():
            return int(value)
    return None


class EpochFilter:
    """Identifies the stale records of one topic, which must be passed in log order.

    >>> epoch_filter = EpochFilter()
    >>> [epoch_filter.is_stale(0, build_epoch_headers(epoch)) for epoch in (1, 2, 1, 2)]
    [False, False, True, False]
    """

    def __init__(self) -> None:
        self.highest_epochs: dict[int, int] = {}

    def is_stale(self, partition_index: int, headers: Headers) -> bool:
        if (epoch := get_writer_epoch(headers)) is None:
            return False
        if epoch < self.highest_epochs.get(partition_index, 0):
            return True
        self.highest_epochs[partition_index] = epoch
        return False
