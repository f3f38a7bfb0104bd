"""The record on the `models` topic that exists from the first write of a restore until its last."""

from contextlib import closing

from trailcast.errors import UsageError
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.settings.kafka import KafkaSettings

RESTORE_BLOB = "restore"
"""Its metadata identifies the backup and the settings of the restore."""


def check_restore_complete(settings: KafkaSettings) -> None:
    """Raise `UsageError` if a restore under this prefix has begun and not finished."""
    with closing(ModelStore(settings)) as model_store:
        if RESTORE_BLOB in model_store.manifests:
            raise UsageError(
                f"a restore under --prefix {settings.prefix} is still running or was interrupted; "
                "wait for it, or repeat the `trailcast restore` command"
            )
