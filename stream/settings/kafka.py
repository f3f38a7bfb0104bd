"""Kafka connection settings."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from trailcast.errors import UsageError
from trailcast.stream.settings.topic_names import TopicNames

_SECRET = {"secret": True}
ADJUSTABLE_TOPIC_KEYS = (
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "min.compaction.lag.ms",
    "min.insync.replicas",
    "retention.bytes",
    "segment.bytes",
    "segment.ms",
)
"""The keys that `topic_config` may replace. The service depends on the values of the others."""
_TOPIC_CONFIG_PATTERN = re.compile(f"({'|'.join(map(re.escape, ADJUSTABLE_TOPIC_KEYS))})=(-?[0-9]+)?")


class RedactedSettings(Struct, frozen=True):
    """Settings whose `repr` omits the fields marked as secret."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        fields = msgspec.structs.fields(self)
        return [(f.name, getattr(self, f.name)) for f in fields if get_args(f.type)[1].extra != _SECRET]


class KafkaSettings(RedactedSettings, frozen=True, forbid_unknown_fields=True):
    """Kafka"""

    broker: Annotated[
        str, Meta(description="HOST:PORT of Kafka, or several with commas. Default: the local broker, 127.0.0.1:9092.")
    ] = ""
    prefix: Annotated[
        str, Meta(pattern=r"^[A-Za-z0-9._-]+$", description="Prefix of every topic and consumer group name.")
    ] = "trailcast."
    output_prefix: Annotated[
        str,
        Meta(
            pattern=r"^[A-Za-z0-9._-]*$",
            description="Prefix of the output topics, to take over those of another deployment. Default: PREFIX.",
        ),
    ] = ""
    input_topics: Annotated[
        tuple[str, ...], Meta(description="Existing topics of events to read in addition to PREFIX + `events`.")
    ] = ()
    retention: Annotated[
        float,
        Meta(gt=0, description="Seconds that the service's topics retain a record, or an erased or replaced one."),
    ] = 7 * 86400
    replication_factor: Annotated[
        int, Meta(ge=0, le=32, description="Replicas of each topic. 0 selects the number of brokers, up to 3.")
    ] = 0
    topic_config: Annotated[
        tuple[str, ...],
        Meta(description="KEY=VALUE replaces a topic setting that the cluster refuses. KEY= leaves it unset."),
    ] = ()
    session_timeout: Annotated[
        float, Meta(ge=1, description="Seconds without a heartbeat after which a process loses its partitions.")
    ] = 10
    site: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]*$", description="This site's name in a federation.")] = ""
    hub: Annotated[str, Meta(description="HOST:PORT of the federation's hub broker.")] = ""
    hub_config: Annotated[
        str, Meta(description="TOML file of Kafka settings for the hub, which never receives this site's credentials.")
    ] = ""
    tls: Annotated[bool, Meta(description="Use TLS to Kafka. --tls-ca, --tls-cert and --sasl imply it.")] = False
    tls_ca: Annotated[str, Meta(description="PEM file of the CA certificates to trust. Default: the system's.")] = ""
    tls_cert: Annotated[str, Meta(description="PEM file of this client's certificate, for mutual TLS.")] = ""
    tls_key: Annotated[str, Meta(description="PEM file of its private key, unless --tls-cert holds that too.")] = ""
    tls_key_password: Annotated[str, Meta(description="Password of that key.", extra=_SECRET)] = ""
    sasl: Annotated[
        Literal["", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"],
        Meta(description="SASL mechanism: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER."),
    ] = ""
    sasl_username: Annotated[str, Meta(description="The user's name, or the OAuth client's id.")] = ""
    sasl_password: Annotated[
        str, Meta(description="The user's password, or the OAuth client's secret.", extra=_SECRET)
    ] = ""
    sasl_plaintext: Annotated[bool, Meta(description="Use SASL without TLS; traffic is not encrypted.")] = False
    oauth_url: Annotated[str, Meta(description="HTTPS endpoint that issues tokens for client credentials.")] = ""
    oauth_scope: Annotated[str, Meta(description="OAuth scope to request from that endpoint.")] = ""
    oauth_token_file: Annotated[str, Meta(description="File that holds a token; read at each login.")] = ""

    def __post_init__(self) -> None:
        uses_oauth = self.sasl == "OAUTHBEARER"
        violations_by_message = {
            "--tls-key and --tls-key-password need --tls-cert": (
                (self.tls_key or self.tls_key_password) and not self.tls_cert
            ),
            "--sasl-username, --sasl-password and --sasl-plaintext need --sasl, such as SCRAM-SHA-512": (
                (self.sasl_username or self.sasl_password or self.sasl_plaintext) and not self.sasl
            ),
            "--sasl-plaintext contradicts the --tls settings": self.sasl_plaintext and self.uses_tls,
            "the --oauth settings need --sasl OAUTHBEARER": (
                (self.oauth_url or self.oauth_scope or self.oauth_token_file) and not uses_oauth
            ),
            "--sasl OAUTHBEARER needs either --oauth-url or --oauth-token-file": (
                uses_oauth and bool(self.oauth_url) == bool(self.oauth_token_file)
            ),
            f"--sasl {self.sasl} needs --sasl-username, and a password in TRAILCAST_SASL_PASSWORD": (
                self.sasl and not self.oauth_token_file and not (self.sasl_username and self.sasl_password)
            ),
            "--oauth-url must start with https://, and contain no credentials": (
                self.oauth_url and (not self.oauth_url.startswith("https://") or "@" in self.oauth_url.split("/")[2])
            ),
            f"--topic-config expects KEY=INTEGER or KEY=, where KEY is one of {', '.join(ADJUSTABLE_TOPIC_KEYS)}": (
                not all(map(_TOPIC_CONFIG_PATTERN.fullmatch, self.topic_config))
            ),
        }
        for message, is_violated in violations_by_message.items():
            if is_violated:
                raise ValueError(message)

    @property
    def topic_names(self) -> TopicNames:
        return TopicNames(self.prefix, self.output_prefix)

    @property
    def topic_overrides(self) -> dict[str, str]:
        return dict(pair.split("=") for pair in self.topic_config)

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert or (self.sasl and not self.sasl_plaintext))


def get_input_topics(settings: KafkaSettings) -> tuple[str, ...]:
    """Return every topic that intake reads: the service's `events` and `backfill`, and then `input_topics`."""
    names = settings.topic_names
    return tuple(dict.fromkeys((names.events, names.backfill, *settings.input_topics)))


def load_hub_settings(site_settings: KafkaSettings) -> KafkaSettings:
    """Return the hub's connection settings. Without `hub_config`, they have the site's TLS mode and no credentials."""
    hub_options = {"broker": site_settings.hub, "prefix": site_settings.prefix, "retention": site_settings.retention}
    if not site_settings.hub_config:
        return msgspec.convert(
            hub_options | {"tls": site_settings.uses_tls, "tls_ca": site_settings.tls_ca}, KafkaSettings
        )
    try:
        file_options = tomllib.loads(Path(site_settings.hub_config).read_text(encoding="utf-8-sig"))
        hub_options |= {name.lower().replace("-", "_"): value for name, value in file_options.items()}
        return msgspec.convert(hub_options, KafkaSettings)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"--hub-config {site_settings.hub_config}: {error}") from None
