"""TLS and SASL options for each Kafka client library."""

import ssl
from typing import Any

from trailcast.errors import UsageError
from trailcast.stream.kafka.client.oauth import AsyncTokenProvider, get_token_provider
from trailcast.stream.settings.kafka import KafkaSettings


def build_security_options(settings: KafkaSettings, blocking: bool = False) -> dict[str, Any]:
    """Return options for aiokafka, or for kafka-python if `blocking`. Only the OAuth token provider differs."""
    protocol = ("SASL_" if settings.sasl else "") + ("SSL" if settings.uses_tls else "PLAINTEXT")
    options: dict[str, Any] = {"security_protocol": protocol, "ssl_context": create_tls_context(settings)}
    if settings.sasl == "OAUTHBEARER":
        token_provider = get_token_provider(settings)
        options["sasl_oauth_token_provider"] = token_provider if blocking else AsyncTokenProvider(token_provider)
    elif settings.sasl:
        options |= {"sasl_plain_username": settings.sasl_username, "sasl_plain_password": settings.sasl_password}
    return options | ({"sasl_mechanism": settings.sasl} if settings.sasl else {})


def build_faust_credentials(settings: KafkaSettings) -> Any:
    """Return Faust's `broker_credentials`, which are None for plain text."""
    from faust import auth  # Only the worker needs Faust.

    tls_context = create_tls_context(settings)
    if settings.sasl == "OAUTHBEARER":
        return auth.OAuthCredentials(oauth_cb=AsyncTokenProvider(get_token_provider(settings)), ssl_context=tls_context)
    if settings.sasl:
        return auth.SASLCredentials(
            username=settings.sasl_username,
            password=settings.sasl_password,
            mechanism=settings.sasl,
            ssl_context=tls_context,
        )
    return tls_context and auth.SSLCredentials(tls_context)


def create_tls_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    """Return a context that verifies the broker's certificate and host name, or None for plain text."""
    if not settings.uses_tls:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca or None)
    except OSError as error:
        raise UsageError(f"--tls-ca {settings.tls_ca}: expected certificates in PEM; {error.strerror}") from None
    if settings.tls_cert:
        try:
            context.load_cert_chain(settings.tls_cert, settings.tls_key or None, settings.tls_key_password)
        except OSError as error:
            raise UsageError(
                f"cannot load --tls-cert {settings.tls_cert} with the key in {settings.tls_key or 'that file'}: "
                f"{error.strerror}; check --tls-key and --tls-key-password"
            ) from None
    return context
