"""Additive masks: X25519 key agreement, HKDF-SHA256 key derivation and AES-256-CTR expansion."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from trailcast.fed_agg.federation.protocol import PROTOCOL_NAME

KEY_BYTES = 32
_ZERO_NONCE = bytes(16)
"""Each derived key expands to one mask only, so the nonce may be constant."""


class WordVector(NamedTuple):
    """Integers that are added modulo 2¹⁶ and modulo 2³²."""

    words16: np.ndarray
    words32: np.ndarray

    @classmethod
    def create_zeros(cls, word16_count: int, word32_count: int) -> Self:
        return cls(np.zeros(word16_count, "<u2"), np.zeros(word32_count, "<u4"))

    @property
    def byte_count(self) -> int:
        return self.words16.nbytes + self.words32.nbytes

    def to_bytes(self) -> bytes:
        return self.words32.tobytes() + self.words16.tobytes()

    def add_bytes(self, data: bytes) -> None:
        """Add, in place, the result of `to_bytes` of a vector with the same lengths."""
        np.add(self.words32, np.frombuffer(data, "<u4", len(self.words32)), out=self.words32)
        np.add(self.words16, np.frombuffer(data, "<u2", offset=self.words32.nbytes), out=self.words16)


def apply_mask(vector: WordVector, secret: bytes, salt: bytes, is_subtracted: bool = False) -> None:
    """Add to `vector`, or subtract from it, the mask of `secret` and `salt`. Each modulus has its own key.

    >>> vector = WordVector.create_zeros(8, 4)
    >>> apply_mask(vector, b"secret", b"salt")
    >>> bool(vector.words32.all())
    True
    >>> apply_mask(vector, b"secret", b"salt", is_subtracted=True)
    >>> any(vector.to_bytes())
    False
    """
    operation = np.subtract if is_subtracted else np.add
    for words in vector:
        key = HKDF(SHA256(), KEY_BYTES, salt, info=f"{PROTOCOL_NAME}, {words.itemsize}-byte words".encode())
        encryptor = Cipher(algorithms.AES256(key.derive(secret)), modes.CTR(_ZERO_NONCE)).encryptor()
        operation(words, np.frombuffer(encryptor.update(bytes(words.nbytes)), words.dtype), out=words)


def apply_pairwise_masks(
    vector: WordVector, site: str, private_key: X25519PrivateKey, public_keys: Mapping[str, bytes], salt: bytes
) -> None:
    """Apply one mask for each other site in `public_keys`. Of a pair, the site with the later name subtracts it.

    Raises `ValueError` for an invalid public key.
    """
    for peer, public_key in public_keys.items():
        if peer != site:
            shared_secret = private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
            apply_mask(vector, shared_secret, salt, is_subtracted=site > peer)
