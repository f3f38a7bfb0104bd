"""Numba's on-disk cache, in a directory that is named by a hash of a kernel's module and its imports.

Numba checks only the file that defines a kernel, although a kernel inlines functions and constants from other files.
With its default directory, an upgrade that changes only those files would run stale machine code.
"""

import ast
import hashlib
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)

_PACKAGE_PREFIX = "trailcast.learners."


@cache
def _list_imported_files(path: Path) -> list[Path]:
    """Return the files of `trailcast.learners` that the module at `path` imports at its top level."""
    source_directory = Path(__file__).parents[1]
    names = [
        name
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ImportFrom)
        for name in (node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names))
        if name.startswith(_PACKAGE_PREFIX)
    ]
    files = (source_directory / f"{name.removeprefix(_PACKAGE_PREFIX).replace('.', '/')}.py" for name in names)
    return [file for file in files if file.exists()]


def hash_sources(path: Path) -> str:
    """Return a digest of the module at `path`, and of the modules of `trailcast.learners` that it depends on."""
    paths = [path]
    for importer in paths:
        paths += [file for file in dict.fromkeys(_list_imported_files(importer)) if file not in paths]
    return hashlib.blake2b(b"".join(file.read_bytes() for file in paths), digest_size=8).hexdigest()


@cache
def get_cache_root() -> Path | None:
    """Create and return the directory of compiled kernels, or return `None` if no candidate is writable.

    It is below `NUMBA_CACHE_DIR` or else the user's cache directory, with the package's `__pycache__` as the fallback.
    """
    root = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("trailcast"))  # type: ignore[attr-defined]
    for candidate in (root, Path(__file__).parents[1] / "__pycache__"):
        with suppress(OSError):
            (directory := candidate / "kernels").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    log.warning("Cannot write to %s, so every start compiles the kernels; set NUMBA_CACHE_DIR to a writable path", root)
    return None


class _FaultTolerantCache(FunctionCache):
    """A Numba cache in which a corrupt file or a failed write costs a compilation instead of raising."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class would first import all of Numba's implementations and SciPy, which only a compilation needs.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception as error:  # Unpickling corrupt data can raise any exception type.
            log.warning("Recompiling a kernel, because its cache in %s is unreadable: %r", self.cache_path, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # Saving reads the index first.
            log.warning("Cannot cache a kernel in %s, so the next start compiles it again: %r", self.cache_path, error)


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Return the equivalent of `numba.njit(cache=True, **options)(function)`, cached below `get_cache_root()`."""
    dispatcher: Any = numba.njit(**options)(function)
    if root := get_cache_root():
        directory = root / hash_sources(Path(function.__code__.co_filename))
        config: Any = numba.config
        # The cache reads CACHE_DIR on construction. Restoring it leaves the user's own kernels where they were cached.
        user_directory, config.CACHE_DIR = config.CACHE_DIR, str(directory)
        try:
            dispatcher._cache = _FaultTolerantCache(function)
        finally:
            config.CACHE_DIR = user_directory
    return dispatcher
