"""The delay of live recommendations while `trailcast publish` loads old visits, on simulated cities."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.delay import LoadGenerator
from benchmarks.running import start_new_service
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.simulator import City, simulate_events

HISTORY_CITY = City(users=5000, days=1000, places=5000, app_events=False)
_INTERVAL_SECONDS = 5


def write_history(path: Path, visit_count: int) -> None:
    """Write visits whose users and ids differ from the live ones."""
    visits = (event for batch in simulate_events(HISTORY_CITY) for event in batch if isinstance(event, Visit))
    with path.open("wb") as file:
        for visit in itertools.islice(visits, visit_count):
            file.write(encode_event(replace(visit, user=f"old-{visit.user}", id=f"old-{visit.id}")) + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visits", type=int, default=1_000_000, help="number of old visits")
    parser.add_argument("--rate", type=int, default=100, help="live visits a second")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, start_new_service(text_encoder="none") as service:
        write_history(path := Path(directory, "history.jsonl"), args.visits)
        load, delays = LoadGenerator(service), []
        live_count = len(load.run(args.rate, _INTERVAL_SECONDS)[0])  # Warms up the broker and the workers.
        command = [sys.executable, "-m", "trailcast.ops", "publish", path, "--broker", service.settings.kafka.broker]
        start_time = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as publisher:
            while not publisher.poll() and service.get_metric("trailcast_records_total") < args.visits + live_count:
                delays.append(load.run(args.rate, _INTERVAL_SECONDS)[0])
                live_count += len(delays[-1])
        seconds = time.monotonic() - start_time
        load.close()
    p50, p99, maximum = np.percentile(np.concatenate(delays), [50, 99, 100], method="higher")
    print("| Old visits | Loaded in | Live visits a second | p50 ms | p99 ms | Maximum ms |\n|---|---|---|---|---|---|")
    print(f"| {args.visits:,} | {seconds:.0f} s | {args.rate} | {p50:.0f} | {p99:.0f} | {maximum:.0f} |")


if __name__ == "__main__":
    main()
