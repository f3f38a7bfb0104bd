"""The service's check for an import that was queued while it was not running. See `pending_import`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from kafka.errors import KafkaError

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.stores.metadata_store import SETTINGS_PARTITION, read_metadata
from trailcast.stream.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)
PENDING_IMPORT_KEY = "pending-import"
_POLL_INTERVAL_SECONDS = 15


@contextmanager
def watch_pending_imports(settings: KafkaSettings) -> Iterator[None]:
    """Complete pending imports in a background thread. Several instances may do so, which only repeats requests."""
    stop = Event()
    Thread(target=_complete_imports, args=(settings, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _complete_imports(settings: KafkaSettings, stop: Event) -> None:
    while not stop.is_set():
        is_pending = False
        try:
            if is_pending := PENDING_IMPORT_KEY in read_metadata(settings, SETTINGS_PARTITION):
                # It imports Numba, which the supervisor does not otherwise need.
                from trailcast.stream.kafka.admin.pending_import import complete_pending_import

                complete_pending_import(settings)
        except (TrailcastError, KafkaError) as error:
            if is_pending:  # The supervisor reports an unreachable Kafka.
                log.warning("a pending import could not be completed: %s", error)
        stop.wait(_POLL_INTERVAL_SECONDS)
