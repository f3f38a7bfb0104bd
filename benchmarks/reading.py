"""Reading files and parsing records, beside the standard library, which checks and sorts nothing."""

import argparse
import csv
import gzip
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from trailcast.stream.files import RejectedRow, read_events, read_visits
from trailcast.stream.files.writer import write_events
from trailcast.stream.schema.events import Event, encode_event
from trailcast.stream.schema.validation import parse_event
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.simulator import City, simulate_events

REPEAT_COUNT = 3


def read_valid_events(path: Path) -> Iterator[list[Event]]:
    for batch in read_events([path], InputSettings()):
        yield [event for event in batch if not isinstance(event, RejectedRow)]


def read_plain_csv(path: Path) -> object:
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        return [
            (row["user"], row["poi"], datetime.fromisoformat(row["time"]).timestamp()) for row in csv.DictReader(file)
        ]


def count_events(path: Path) -> int:
    return sum(map(len, read_events([path], InputSettings())))


def time_median(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEAT_COUNT):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[REPEAT_COUNT // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with nyc.csv.gz; without it, a simulated city")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as directory:
        path = (data or Path(directory)) / ("nyc.csv.gz" if data else "simulated.csv.gz")
        if not data:
            write_events(path, simulate_events(City(users=1000, days=40, places=5000, apps_per_visit=0)))
        copies = {"JSON Lines": Path(directory, "copy.jsonl"), "Parquet": Path(directory, "copy.parquet")}
        for copy in copies.values():
            write_events(copy, read_valid_events(path))
        records = [encode_event(event) for batch in read_valid_events(path) for event in batch]
        jobs: dict[str, Callable[[], object]] = {
            "`csv.DictReader` and `datetime`, unchecked": partial(read_plain_csv, path),
            "`read_visits`, gzipped CSV": partial(read_visits, [path], InputSettings()),
            "`read_events`, gzipped CSV": partial(count_events, path),
            **{f"`read_events`, {name}": partial(count_events, copy) for name, copy in copies.items()},
            "`json.loads` and `datetime`, unchecked": lambda: sum(
                datetime.fromisoformat(json.loads(record)["time"]).timestamp() for record in records
            ),
            "`parse_event`, Kafka records": lambda: sum(1 for _ in map(parse_event, records)),
        }
        print(f"{path.name}, {len(records):,} visits, median of {REPEAT_COUNT}\n")
        print("| Job | Seconds | Events a second | Against the unchecked loop |\n|---|---|---|---|")
        for name, work in jobs.items():
            elapsed = time_median(work)
            if name.endswith("unchecked"):
                peer = elapsed
            print(f"| {name} | {elapsed:.2f} | {len(records) / elapsed:,.0f} | {peer / elapsed:.2f}× |")


if __name__ == "__main__":
    main()
