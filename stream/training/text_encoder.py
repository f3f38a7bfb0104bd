"""The pretrained text encoder that embeds category names for REVAMP's Initiator."""

import logging
import os
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from platformdirs import user_cache_path
from xxhash import xxh3_128_hexdigest

from trailcast.errors import TrailcastError
from trailcast.learners.settings import ScorerSettings

_CACHE_FORMAT_VERSION = 1
_MAX_TOKENS = 64
log = logging.getLogger(__name__)


def get_text_encoder(settings: ScorerSettings) -> Callable[[list[str]], np.ndarray] | None:
    """Return the configured encoder, or None. The model is loaded only on a miss in the disk cache."""
    return None if settings.text_encoder.lower() == "none" else _get_shared_encoder(settings.text_encoder)


class TextEncoder:
    """Mean-pooled token vectors of a Hugging Face model, cached on disk under a hash of each name."""

    def __init__(self, model: str, cache_directory: Path) -> None:
        self._model = model
        directory = Path(model).expanduser()
        file_times = [(file.name, file.stat().st_mtime_ns) for file in sorted(directory.glob("*"))]
        self._source = str(directory.resolve()) if file_times else model
        self._cache_directory = cache_directory / xxh3_128_hexdigest(
            repr((_CACHE_FORMAT_VERSION, self._source, file_times)).encode()
        )

    def __call__(self, names: list[str]) -> np.ndarray:
        """Return one row vector per name."""
        return np.stack([self._get_vector(name) for name in names])

    def _get_vector(self, name: str) -> np.ndarray:
        path = self._cache_directory / f"{xxh3_128_hexdigest(name.encode())}.npy"
        try:
            return np.load(path)
        except (OSError, ValueError, EOFError):
            vector = self._encode_name(name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f"{uuid4().hex}.npy")
            np.save(temporary_path, vector)
            temporary_path.replace(path)
        except OSError as error:
            log.debug("cannot cache category vectors: %s", error)
        return vector

    def _encode_name(self, name: str) -> np.ndarray:
        """Encode one name without batching, so that its vector does not depend on other names."""
        tokenizer, network = self._tokenizer_and_network
        tokens = tokenizer(name, return_tensors="pt", truncation=True, max_length=_MAX_TOKENS)
        return network(**tokens).last_hidden_state[0].float().mean(0).numpy()

    @cached_property
    def _tokenizer_and_network(self) -> tuple[Any, Any]:
        log.info("loading the text encoder %s", self._model)
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
            network = transformers.AutoModel.from_pretrained(self._source, trust_remote_code=False)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise TrailcastError(
                f"the text encoder {self._model!r} could not be loaded ({reason}); pass --text-encoder with a Hugging"
                " Face name or a directory, or --text-encoder none to run without one"
            ) from error
        return tokenizer, network.eval().requires_grad_(False)


@cache
def _get_shared_encoder(model: str) -> TextEncoder:
    return TextEncoder(model, user_cache_path("trailcast") / "category-vectors")
