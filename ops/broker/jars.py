"""Kafka's jars: pinned by SHA-256 in `jars.lock`, downloaded once, and cached per user."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import platformdirs
import pooch

from trailcast.errors import TrailcastError
from trailcast.ops.broker.maven import MavenRepositories, read_repositories

log = logging.getLogger(__name__)

_DOWNLOAD_THREAD_COUNT = 4


class JarsUnavailableError(TrailcastError):
    """Kafka's jars are not cached and cannot be downloaded."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot download Apache Kafka: {reason}. Check the network or the mirror in ~/.m2/settings.xml, "
            "or pass --broker to use an existing Kafka cluster"
        )


class Jar(NamedTuple):
    """A Maven artifact and its expected checksum."""

    sha256: str
    group: str
    artifact: str
    version: str

    @property
    def file_name(self) -> str:
        return f"{self.artifact}-{self.version}.jar"

    @property
    def repository_path(self) -> str:
        return "/".join([*self.group.split("."), self.artifact, self.version, self.file_name])

    def matches_file(self, path: Path) -> bool:
        """Return whether `path` exists and has the pinned SHA-256."""
        return path.is_file() and pooch.file_hash(str(path)) == self.sha256


def read_pinned_jars() -> list[Jar]:
    """Parse `jars.lock`, whose lines are `SHA256 GROUP:ARTIFACT:VERSION`."""
    lines = Path(__file__).with_name("jars.lock").read_text().splitlines()
    return [Jar(*line.replace(":", " ").split()) for line in lines if not line.startswith("#")]


def fetch_jars(jars: list[Jar]) -> list[Path]:
    """Return the cached paths of `jars`. Every call verifies the checksums and fetches missing or corrupt jars."""
    cache_directory = platformdirs.user_cache_path("trailcast") / "jars"
    if missing_jars := [jar for jar in jars if not jar.matches_file(cache_directory / jar.file_name)]:
        try:
            repositories = read_repositories()
        except ParseError as error:
            raise JarsUnavailableError(f"the Maven settings are not valid XML ({error})") from None
        log.info("Fetching %d Apache Kafka jars into %s", len(missing_jars), cache_directory)
        pooch.get_logger().setLevel(logging.WARNING)  # At INFO it prints each URL, which may contain a password.
        with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as pool:
            list(pool.map(lambda jar: _fetch_jar(jar, repositories, cache_directory), missing_jars))
    return [cache_directory / jar.file_name for jar in jars]


def _fetch_jar(jar: Jar, repositories: MavenRepositories, cache_directory: Path) -> None:
    """pooch verifies a temporary file and renames it, so concurrent or interrupted fetches leave no partial jar."""
    source = f"{jar.file_name} from {repositories.redacted_url}"
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        pooch.retrieve(
            f"{repositories.remote_url}/{jar.repository_path}",
            known_hash=f"sha256:{jar.sha256}",
            fname=jar.file_name,
            path=cache_directory,
            downloader=_select_downloader(jar, repositories),
        )
    except OSError as error:  # Includes the exceptions of requests, whose messages would quote the URL.
        if (response := getattr(error, "response", None)) is not None:
            raise JarsUnavailableError(
                f"{jar.file_name} is not available from {repositories.redacted_url} (HTTP {response.status_code})"
            ) from None
        reason = error.strerror or type(error).__name__
        raise JarsUnavailableError(f"fetching {source} into {cache_directory} failed ({reason})") from None
    except ValueError:
        raise JarsUnavailableError(f"{source} does not match its pinned SHA-256 {jar.sha256}") from None


def _select_downloader(jar: Jar, repositories: MavenRepositories) -> Callable[..., Any]:
    """Return a pooch downloader that copies from the local Maven repository if it has `jar`, or else uses HTTP."""
    local_path = repositories.local_directory / jar.repository_path
    if jar.matches_file(local_path):
        return lambda url, output_path, _: shutil.copyfile(local_path, output_path)
    if repositories.is_offline:
        raise JarsUnavailableError(
            f"{jar.file_name} is not available from {repositories.local_directory}, and Maven is in offline mode"
        )
    return pooch.HTTPDownloader(auth=repositories.credentials, chunk_size=1 << 16)
