"""Bearer tokens for SASL OAUTHBEARER."""

import asyncio
import functools
import ssl
import time
from pathlib import Path
from threading import Lock
from typing import Any

import aiokafka.abc
from kafka.net.sasl.oauth import AbstractTokenProvider

from trailcast.stream.kafka.client.errors import ConnectionRejectedError, UnreachableError
from trailcast.stream.settings.kafka import KafkaSettings

_ENDPOINT_TIMEOUT_SECONDS = 5
_RENEWAL_LIFETIME_FRACTION = 0.5
"""A token is renewed after this fraction of its lifetime: a broker may close a connection when its token expires."""


class TokenProvider(AbstractTokenProvider):
    """kafka-python's token provider. Tokens come from a file, or from the client credentials grant of RFC 6749."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings, self._lock = settings, Lock()
        self._token, self._renewal_time = "", 0.0

    def token(self) -> str:
        if self._settings.oauth_token_file:
            return _read_token_file(Path(self._settings.oauth_token_file))
        with self._lock:
            if (now := time.time()) >= self._renewal_time:
                grant = _fetch_grant(self._settings)
                self._token = grant["access_token"]
                self._renewal_time = now + float(grant["expires_in"] or 0) * _RENEWAL_LIFETIME_FRACTION
            return self._token


class AsyncTokenProvider(aiokafka.abc.AbstractTokenProvider):
    """aiokafka's token provider. It calls `provider` in a thread, so that the request does not block the event loop."""

    def __init__(self, provider: TokenProvider) -> None:
        self._provider = provider

    async def token(self) -> str:
        try:
            return await asyncio.to_thread(self._provider.token)
        except UnreachableError as error:  # aiokafka retries only after the exception types that it knows.
            raise ConnectionError(str(error)) from None


@functools.cache
def get_token_provider(settings: KafkaSettings) -> TokenProvider:
    """Return the provider that all clients of this process share for `settings`."""
    return TokenProvider(settings)


def _read_token_file(path: Path) -> str:
    try:
        tokens = path.read_text(errors="replace").split()
    except OSError as error:
        raise ConnectionRejectedError(f"--oauth-token-file {path}: {error.strerror}") from None
    if len(tokens) != 1:
        raise ConnectionRejectedError(
            f"--oauth-token-file {path}: expected exactly one token, got {len(tokens)} whitespace-separated values"
        )
    return tokens[0]


def _fetch_grant(settings: KafkaSettings) -> dict[str, Any]:
    """Request a token. Errors omit the endpoint's error description, which may quote the client secret."""
    import httpx2
    from authlib.integrations.httpx_client import OAuth2Client, OAuthError

    tls_context = ssl.create_default_context()
    if settings.tls_ca:  # In addition to the system's CAs: the endpoint is often public although the brokers are not.
        tls_context.load_verify_locations(settings.tls_ca)
    credentials, endpoint = (settings.sasl_username, settings.sasl_password), f"the token endpoint {settings.oauth_url}"
    try:
        with OAuth2Client(*credentials, scope=settings.oauth_scope or None, verify=tls_context) as client:
            grant = client.fetch_token(
                settings.oauth_url, grant_type="client_credentials", timeout=_ENDPOINT_TIMEOUT_SECONDS
            )
        return {"access_token": grant["access_token"], "expires_in": grant.get("expires_in")}
    except OAuthError as error:
        raise ConnectionRejectedError(
            f"{endpoint} rejected the client {settings.sasl_username} ({error.error}); "
            "check --sasl-username, --sasl-password and --oauth-scope"
        ) from None
    except httpx2.HTTPStatusError as error:
        raise UnreachableError(f"{endpoint} returned status {error.response.status_code}") from None
    except httpx2.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise ConnectionRejectedError(
                f"the certificate of {endpoint} is not trusted; add its CA to --tls-ca"
            ) from None
        raise UnreachableError(f"{endpoint} is unreachable: {error}") from None
    except (ValueError, KeyError, TypeError, httpx2.InvalidURL):
        raise ConnectionRejectedError(f"{endpoint} returned no access_token; check --oauth-url") from None
