"""The signed messages of one aggregation attempt."""

from enum import StrEnum
from hashlib import sha256
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from cryptography.exceptions import InvalidSignature

from trailcast.errors import TrailcastError
from trailcast.fed_agg.federation.identity import HUB_NAME, Identity
from trailcast.fed_agg.messages import Model
from trailcast.fed_agg.serialization import flatten_weights

T = TypeVar("T")
PROTOCOL_NAME = "trailcast secure aggregation 1"
"""Every signature and derived key depends on this, so parties with another protocol version refuse each other."""


class Phase(StrEnum):
    """A message's type, and its payload."""

    OPEN = "open"
    """From the hub: an `Announcement`."""
    JOIN = "join"
    """From a site: a new X25519 public key."""
    ROSTER = "roster"
    """From the hub: the list of signed joins."""
    UPLOAD = "upload"
    """From a site: its masked vector."""
    COMMIT = "commit"
    """From the hub, once it has every upload: the transcript hash."""
    REVEAL = "reveal"
    """From a site: the seed of its self mask."""
    CLOSE = "close"
    """From the hub, between attempts: an `Announcement`."""


class Message(msgspec.Struct, frozen=True):
    attempt_id: bytes
    phase: Phase
    sender: str
    payload: bytes
    signature: bytes

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)


class Announcement(msgspec.Struct, frozen=True):
    """The hub's state, as the payload of `OPEN` and `CLOSE`.

    Attributes:
        epoch: Identifies the hub's stored state. It increases when that state is lost.
        sequence: Increases with each announcement of one epoch.
        sum_count: The number of sums that were merged in this epoch.
        commit_sequences: For each site, the `sequence` of the last attempt that was committed with its upload.
        directory_size: The directory's version: only this many leading POIs are in use.
        settings_hash: The result of `Agreement.compute_hash`. With the model, it determines the vector's layout.
        round_size: The number of visits at which a site's dense changes have their full weight.
        timeout_seconds: How long the hub waits for joins.
    """

    epoch: int
    sequence: int
    sum_count: int
    commit_sequences: dict[str, int]
    model_version: int
    model_hash: bytes
    directory_size: Annotated[int, msgspec.Meta(ge=0)]
    settings_hash: bytes
    round_size: Annotated[int, msgspec.Meta(ge=1)]
    timeout_seconds: float


class InvalidMessageError(TrailcastError):
    """A message is malformed, wrongly signed, replayed, or contradicts the receiver's settings."""


def sign_message(identity: Identity, attempt_id: bytes, phase: Phase, payload: bytes) -> Message:
    signed_data = _build_signed_data(identity, attempt_id, phase, identity.name, payload)
    return Message(attempt_id, phase, identity.name, payload, identity.private_key.sign(signed_data))


def verify_message(identity: Identity, message: Message) -> None:
    """Raise `InvalidMessageError` unless `message` was signed, for this federation, by its sender's trusted key."""
    if not (key := identity.trusted_keys.get(message.sender)):
        raise InvalidMessageError(f"--trusted-keys has no key of the sender {message.sender[:100]!r}")
    signed_data = _build_signed_data(identity, message.attempt_id, message.phase, message.sender, message.payload)
    try:
        key.verify(message.signature, signed_data)
    except InvalidSignature:
        raise InvalidMessageError(
            f"the signature does not match {message.sender}.pub, or the sender trusts another hub.pub"
        ) from None


def decode_value(data: bytes, value_type: type[T]) -> T:
    """Decode a message or a payload. Raises `InvalidMessageError` if `data` is malformed."""
    try:
        return msgspec.msgpack.decode(data, type=value_type)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise InvalidMessageError("the message is malformed") from None


def hash_transcript(open_message: Message, roster_message: Message) -> bytes:
    """Return the salt of the pairwise keys. Masks cancel only between sites that received the same two messages."""
    return sha256(open_message.to_bytes() + roster_message.to_bytes()).digest()


def hash_model(model: Model) -> bytes:
    """Return the SHA-256 hash of everything that a site reads from the hub's `model`."""
    digest = sha256(msgspec.msgpack.encode((model.version, model.header.installed_version)))
    for name, array in sorted(flatten_weights(model.weights).items()):
        digest.update(msgspec.msgpack.encode((name, array.shape)))
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.digest()


def _build_signed_data(identity: Identity, attempt_id: bytes, phase: Phase, sender: str, payload: bytes) -> bytes:
    federation_id = identity.trusted_keys[HUB_NAME].public_bytes_raw()
    return msgspec.msgpack.encode((PROTOCOL_NAME, federation_id, attempt_id, phase, sender, sha256(payload).digest()))
