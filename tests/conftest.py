"""Fixtures that start Kafka and the service."""

import itertools
from contextlib import ExitStack

import pytest

from tests.support.service import create_service
from trailcast.ops.broker import LocalBroker

_prefix_counter = itertools.count()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests that share a running service into one xdist worker: each file, or the whole `http` directory."""
    for item in items:
        is_http_test = item.path.parent.name == "http"
        group_name = "http" if is_http_test else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group_name))


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """One Kafka broker for the session. Its log cleanup intervals are short, for the retention tests."""
    config = {"log.retention.check.interval.ms": 500, "log.cleaner.backoff.ms": 500, "log.initial.task.delay.ms": 500}
    config["log.segment.delete.delay.ms"] = 500
    with LocalBroker(tmp_path_factory.mktemp("kafka"), port=0, config=config) as local_broker:
        yield local_broker


@pytest.fixture
def prefix():
    """A topic prefix unique to the test."""
    return f"test{next(_prefix_counter)}."


@pytest.fixture
def start_service(broker, prefix, tmp_path):
    """A function that starts `trailcast run` under the test's prefix. Its keyword arguments are settings."""
    with ExitStack() as stack:

        def start_process(roles=(), wait=True, **options):
            service = create_service(broker.address, prefix, tmp_path, roles, **options)
            stack.callback(service.stop)
            return service.start(wait)

        yield start_process
