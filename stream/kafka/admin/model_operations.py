"""Import and rollback on a running service. They send requests, so the aggregator remains the only model writer."""

import time
import uuid
from contextlib import closing

import msgspec
from kafka.errors import CoordinatorLoadInProgressError, CoordinatorNotAvailableError, NotCoordinatorError

from trailcast.errors import TrailcastError, UsageError
from trailcast.fed_agg.messages import Model
from trailcast.stream.kafka.admin import acls, topics
from trailcast.stream.kafka.admin.acls import Acl
from trailcast.stream.kafka.admin.partition_owners import fetch_worker_assignment
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.model_store import INSTALL_REQUEST_BLOB, ModelStore
from trailcast.stream.kafka.stores.update_store import UpdateStore
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings

_INSTALL_TIMEOUT_SECONDS = 120
_POLL_TIMEOUT_SECONDS = 0.5


def request_model_install(
    settings: Settings, model_store: ModelStore, model: Model, origin: str, weights_version: int = 0
) -> int:
    """Ask the aggregator to serve the weights of `model`, and return the version that it assigns.

    `origin` is shown by `trailcast model list`. `weights_version` is the first model version with these weights;
    0 assigns the new version.
    """
    request_id = write_install_request(settings.kafka, model, origin, weights_version)
    try:
        return wait_for_install(model_store, request_id)
    finally:
        delete_install_request(settings.kafka, request_id)


def write_install_request(settings: KafkaSettings, model: Model, origin: str, weights_version: int = 0) -> str:
    """Write the request of `request_model_install`, and return its id. It waits in Kafka for an aggregator."""
    request_id = uuid.uuid4().hex
    header = msgspec.structs.replace(model.header, origin=origin, sender_states={}, weights_version=weights_version)
    request = Blob(metadata=request_id, data=Model(header, model.weights).to_bytes())
    with closing(UpdateStore(settings)) as update_store, closing(BlobWriter(update_store, "operator")) as writer:
        writer.write_blobs({INSTALL_REQUEST_BLOB: request})
    return request_id


def delete_install_request(settings: KafkaSettings, request_id: str) -> None:
    """Delete the request, unless a later one has replaced it."""
    with closing(UpdateStore(settings)) as update_store:
        manifest = update_store.manifests.get(INSTALL_REQUEST_BLOB)
        if manifest and msgspec.json.decode(manifest.metadata) == request_id:
            with closing(BlobWriter(update_store, "operator")) as writer:
                writer.write_blobs({INSTALL_REQUEST_BLOB: None})


def wait_for_install(model_store: ModelStore, request_id: str) -> int:
    """Return the version that the aggregator has assigned. Raises `UsageError` if it refuses the model."""
    deadline = time.monotonic() + _INSTALL_TIMEOUT_SECONDS
    while not (result := model_store.get_install_result(request_id)):
        if time.monotonic() > deadline:
            raise TrailcastError(
                f"no aggregator responded within {_INSTALL_TIMEOUT_SECONDS} s; check that the service is running"
            )
        model_store.poll_manifests(_POLL_TIMEOUT_SECONDS)
    if result.error_message:
        raise UsageError(result.error_message)
    return result.model_version


def get_required_acls(settings: Settings, action: str) -> list[Acl]:
    """Return the ACLs that `trailcast model <action>` needs, except those for topics that a hub does not have."""
    names = settings.kafka.topic_names
    missing_topics = () if has_workers(settings.kafka) else (names.event_batches, names.pois, names.metadata)
    return [acl for acl in topics.list_model_acls(settings.kafka, action) if acl.name not in missing_topics]


def is_worker_running(settings: KafkaSettings) -> bool:
    try:
        return bool(fetch_worker_assignment(settings).worker_urls)
    except (CoordinatorNotAvailableError, CoordinatorLoadInProgressError, NotCoordinatorError):
        return False  # No consumer has used this cluster since it started.


def has_workers(settings: KafkaSettings) -> bool:
    """Return whether the deployment has the workers' topics. A federation's hub has none."""
    with connection.create_admin_client(settings) as admin:
        return not acls.find_missing_topics(admin, [settings.topic_names.event_batches])
