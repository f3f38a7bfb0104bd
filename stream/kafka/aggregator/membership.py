"""Loading of a hub's or a site's keys and POI directory from the files that the settings name."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from trailcast.errors import TrailcastError, UsageError
from trailcast.fed_agg.federation.agreement import Agreement, DirectoryEntry
from trailcast.fed_agg.federation.identity import HUB_NAME, Identity, load_identity
from trailcast.stream import files
from trailcast.stream.schema.events import PoiMetadataEvent
from trailcast.stream.settings import Settings
from trailcast.stream.settings.input import InputSettings

log = logging.getLogger(__name__)


class Membership(NamedTuple):
    identity: Identity
    agreement: Agreement


def load_membership(settings: Settings) -> Membership | None:
    """Return None outside a federation. Without `--site`, the federation's settings make this aggregator the hub."""
    federation, site = settings.federation, settings.kafka.site
    values_by_flag = {
        "--identity-key": federation.identity_key,
        "--trusted-keys": federation.trusted_keys,
        "--poi-directory": federation.poi_directory,
    }
    if not site and not any(values_by_flag.values()):
        return None
    if missing_flags := [flag for flag, value in values_by_flag.items() if not value]:
        raise UsageError(
            f"{'a site' if site else 'a hub'} requires {' and '.join(missing_flags)}; `trailcast keygen` creates keys"
        )
    if site == HUB_NAME:
        raise UsageError(f"--site {HUB_NAME} is reserved for the hub; choose another name")
    identity = load_identity(site or HUB_NAME, federation.identity_key, federation.trusted_keys)
    agreement = Agreement(_read_directory(federation.poi_directory), settings.get_model_config(), settings.privacy)
    if not len(agreement.poi_keys):
        raise UsageError(f"--poi-directory {federation.poi_directory} lists no POI")
    if private_count := int(agreement.is_private.sum()):
        log.warning("--poi-directory lists %d POIs with a private category; they are never shared", private_count)
    return Membership(identity, agreement)


def _read_directory(path: str) -> Iterator[DirectoryEntry]:
    """Yield the rows in file order. The input settings are the defaults, so that all parties read the same values."""
    try:
        for batch in files.read_events([path], InputSettings()):
            for row in batch:
                if not isinstance(row, PoiMetadataEvent):
                    raise UsageError("a row is invalid or is not a POI; expected the columns poi and poi_categories")
                yield DirectoryEntry(row.poi, row.poi_categories)
    except (TrailcastError, OSError) as error:
        raise UsageError(f"--poi-directory {path}: {error}") from None
