"""The aggregator role on Kafka. A consumer group elects the leader, and a transactional id fences earlier leaders."""

import logging
import time
from contextlib import ExitStack, closing
from threading import Event

from kafka import TopicPartition

from trailcast.errors import TrailcastError
from trailcast.fed_agg.aggregator import WORSE_CANDIDATE, Aggregator
from trailcast.fed_agg.erasure import NO_KEYS
from trailcast.fed_agg.messages import Model, ModelHeader, validate_model_config
from trailcast.stream import metrics
from trailcast.stream.kafka.aggregator.hub_link import HubLink
from trailcast.stream.kafka.aggregator.membership import Membership, load_membership
from trailcast.stream.kafka.aggregator.row_eraser import EXTERNAL_KEYS_BLOB, RowEraser
from trailcast.stream.kafka.aggregator.site_link import SiteLink
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.role_control import RoleControl
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.catalog_reader import CatalogReader
from trailcast.stream.kafka.stores.federation_store import Transaction
from trailcast.stream.kafka.stores.model_publisher import ModelPublisher
from trailcast.stream.kafka.stores.model_store import (
    INSTALL_REQUEST_BLOB,
    SERVED_BLOB,
    InstallResult,
    ModelStore,
)
from trailcast.stream.kafka.stores.update_store import UpdateStore
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
_STALL_TIMEOUT_SECONDS = 120
_MAX_POLL_INTERVAL_MS = 1_800_000
_STANDBY_POLL_TIMEOUT_MS = 300
_STANDBY_DELAY_SECONDS = 0.05


class AggregatorRole:
    """The elected leader: feeds the `updates` topic to an `Aggregator`, and publishes the resulting models."""

    def __init__(self, settings: Settings, membership: Membership | None) -> None:
        self._settings, self._resources = settings, ExitStack()
        self._model_store = store = self._resources.enter_context(closing(ModelStore(settings.kafka)))
        self._update_store = self._resources.enter_context(closing(UpdateStore(settings.kafka)))
        self._writer = self._resources.enter_context(closing(BlobWriter(store, "aggregator")))
        served = store.read_served_model()
        self._aggregator = aggregator = Aggregator(settings.rounds, settings.get_model_config(), served)
        self._stored_versions = store.versions
        self._stored_served_header = served.header
        self._last_request_id = ""
        candidate = store.read_model(version) if (version := store.candidate_version) else None
        self._publisher = ModelPublisher(store, filter(None, (served, candidate)))
        if candidate:
            self._recover_candidate(candidate)
        self._hub_link: HubLink | None = None
        self._site_link: SiteLink | None = None
        self._row_eraser: RowEraser | None = None
        if membership and not settings.kafka.site:
            self._hub_link = self._resources.enter_context(closing(HubLink(settings, membership, aggregator, store)))
        else:
            catalog_reader = self._resources.enter_context(closing(CatalogReader(settings)))
            self._row_eraser = RowEraser(settings, aggregator, store, self._publisher, self._writer, catalog_reader)
            if membership:
                site_link = SiteLink(settings, membership, aggregator, store, catalog_reader)
                self._site_link = self._resources.enter_context(closing(site_link))
        log.info("elected leader at model %d", self._stored_served_header.version)

    def run_iteration(self) -> None:
        """Process new messages, and commit everything that they change in one transaction."""
        # 1. Advance the local round, and then the federation's attempt.
        transaction: Transaction = {}
        self._update_store.deliver_messages(self._aggregator, accepts_updates=not self._hub_link)
        new_models = [self._handle_install_request(transaction) or self._aggregator.advance_round(time.monotonic())]
        if self._site_link:
            new_models.append(self._site_link.advance_attempt(transaction))
        if self._hub_link:
            transaction |= self._hub_link.advance_attempt()
            new_models.append(self._aggregator.served if self._aggregator.served.version else None)
        # 2. Commit. If that fails, the process restarts and repeats the round from what is stored.
        self._publish_models([model for model in new_models if model], transaction)
        # 3. Respond to the hub. A seed must not leave before the site has stored that its change is spent.
        if self._site_link:
            self._site_link.send_response()
        if self._hub_link:
            self._hub_link.report_results()
        if self._row_eraser and self._row_eraser.is_pass_due():
            self._row_eraser.erase_rows(self._site_link.site.collect_hub_keys() if self._site_link else NO_KEYS)
        self._update_metrics()

    def get_stall_cause(self) -> str:
        """Return why pending work is overdue, or an empty string. An unreachable hub or site is not a stall."""
        if self._aggregator.get_overdue_seconds(time.monotonic()) > _STALL_TIMEOUT_SECONDS:
            return f"no learner has evaluated candidate model {self._aggregator.latest.version}"
        return ""

    def close(self) -> None:
        self._resources.close()

    def _recover_candidate(self, candidate: Model) -> None:
        """Resume the evaluation of a candidate that the previous leader published."""
        validate_model_config("the candidate model", candidate.header.model_config, self._settings.get_model_config())
        self._aggregator.propose_candidate(candidate, time.monotonic())
        if not candidate.header.is_merge_result:  # A rebase cannot finish: its hub model was only in memory.
            self._publish_models([self._aggregator.reject_candidate()], {})

    def _handle_install_request(self, transaction: Transaction) -> Model | None:
        """Install the requested model, if there is a new request, and add the response to `transaction`."""
        request_id = self._update_store.request_id
        if not request_id or request_id == self._last_request_id or self._model_store.get_install_result(request_id):
            return None
        self._last_request_id = request_id
        try:
            data = self._update_store.read_blob(INSTALL_REQUEST_BLOB)
            model = self._aggregator.install_model(Model.from_bytes(data or b""))
        except TrailcastError as error:
            transaction[INSTALL_REQUEST_BLOB] = Blob(InstallResult(request_id=request_id, error_message=str(error)))
            return None
        transaction[INSTALL_REQUEST_BLOB] = Blob(InstallResult(request_id=request_id, model_version=model.version))
        if self._row_eraser and model.header.weights_version == model.version:  # An import, not a rollback.
            transaction[EXTERNAL_KEYS_BLOB] = self._row_eraser.add_external_rows(model)
        return model

    def _publish_models(self, new_models: list[Model], other_blobs: Transaction) -> None:
        """Commit the new models, the served pointer and the deletion of old models, and after them `other_blobs`."""
        transaction: Transaction = {}
        previous, served = self._stored_served_header, self._aggregator.served.header
        base_version = previous.version
        for model in new_models:
            if model.version not in self._stored_versions:
                transaction |= self._publisher.add_model(model, base_version)
                self._stored_versions.append(model.version)
            if model.version == served.version:
                base_version = model.version
        if served.version != previous.version:
            obsolete_versions = find_obsolete_versions(
                self._stored_versions, previous, served.version, self._settings.rounds.keep_models
            )
            transaction[SERVED_BLOB] = Blob(served.version)
            transaction |= self._publisher.delete_models(obsolete_versions, served.version)
            self._stored_versions = [version for version in self._stored_versions if version not in obsolete_versions]
            self._stored_served_header = served
        if transaction or other_blobs:
            self._writer.write_blobs(transaction | other_blobs)

        for model in new_models:
            if model is self._aggregator.candidate:
                for sender, state in model.header.get_rejected_updates().items():
                    log.warning("rejected update %d from %r: %s", state.sequence, sender, state.outcome)
        if served.version != previous.version:
            is_replacement = served.version == self._aggregator.replacement_version
            metrics.MODELS.labels("refused" if is_replacement else "served").inc()
            metrics.ROUND_TIME.set_to_current_time()
            log.info("serving model %d (%s), trained on %d visits", served.version, served.origin, served.visit_count)

    def _update_metrics(self) -> None:
        aggregator = self._aggregator
        for outcome, count in aggregator.outcome_counts.items():
            if count and outcome != WORSE_CANDIDATE:
                metrics.UPDATES.labels(outcome).inc(count)
        aggregator.outcome_counts.clear()
        metrics.MODEL.labels("aggregator").set(aggregator.served.version)
        if aggregator.served_loss is not None:
            metrics.LOSS.set(aggregator.served_loss)


