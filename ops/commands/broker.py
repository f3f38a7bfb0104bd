"""`trailcast broker`: run the local Apache Kafka broker without the service."""

import argparse
import contextlib
import logging
import signal
import time
from pathlib import Path

from trailcast.errors import TrailcastError, UsageError
from trailcast.ops.broker import LocalBroker
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ()

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=9092, metavar="N", help="loopback port; 0 selects a free one [9092]"
    )
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="store Kafka's data in DIR/kafka [trailcast-data]")


def run(args: argparse.Namespace, settings: Settings) -> None:
    if not 0 <= args.port <= 65535:
        raise UsageError(f"--port: expected 0 to 65535, got {args.port}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), LocalBroker(settings.service.data_dir / "kafka", args.port) as broker:
        print(broker.address, flush=True)
        log.info("Kafka is ready; its log file is %s. Press Ctrl-C to stop it.", broker.log_file)
        while broker.pid:
            time.sleep(0.5)
        raise TrailcastError(f"Kafka exited; see {broker.log_file}")
