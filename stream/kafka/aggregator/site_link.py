"""Connects the `Site` state machine to Kafka: its stored state, its shards and the hub."""

import logging
import time

from trailcast.errors import UsageError
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.federation.protocol import InvalidMessageError, Message
from trailcast.fed_agg.federation.site import Site
from trailcast.fed_agg.federation.site_state import SiteState, SiteStateHeader
from trailcast.fed_agg.messages import Model
from trailcast.stream import metrics
from trailcast.stream.kafka.aggregator.hub_client import HubClient
from trailcast.stream.kafka.aggregator.membership import Membership
from trailcast.stream.kafka.stores.blob_store import Blob
from trailcast.stream.kafka.stores.catalog_reader import CatalogReader
from trailcast.stream.kafka.stores.federation_store import Transaction
from trailcast.stream.kafka.stores.model_store import ROUND_REQUEST_BLOB, ModelStore
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
_SITE_STATE_BLOB = "uplink"


class SiteLink:
    def __init__(
        self,
        settings: Settings,
        membership: Membership,
        aggregator: Aggregator,
        model_store: ModelStore,
        catalog_reader: CatalogReader,
    ) -> None:
        self._name, data = settings.kafka.site, model_store.read_required_blob(_SITE_STATE_BLOB)
        state = SiteState.from_bytes(data) if data else None
        if not state or state.header.site != self._name:
            state = SiteState(SiteStateHeader(site=self._name))
        self.site = Site(*membership, aggregator, state, catalog_reader.read_catalog)
        self._hub_client = HubClient(settings)
        self._processed_data = b""
        self._rejection_reason = ""
        self._response: Message | None = None

    def close(self) -> None:
        self._hub_client.close()
        metrics.HUB_UP.labels(self._name).set(0)

    def advance_attempt(self, transaction: Transaction) -> Model | None:
        """Process the hub's message, add what changes to `transaction`, and return a rebased candidate, if any."""
        site, previous_state, now = self.site, self.site.state, time.monotonic()
        self._response = self._receive_message(now)
        candidate = site.advance_rebase(now)
        self._response = self._response or site.join_attempt(now)
        if site.state is not previous_state:
            transaction[_SITE_STATE_BLOB] = Blob(site.state.header, site.state.to_bytes())
        if site.is_round_requested:
            transaction[ROUND_REQUEST_BLOB], site.is_round_requested = Blob(None), False
        metrics.HUB_UP.labels(self._name).set(self._hub_client.is_connected and not self._rejection_reason)
        return candidate

    def send_response(self) -> None:
        """Pass the site's response to the hub client. Call this only after the transaction has been committed."""
        if self._response:
            self._hub_client.outgoing_message = self._response

    def _receive_message(self, now: float) -> Message | None:
        received = self._hub_client.received_message
        if not received or received.data == self._processed_data:
            return None
        self._processed_data = received.data
        try:
            response = self.site.receive_message(received.data, received.model, now)
        except (InvalidMessageError, UsageError) as error:
            metrics.REJECTED_MESSAGES.inc()
            if str(error) != self._rejection_reason:
                log.warning("rejected a message from the hub: %s", error)
            self._rejection_reason = str(error)
            return None
        self._rejection_reason = ""
        return response
