"""A site's connection to the hub. It runs in its own thread, so an unreachable hub never blocks the site."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event, Thread
from typing import NamedTuple

import msgspec
from kafka.errors import KafkaConnectionError, NodeNotReadyError

from trailcast.errors import TrailcastError
from trailcast.fed_agg.federation.protocol import Message
from trailcast.fed_agg.messages import Model
from trailcast.stream import metrics
from trailcast.stream.kafka.admin import acls, topics
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.errors import UnreachableError
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter, Manifest
from trailcast.stream.kafka.stores.federation_store import HUB_MESSAGE_BLOB, SITE_MESSAGE_BLOB, SiteStore
from trailcast.stream.kafka.stores.model_store import ModelStore, get_model_blob_name
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import load_hub_settings

log = logging.getLogger(__name__)
_RETRY_DELAY_SECONDS = 3
_PROBE_INTERVAL_SECONDS = 3
_POLL_TIMEOUT_SECONDS = 0.2


class ReceivedMessage(NamedTuple):
    """A message from the hub, and the model that the hub served with it. Neither has been verified."""

    data: bytes
    model: Model


class HubClient:
    """Follows the hub's messages and sends the site's, reconnecting after any error.

    Attributes:
        received_message: The hub's latest message.
        outgoing_message: Assign a message to have it sent. A failed write is repeated on the next connection.
    """

    def __init__(self, settings: Settings) -> None:
        self._hub_settings = load_hub_settings(settings.kafka)
        self._required_acls = topics.list_hub_acls(settings.kafka)
        self._site = settings.kafka.site
        self.is_connected = False
        self.received_message: ReceivedMessage | None = None
        self.outgoing_message: Message | None = None
        self._sent_message: Message | None = None
        self._model_manifest: Manifest | None = None
        self._closed = Event()
        Thread(target=self._run_reconnect_loop, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run_reconnect_loop(self) -> None:
        last_logged_reason = ""
        while not self._closed.is_set():
            try:
                self._run_session()
            except Exception as error:  # Another organization runs the hub's broker, so every failure is retried.
                is_unreachable = isinstance(error, UnreachableError | NodeNotReadyError | KafkaConnectionError)
                reason = (
                    f"no Kafka broker is reachable at {self._hub_settings.broker}" if is_unreachable else str(error)
                )
                if self.is_connected or reason != last_logged_reason:
                    log.warning("continuing without the hub: %s", reason)
                    last_logged_reason = reason
            self.is_connected = False
            self._closed.wait(_RETRY_DELAY_SECONDS)

    def _run_session(self) -> None:
        """Connect, then exchange messages until the client is closed or an error is raised."""
        hub_settings = self._hub_settings
        topic_names = [hub_settings.topic_names.models, hub_settings.topic_names.get_site_topic(self._site)]
        with ExitStack() as stack:
            admin = stack.enter_context(connection.create_admin_client(hub_settings))
            if len(topic_ids := topics.fetch_topic_ids(admin, topic_names)) < len(topic_names):
                raise TrailcastError(
                    f"the hub lacks topic {' or '.join(topic_names)}; run `--role aggregator` there with this "
                    f"--prefix, and with {self._site}.pub in its --trusted-keys"
                )
            stack.enter_context(acls.checked_access(hub_settings, *self._required_acls))
            model_store = stack.enter_context(closing(ModelStore(hub_settings)))
            site_store = stack.enter_context(closing(SiteStore(hub_settings, self._site)))
            writer = stack.enter_context(closing(BlobWriter(site_store, f"site-{self._site}")))
            # A write blocks while the hub is unreachable, so it runs in another thread than the topic probe.
            executor = ThreadPoolExecutor(1)
            stack.callback(executor.shutdown, wait=False)
            last_manifest, last_probe_time = None, time.monotonic()
            send_future: Future[None] | None = None
            self.is_connected = True
            log.info("connected to the hub")
            while not self._closed.is_set():
                if (manifest := model_store.manifests.get(HUB_MESSAGE_BLOB)) and manifest is not last_manifest:
                    self._read_message(model_store, manifest)
                    last_manifest = manifest
                if send_future and send_future.done():
                    send_future.result()
                    send_future = None
                if not send_future and (message := self.outgoing_message) and message is not self._sent_message:
                    send_future = executor.submit(self._send_message, writer, message)
                model_store.poll_manifests(_POLL_TIMEOUT_SECONDS)
                if time.monotonic() > last_probe_time + _PROBE_INTERVAL_SECONDS:
                    if topics.fetch_topic_ids(admin, topic_names) != topic_ids:
                        raise TrailcastError(f"the hub's topic {' or '.join(topic_names)} was deleted")
                    last_probe_time = time.monotonic()

    def _send_message(self, writer: BlobWriter, message: Message) -> None:
        data = message.to_bytes()
        writer.write_blobs({SITE_MESSAGE_BLOB: Blob(message.phase, data)})
        self._sent_message = message
        metrics.UPDATE_BYTES.labels("hub").inc(len(data))

    def _read_message(self, model_store: ModelStore, manifest: Manifest) -> None:
        """Read the hub's message and, if it has changed, its model. One that is already replaced is skipped."""
        version = msgspec.json.decode(manifest.metadata, type=int)
        model_manifest = model_store.manifests.get(get_model_blob_name(version))
        previous = self.received_message
        model = previous.model if previous and model_manifest == self._model_manifest else None
        if (data := model_store.read_blob(HUB_MESSAGE_BLOB)) and (model := model or model_store.read_model(version)):
            self.received_message, self._model_manifest = ReceivedMessage(data, model), model_manifest
