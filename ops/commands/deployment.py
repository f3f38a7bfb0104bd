"""Access to a deployment that may never have run, so that `publish` and `model import` can precede `run`."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trailcast.ops.broker import LocalBroker
from trailcast.stream.kafka.admin import acls, topic_creation, topics
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.errors import ConnectionRejectedError, UnreachableError
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
_CREATION_TIMEOUT_SECONDS = 5
"""The time that a concurrent `trailcast run` gets to create the topics with its own settings."""
_POLL_INTERVAL_SECONDS = 0.25


@contextmanager
def prepare_deployment(settings: Settings, topic_name: str, creates_all_topics: bool = True) -> Iterator[None]:
    """Ensure that Kafka is running and has `topic_name`.

    Without `--broker`, the broker is part of `trailcast run`. If it is down, it runs until the block ends.
    """
    with ExitStack() as stack:
        try:
            is_missing = _is_topic_missing(settings, topic_name, _CREATION_TIMEOUT_SECONDS)
        except UnreachableError as error:
            if settings.kafka.broker or isinstance(error, ConnectionRejectedError):
                raise
            broker = stack.enter_context(LocalBroker(settings.service.data_dir / "kafka"))
            log.warning("no broker is running; writing to %s, which `trailcast run` reads", broker.data_dir)
            is_missing = _is_topic_missing(settings, topic_name, 0)
        if is_missing:
            log.warning("there is no topic %s; creating it for a service that has not run yet", topic_name)
        if is_missing and creates_all_topics:
            is_hub = settings.federation.trusted_keys and not settings.kafka.site
            topics.ensure_topics(settings, ["aggregator" if is_hub else topics.OPERATOR])
        elif is_missing:
            specifications = [topic for topic in topics.plan_topics(settings) if topic.name == topic_name]
            with connection.create_admin_client(settings.kafka) as admin:
                topic_creation.create_topics(admin, specifications, settings.kafka)
        yield


def _is_topic_missing(settings: Settings, topic_name: str, timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    with connection.create_admin_client(settings.kafka) as admin:
        while (is_missing := bool(acls.find_missing_topics(admin, [topic_name]))) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
    return is_missing