def find_obsolete_versions(
    stored_versions: list[int], previous: ModelHeader, served_version: int, keep_models: int
) -> list[int]:
    """Return the versions to delete when `served_version` replaces `previous` as the served model.

    These are candidates that were never served, and earlier models beyond `keep_models`, which includes the served
    one. `stored_versions` must be in ascending order.

    >>> find_obsolete_versions([1, 2, 3, 4], ModelHeader(version=2, weights_version=2), 4, keep_models=2)
    [1, 3]
    """
    earlier_versions = [version for version in stored_versions if version <= previous.version]
    # Drop a model that only repeats earlier weights, so that repeated rejections cannot evict all rollback targets.
    has_own_weights = previous.version in (previous.weights_version, previous.installed_version)
    rollback_targets = earlier_versions if has_own_weights else earlier_versions[:-1]
    retained_versions = rollback_targets[1 - keep_models :]
    return [version for version in stored_versions if version < served_version and version not in retained_versions]


def run(settings: Settings, stop: RoleControl, ready: Event) -> None:
    """Run until `stop` is set. The process assigned partition 0 of `updates` is the leader; the others stand by."""
    membership = load_membership(settings)
    leader_partition = TopicPartition(settings.kafka.topic_names.updates, 0)
    election_consumer = connection.create_consumer(
        settings.kafka, "aggregator", auto_offset_reset="latest", max_poll_interval_ms=_MAX_POLL_INTERVAL_MS
    )
    with closing(election_consumer):
        election_consumer.subscribe([leader_partition.topic])
        role = None
        ready.set()
        while not stop.is_set():
            stop.reset_watchdog()
            election_consumer.pause(*election_consumer.assignment())
            election_consumer.poll(0 if role else _STANDBY_POLL_TIMEOUT_MS)
            if leader_partition in election_consumer.assignment():
                role = role or AggregatorRole(settings, membership)
                role.run_iteration()
            elif role and election_consumer.assignment():
                log.info("entering standby: another aggregator is the leader")
                role.close()
                role = None
            else:
                stop.wait(_STANDBY_DELAY_SECONDS)
            stop.report_progress(role.get_stall_cause() if role else "")
