import re
from pathlib import Path

import numba
import pytest

from trailcast.learners.kernels import cache


def increment_value(value):
    return value + 1


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """Redirect the cache root and the package directory, which holds the fallback cache, to `tmp_path`."""
    (tmp_path / "package" / "kernels").mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "package" / "kernels" / "cache.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    cache.get_cache_root.cache_clear()
    yield tmp_path / "cache"
    cache.get_cache_root.cache_clear()
    cache._list_imported_files.cache_clear()


def run_and_count_cache_hits():
    """Compile `increment_value` as a new process would, check its result, and return the number of cache hits."""
    cache.get_cache_root.cache_clear()
    cache._list_imported_files.cache_clear()
    kernel = cache.compile_cached(increment_value)
    assert kernel(1) == 2
    return sum(kernel.stats.cache_hits.values())


def test_change_to_an_imported_file_invalidates_cache(cache_root, tmp_path):
    """This module imports `kernels/cache.py`, which stands for any file that a kernel depends on."""
    package = tmp_path / "package"
    (package / "kernels" / "cache.py").write_text("from trailcast.learners.constants import LIMIT\n")
    (package / "constants.py").write_text("LIMIT = 1\n")
    assert [run_and_count_cache_hits(), run_and_count_cache_hits()] == [0, 1]
    (package / "unrelated.py").write_text("LIMIT = 2\n")
    assert run_and_count_cache_hits() == 1
    (package / "constants.py").write_text("LIMIT = 2\n")
    assert [run_and_count_cache_hits(), run_and_count_cache_hits()] == [0, 1]
    assert str(cache_root) == numba.config.CACHE_DIR


def test_learners_import_each_other_only_in_the_form_that_the_cache_follows():
    sources = [path.read_text() for path in Path(cache.__file__).parents[1].rglob("*.py")]
    other_import = re.compile(r"^ *import trailcast|^ *from \.|^ +from trailcast", re.MULTILINE)
    assert not [match for source in sources for match in other_import.findall(source)]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_replaced(cache_root, pattern):
    run_and_count_cache_hits()
    [path] = cache_root.rglob(pattern)
    path.write_bytes(path.read_bytes()[:200])
    assert [run_and_count_cache_hits(), run_and_count_cache_hits()] == [0, 1]


def test_unwritable_cache_root_falls_back_to_package_directory(cache_root):
    cache_root.touch()
    assert [run_and_count_cache_hits(), run_and_count_cache_hits()] == [0, 1]


def test_kernel_runs_without_writable_cache(cache_root, tmp_path, caplog):
    cache_root.touch()
    (tmp_path / "package" / "__pycache__").touch()
    assert [run_and_count_cache_hits(), run_and_count_cache_hits()] == [0, 0]
    assert "NUMBA_CACHE_DIR" in caplog.text
