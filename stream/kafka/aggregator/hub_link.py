"""Connects the `Hub` state machine to Kafka: the sites' topics, and the hub's state and message on `models`."""

import logging
import time

from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.federation.hub import AttemptOutcome, Hub, HubState, HubStateHeader
from trailcast.fed_agg.federation.protocol import InvalidMessageError
from trailcast.stream import metrics
from trailcast.stream.kafka.aggregator.membership import Membership
from trailcast.stream.kafka.stores.blob_store import Blob
from trailcast.stream.kafka.stores.federation_store import HUB_MESSAGE_BLOB, SiteStore, Transaction
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
_HUB_STATE_BLOB = "hub-state"


class HubLink:
    def __init__(
        self, settings: Settings, membership: Membership, aggregator: Aggregator, model_store: ModelStore
    ) -> None:
        data = model_store.read_required_blob(_HUB_STATE_BLOB)
        # The creation time makes the epoch exceed that of any state that was lost.
        state = HubState.from_bytes(data) if data else HubState(HubStateHeader(epoch=time.time_ns() // 10**6))
        self._hub = Hub(*membership, settings.rounds, aggregator, state)
        self._aggregator, self._stored_state = aggregator, state
        self._site_stores = {site: SiteStore(settings.kafka, site) for site in membership.identity.site_names}

    def close(self) -> None:
        for store in self._site_stores.values():
            store.close()

    def advance_attempt(self) -> Transaction:
        """Process the sites' new messages. Return the blobs to commit, after the served model, in one transaction."""
        hub = self._hub
        for site, store in self._site_stores.items():
            try:
                if data := store.poll_message(hub.max_payload_bytes):
                    hub.receive_message(site, data)
            except InvalidMessageError as error:
                metrics.REJECTED_MESSAGES.inc()
                log.warning("rejected a message from site %s: %s", site, error)
        if not (message := hub.advance_attempt(time.monotonic())):
            return {}
        transaction: Transaction = {}
        if hub.state is not self._stored_state:
            transaction[_HUB_STATE_BLOB], self._stored_state = Blob(hub.state.header, hub.state.to_bytes()), hub.state
        return transaction | {HUB_MESSAGE_BLOB: Blob(self._aggregator.served.version, message.to_bytes())}

    def report_results(self) -> None:
        """Count and log the attempts that have ended. Call this after the commit."""
        for outcome, detail in self._hub.results:
            metrics.ATTEMPTS.labels(outcome.value).inc()
            if outcome != AttemptOutcome.SUMMED:
                log.warning("an attempt ended as %s: %s", outcome.value, detail)
        self._hub.results.clear()
