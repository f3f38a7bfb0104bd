"""An import into a service that is not running. The model and the users wait in Kafka, and the service completes it."""

import logging
from contextlib import closing

import msgspec

from trailcast.errors import UsageError
from trailcast.fed_agg.messages import Model
from trailcast.stream.kafka.admin import model_operations, state_import
from trailcast.stream.kafka.admin.import_watcher import PENDING_IMPORT_KEY
from trailcast.stream.kafka.stores.metadata_store import SETTINGS_PARTITION, read_metadata, write_settings_metadata
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.offline.saved_model import SavedState
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)


class PendingImport(msgspec.Struct):
    """`request_id` identifies the model's install request."""

    request_id: str
    sent_state: state_import.SentState


def queue_import(settings: Settings, model: Model, state: SavedState) -> None:
    """Write everything that the import needs to Kafka. It replaces the model of an earlier pending import."""
    request_id = model_operations.write_install_request(settings.kafka, model, "import")
    sent_state = state_import.send_state(settings, state)
    if previous := _read_pending_import(settings.kafka):  # Its users need recommendations too.
        sent_state.batch_offsets = previous.sent_state.batch_offsets
    write_settings_metadata(settings.kafka, {PENDING_IMPORT_KEY: PendingImport(request_id, sent_state)})


def _read_pending_import(settings: KafkaSettings) -> PendingImport | None:
    encoded = read_metadata(settings, SETTINGS_PARTITION).get(PENDING_IMPORT_KEY)
    return msgspec.json.decode(encoded, type=PendingImport) if encoded else None


def complete_pending_import(settings: KafkaSettings) -> None:
    """Wait until the model and the users are applied, and request the users' recommendations."""
    if not (pending := _read_pending_import(settings)):
        return
    log.info("completing a pending import, which needs the aggregator and all workers")
    with closing(ModelStore(settings)) as store:
        try:
            log.info("import: serving model %d", model_operations.wait_for_install(store, pending.request_id))
        except UsageError as error:
            log.error("import: the model was refused: %s", error)
    for line in state_import.format_counts(state_import.complete_import(settings, pending.sent_state)):
        log.info("import: %s", line)
    if _read_pending_import(settings) == pending:
        write_settings_metadata(settings, {PENDING_IMPORT_KEY: None})
    # With ACLs, only the operator may delete it. It then remains until the next import or rollback.
    model_operations.delete_install_request(settings, pending.request_id)
