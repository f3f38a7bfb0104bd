"""The `updates` topic. No record on it may make a reader fail."""

import re
import time

import msgspec

from trailcast.errors import TrailcastError
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.messages import EvaluationResult, Update, UpdateHeader, UpdateOutcome
from trailcast.learners.core.weights import Weights
from trailcast.stream.kafka.stores.blob_store import BlobStore, Manifest
from trailcast.stream.kafka.stores.model_store import INSTALL_REQUEST_BLOB
from trailcast.stream.settings.kafka import KafkaSettings

MAX_UPDATE_BYTES = 2**30
UPDATE_BLOB_PREFIX = "update/"
EVALUATION_BLOB_PREFIX = "verdict/"
"""The sender's name follows each of these prefixes."""
_POLL_TIMEOUT_SECONDS = 0.3
_SHARD_NAME_PATTERN = re.compile(r"shard-\d+")


class UntrustedBlobStore(BlobStore):
    """Counts a manifest with a newer format version as invalid, instead of raising."""

    def _apply_manifest(self, key: bytes | None, value: bytes | None) -> None:
        try:
            super()._apply_manifest(key, value)
        except TrailcastError:  # The manifest has a newer format version.
            self.manifests.pop((key or b"").decode(errors="replace"), None)
            self.invalid_manifest_count += 1


class UpdateStore(UntrustedBlobStore):
    """Reads updates, evaluation results and install requests. `request_id` is the open install request's, or empty."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._delivered_manifests: dict[str, Manifest] = {}
        self.request_id = ""
        super().__init__(settings, "updates")

    def deliver_messages(self, aggregator: Aggregator, accepts_updates: bool = True) -> None:
        """Poll once, and pass new updates and evaluation results to `aggregator`. Invalid records are counted.

        A hub does not set `accepts_updates`, and reads only install requests.
        """
        self.poll_manifests(_POLL_TIMEOUT_SECONDS)
        for name, manifest in self.manifests.items():
            if self._delivered_manifests.get(name) is not manifest and (
                accepts_updates or name == INSTALL_REQUEST_BLOB
            ):
                try:
                    self._deliver_message(name, manifest, aggregator)
                except msgspec.DecodeError:
                    self.invalid_manifest_count += 1
        self._delivered_manifests = dict(self.manifests)
        if INSTALL_REQUEST_BLOB not in self.manifests:
            self.request_id = ""
        aggregator.outcome_counts[UpdateOutcome.MALFORMED.value] += self.invalid_manifest_count
        self.invalid_manifest_count = 0

    def _deliver_message(self, name: str, manifest: Manifest, aggregator: Aggregator) -> None:
        if name == INSTALL_REQUEST_BLOB:
            self.request_id = msgspec.json.decode(manifest.metadata, type=str)
        elif name.startswith(EVALUATION_BLOB_PREFIX):
            aggregator.record_evaluation(msgspec.json.decode(manifest.metadata, type=EvaluationResult))
        else:
            self._deliver_update(name, manifest, aggregator)

    def _deliver_update(self, name: str, manifest: Manifest, aggregator: Aggregator) -> None:
        header = msgspec.json.decode(manifest.metadata, type=UpdateHeader)
        if name != UPDATE_BLOB_PREFIX + header.sender or not _SHARD_NAME_PATTERN.fullmatch(header.sender):
            self.invalid_manifest_count += 1
        elif header.sequence > aggregator.latest.header.get_last_sequence(header.sender):
            aggregator.submit_update(self._read_update(name, manifest, header), time.monotonic())

    def _read_update(self, name: str, manifest: Manifest, header: UpdateHeader) -> Update:
        """Read an update. An unreadable one is returned with `read_error`, so its sender still gets an outcome."""
        if manifest.size > MAX_UPDATE_BYTES:
            return Update(header, Weights(), read_error=UpdateOutcome.TOO_LARGE)
        try:
            data = self.read_blob(name) if manifest.offset >= 0 else None
            return Update(header, Update.from_bytes(data or b"").weights)
        except TrailcastError:
            return Update(header, Weights(), read_error=UpdateOutcome.MALFORMED)
