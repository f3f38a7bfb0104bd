"""`trailcast run`: run the service's roles and its HTTP gateway."""

import argparse
import asyncio
import logging
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from kafka.errors import KafkaError
from msgspec.structs import replace

from trailcast.errors import UsageError
from trailcast.ops.api.auth import parse_listen_address
from trailcast.ops.broker import LocalBroker
from trailcast.stream.kafka.admin import import_watcher, shared_settings, topics
from trailcast.stream.kafka.backup.restore_marker import check_restore_complete
from trailcast.stream.kafka.client import connection
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import load_hub_settings

log = logging.getLogger(__name__)
SETTINGS_GROUPS = Settings.__struct_fields__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--role", action="append", choices=topics.ROLES, help="run only this role; may be repeated")
    parser.add_argument("--port", type=int, default=9092, help="port of the local broker, used without --broker")


def run(args: argparse.Namespace, settings: Settings) -> None:
    parse_listen_address(settings.service)  # Reject an unsafe --http before starting any process.
    kafka = settings.kafka
    roles = args.role or (topics.ROLES if settings.recommendations.score else ("intake", "worker"))
    if kafka.hub and not kafka.site and set(roles) == {"aggregator"}:
        kafka = load_hub_settings(kafka)
    if bool(kafka.site) != bool(kafka.hub):
        raise UsageError("a site requires both --site and --hub; run the hub with `--role aggregator --broker HUB`")
    if settings.federation.trusted_keys and not kafka.site and set(roles) != {"aggregator"}:
        raise UsageError("--trusted-keys needs --site and --hub on a site, and `--role aggregator` on the hub")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        runtime_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trailcast-")))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(runtime_directory)
        broker = None
        if not kafka.broker:
            broker = stack.enter_context(LocalBroker(settings.service.data_dir / "kafka", args.port))
            kafka = replace(kafka, broker=broker.address)
        # asyncio.run would wait at exit for executor threads that are blocked on an unreachable broker.
        asyncio.new_event_loop().run_until_complete(
            _run_service(replace(settings, kafka=kafka), roles, runtime_directory, broker)
        )


async def _run_service(
    settings: Settings, roles: Sequence[str], runtime_directory: Path, broker: LocalBroker | None
) -> None:
    # prometheus-client reads PROMETHEUS_MULTIPROC_DIR at import time, so these imports must follow its assignment.
    from trailcast.ops.api import gateway
    from trailcast.ops.runtime.supervisor import Supervisor, supervise_broker

    supervisor = Supervisor(settings, roles, runtime_directory)
    completes_imports = "worker" in roles

    async def run_roles() -> None:
        while True:
            await _create_topics(settings, roles)
            log.info("running on Kafka at %s; status at http://%s", settings.kafka.broker, settings.service.http)
            with import_watcher.watch_pending_imports(settings.kafka) if completes_imports else nullcontext():
                await supervisor.run()

    async with gateway.serve_gateway(settings, supervisor, runtime_directory) as draining:
        task = asyncio.ensure_future(run_roles())
        broker_task = broker and asyncio.ensure_future(supervise_broker(broker))
        loop = asyncio.get_running_loop()

        def stop_roles(delay_seconds: float) -> None:
            draining.set()
            loop.call_later(delay_seconds, lambda: task.cancelling() or task.cancel())

        loop.add_signal_handler(signal.SIGINT, stop_roles, 0)
        loop.add_signal_handler(signal.SIGTERM, stop_roles, settings.service.drain_delay)
        with suppress(asyncio.CancelledError):
            await task
        if broker_task:
            broker_task.cancel()


async def _create_topics(settings: Settings, roles: Sequence[str]) -> None:
    """Create the topics of `roles` and store the shared settings. Retry while Kafka is unreachable."""
    while True:
        try:
            await asyncio.to_thread(topics.ensure_topics, settings, roles)
            if set(roles) != {"intake"}:  # Intake may not read the topic that holds the marker.
                await asyncio.to_thread(check_restore_complete, settings.kafka)
            if shared_settings.is_required(settings, roles):
                await asyncio.to_thread(shared_settings.store_shared_settings, settings)
            return
        except connection.ConnectionRejectedError:
            raise
        except (connection.UnreachableError, KafkaError) as error:
            log.warning("waiting for Kafka: %s", str(error).partition("; start")[0])
            await asyncio.sleep(1)
