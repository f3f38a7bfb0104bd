"""Reads the local repository, the mirror of Maven Central and its credentials from the user's Maven settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

MAVEN_CENTRAL_URL = "https://repo.maven.apache.org/maven2"


@dataclass(frozen=True)
class MavenRepositories:
    """Where jars come from. `remote_url` may contain a password, so messages use `redacted_url`."""

    local_directory: Path
    remote_url: str = field(repr=False)
    credentials: tuple[str, str] | None = field(repr=False)
    is_offline: bool

    @property
    def redacted_url(self) -> str:
        return re.sub(r"//[^/]*@", "//", self.remote_url)


def read_repositories() -> MavenRepositories:
    """Parse `~/.m2/settings.xml`, if it exists. Raise `ElementTree.ParseError` if it is not valid XML."""
    maven_home = Path.home() / ".m2"
    path = maven_home / "settings.xml"
    root = ElementTree.parse(path).getroot() if path.exists() else ElementTree.Element("settings")
    local_directory = _get_text(root, "localRepository") or os.environ.get("M2_REPO") or maven_home / "repository"
    mirror = _find_central_mirror(root)
    return MavenRepositories(
        local_directory=Path(local_directory),
        remote_url=MAVEN_CENTRAL_URL if mirror is None else _get_text(mirror, "url").rstrip("/"),
        credentials=None if mirror is None else _find_credentials(root, _get_text(mirror, "id")),
        is_offline=_get_text(root, "offline") == "true",
    )


def _find_central_mirror(root: ElementTree.Element) -> ElementTree.Element | None:
    mirrors = root.findall("{*}mirrors/{*}mirror")
    # As in Maven, an exact match of `central` takes precedence over a list or a wildcard.
    for mirror in sorted(mirrors, key=lambda mirror: _get_text(mirror, "mirrorOf") != "central"):
        patterns = {pattern.strip() for pattern in _get_text(mirror, "mirrorOf").split(",")}
        if patterns & {"central", "*", "external:*"} and "!central" not in patterns:
            return mirror
    return None


def _find_credentials(root: ElementTree.Element, mirror_id: str) -> tuple[str, str] | None:
    for server in root.findall("{*}servers/{*}server"):
        if _get_text(server, "id") == mirror_id and _get_text(server, "username"):
            return _get_text(server, "username"), _get_text(server, "password")
    return None


def _get_text(element: ElementTree.Element, child_tag: str) -> str:
    """Return the text of a child element, with `${user.home}` and `${env.NAME}` expanded."""
    text = element.findtext("{*}" + child_tag, "").strip().replace("${user.home}", str(Path.home()))
    return re.sub(r"\$\{env\.(\w+)\}", lambda match: os.environ.get(match[1], ""), text)
