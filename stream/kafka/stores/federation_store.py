"""Federation messages on the hub's broker. Each party has one blob, which its next message replaces."""

from trailcast.fed_agg.federation.protocol import InvalidMessageError
from trailcast.stream.kafka.stores.blob_store import Blob
from trailcast.stream.kafka.stores.update_store import UntrustedBlobStore
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.settings.topic_names import SITE_TOPIC_INFIX

HUB_MESSAGE_BLOB = "federation"
"""On the hub's `models` topic. Its metadata is the served version."""
SITE_MESSAGE_BLOB = "message"
_MAX_ENVELOPE_BYTES = 1024

Transaction = dict[str, Blob | None]
"""The blobs to write atomically, by name. None deletes a blob."""


class SiteStore(UntrustedBlobStore):
    """Reads one site's topic on the hub. A message that was written before this reader opened is skipped."""

    def __init__(self, settings: KafkaSettings, site: str) -> None:
        super().__init__(settings, SITE_TOPIC_INFIX + site)
        self._last_manifest = self.manifests.get(SITE_MESSAGE_BLOB)

    def poll_message(self, max_payload_bytes: int) -> bytes | None:
        """Return the site's message if it is new. Raises `InvalidMessageError` for one that cannot be read."""
        self.poll_manifests()
        if self.invalid_manifest_count:
            self.invalid_manifest_count = 0
            raise InvalidMessageError("its topic has a malformed record")
        manifest = self.manifests.get(SITE_MESSAGE_BLOB)
        if not manifest or manifest is self._last_manifest:
            return None
        self._last_manifest = manifest
        if manifest.size > max_payload_bytes + _MAX_ENVELOPE_BYTES:
            raise InvalidMessageError(f"it has {manifest.size} bytes, expected at most {max_payload_bytes}")
        if manifest.offset < 0 or not (data := self.read_blob(SITE_MESSAGE_BLOB)):
            raise InvalidMessageError("its chunks are incomplete")
        return data
