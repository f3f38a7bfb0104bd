"""Stream settings, and `Settings`, which combines all groups.

Field names are flag names, and each group's docstring is its heading in `--help` and in the settings reference.
"""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, structs

from trailcast.fed_agg.settings import RoundSettings
from trailcast.learners.settings import EmbeddingSettings, PrivacySettings, RandomSettings, ScorerSettings
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.settings.kafka import KafkaSettings, RedactedSettings

_MODEL_CONFIG_FIELDS = ("seed", "dimension", "text_encoder", "revamp_dim", "revamp_blocks", "sequence_length", "ablate")


class WindowSettings(Struct, frozen=True):
    """Windows and user state"""

    grace: Annotated[
        float, Meta(gt=0, description="Seconds of user inactivity after which the window of a past day closes.")
    ] = 300
    app_gap: Annotated[
        float, Meta(ge=0, description="Maximum seconds between a visit and the app events joined to it.")
    ] = 7200
    history: Annotated[
        int,
        Meta(
            ge=1,
            le=20_000,
            description="Number of recent visits stored per user. The rankers learn only with 2 or more.",
        ),
    ] = 1000
    duplicate_horizon: Annotated[
        int,
        Meta(ge=1, le=100_000, description="Minimum number of recent event ids per user checked for duplicates."),
    ] = 4000
    idle_days: Annotated[float, Meta(gt=0, description="Days of inactivity after which a user is erased.")] = 400
    partitions: Annotated[
        int,
        Meta(
            ge=1,
            le=1024,
            description="Number of user partitions, and the maximum number of workers. Fixed at topic creation.",
        ),
    ] = 4


class RecommendationSettings(Struct, frozen=True):
    """Recommendations"""

    top: Annotated[int, Meta(ge=1, le=100, description="Maximum length of each list in a recommendation.")] = 10
    score: Annotated[
        bool, Meta(description="Enable recommendations and training. If disabled, the service only produces trails.")
    ] = True


class ServiceSettings(RedactedSettings, frozen=True):
    """Service"""

    data_dir: Annotated[Path, Meta(description="Directory for worker state and the local broker's log.")] = Path(
        "trailcast-data"
    )
    http: Annotated[str, Meta(description="Listen address (HOST:PORT) for metrics, health checks and the API.")] = (
        "127.0.0.1:8080"
    )
    advertise: Annotated[
        str, Meta(description="Host name or address advertised to other instances. Default: detected automatically.")
    ] = ""
    api_token: Annotated[
        str, Meta(description="Bearer token for the API. Required on a non-loopback address.", extra={"secret": True})
    ] = ""
    api_read_token: Annotated[
        str,
        Meta(
            description="A second bearer token, for recommendations, ranking and similar POIs only.",
            extra={"secret": True},
        ),
    ] = ""
    worker_port: Annotated[
        int,
        Meta(
            ge=0,
            le=65_535,
            description="Port on which a worker serves forwarded queries. Further workers of the instance use the "
            "following ports. 0 selects a free port.",
        ),
    ] = 0
    cache_mb: Annotated[
        int, Meta(ge=1, description="Size of each worker's in-memory user state cache, in megabytes.")
    ] = 256
    accept_loss: Annotated[
        bool,
        Meta(
            description="Continue with the remaining data after record loss in the `state` or `packs` topic. "
            "It applies to one incident."
        ),
    ] = False
    drain_delay: Annotated[
        float,
        Meta(
            ge=0,
            description="Seconds between SIGTERM and shutdown, during which /readyz returns 503 and requests are "
            "still served.",
        ),
    ] = 0
    log_json: Annotated[bool, Meta(description="Write logs as JSON lines.")] = False


class FederationSettings(Struct, frozen=True):
    """Federation"""

    identity_key: Annotated[str, Meta(description="This site's or hub's private key, from `trailcast keygen`.")] = ""
    trusted_keys: Annotated[
        str, Meta(description="Directory of public keys: `hub.pub`, and `SITE.pub` for each site.")
    ] = ""
    poi_directory: Annotated[str, Meta(description="Table of the POIs that all sites of the federation share.")] = ""


class Settings(Struct, frozen=True):
    """All settings, by group. Field names are unique across groups."""

    inputs: InputSettings = InputSettings()
    windows: WindowSettings = WindowSettings()
    recommendations: RecommendationSettings = RecommendationSettings()
    privacy: PrivacySettings = PrivacySettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    scorer: ScorerSettings = ScorerSettings()
    rounds: RoundSettings = RoundSettings()
    random: RandomSettings = RandomSettings()
    kafka: KafkaSettings = KafkaSettings()
    federation: FederationSettings = FederationSettings()
    service: ServiceSettings = ServiceSettings()

    def get_model_config(self) -> dict[str, str]:
        """Return the settings that determine the weights' layout and initial values.

        Models and updates store this configuration, and are compatible only if it is equal.
        """
        groups = (self.embedding, self.scorer, self.random)
        values = {name: value for group in groups for name, value in structs.asdict(group).items()}
        return {
            name: ",".join(values[name]) if name == "ablate" else str(values[name]) for name in _MODEL_CONFIG_FIELDS
        }
