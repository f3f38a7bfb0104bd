"""Garbage collector configuration for commands and role processes."""

import gc


def configure_gc() -> None:
    """Freeze the objects created by imports and raise the collection thresholds.

    Batch processing allocates many short-lived objects and few reference cycles. With the default thresholds, the
    collector would repeatedly traverse the imported modules and the cached state. The young generations stay small,
    because a collection delays recommendations by about 1 ms for every 2,000 objects in them.
    """
    gc.freeze()
    gc.set_threshold(4000, 2, 4000)
