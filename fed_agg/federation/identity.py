"""Ed25519 identities: key files, and the keys that a hub or a site trusts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from trailcast.errors import UsageError

HUB_NAME = "hub"
MIN_SITE_COUNT = 2
MAX_SITE_COUNT = 256
"""Each site has 1 / n of the 16-bit range, so more sites would leave fewer than 8 bits for a value."""
_NAME_PATTERN = re.compile(r"[A-Za-z0-9._-]+")


@dataclass(frozen=True)
class Identity:
    """The private key of the party `name`, and the public keys of the hub and all sites by name."""

    name: str
    private_key: Ed25519PrivateKey
    trusted_keys: dict[str, Ed25519PublicKey]

    @property
    def site_names(self) -> list[str]:
        return sorted(self.trusted_keys.keys() - {HUB_NAME})

    @property
    def min_roster_size(self) -> int:
        """The fewest sites whose vectors may be summed: three, unless the federation has only two."""
        return min(len(self.site_names), 3)


def write_key_pair(path_prefix: Path) -> tuple[Path, Path]:
    """Write a new identity as PEM files, and return the private and the public key's path. Nothing is overwritten."""
    private_path, public_path = Path(f"{path_prefix}.key"), Path(f"{path_prefix}.pub")
    for path in (private_path, public_path):
        if path.exists():
            raise UsageError(f"{path} exists; choose another --out, or delete the file to replace that identity")
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private_path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(private_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    public_path.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private_path, public_path


def list_site_names(trusted_directory: str) -> list[str]:
    """Return the name of each site that has a `.pub` file in `trusted_directory`."""
    names = sorted({path.stem for path in Path(trusted_directory).glob("*.pub")} - {HUB_NAME})
    if not MIN_SITE_COUNT <= len(names) <= MAX_SITE_COUNT:
        raise UsageError(
            f"--trusted-keys {trusted_directory} has {len(names)} site keys, expected {MIN_SITE_COUNT} to "
            f"{MAX_SITE_COUNT}; it must hold hub.pub, and SITE.pub for each site"
        )
    if invalid_names := [name for name in names if not _NAME_PATTERN.fullmatch(name)]:
        raise UsageError(
            f"--trusted-keys: the site name {invalid_names[0]!r} may contain only letters, digits, '.', '_' and '-'"
        )
    return names


def load_identity(name: str, private_key_path: str, trusted_directory: str) -> Identity:
    """Read the keys of the party `name`. Raises `UsageError` unless its own public key is among the trusted ones."""
    trusted_keys = {
        party: _read_public_key(Path(trusted_directory, f"{party}.pub"))
        for party in dict.fromkeys([HUB_NAME, *list_site_names(trusted_directory), name])
    }
    if len({key.public_bytes_raw() for key in trusted_keys.values()}) < len(trusted_keys):
        raise UsageError(f"--trusted-keys {trusted_directory} has one key under two names; each party needs its own")
    try:
        private_key = serialization.load_pem_private_key(Path(private_key_path).read_bytes(), password=None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
        reason = error.strerror if isinstance(error, OSError) else "expected a .key file from `trailcast keygen`"
        raise UsageError(f"--identity-key {private_key_path} cannot be read: {reason}") from None
    if not isinstance(private_key, Ed25519PrivateKey) or private_key.public_key() != trusted_keys[name]:
        raise UsageError(f"--identity-key {private_key_path} does not match {name}.pub in --trusted-keys")
    return Identity(name, private_key, trusted_keys)


def _read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except OSError as error:
        raise UsageError(f"--trusted-keys: {path} cannot be read: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UsageError(f"--trusted-keys: {path} is not an Ed25519 public key; create one with `trailcast keygen`")
    return key
