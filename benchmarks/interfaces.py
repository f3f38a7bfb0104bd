"""Each command on four shapes of simulated city, at one size and at ten times it; start-up; service commands."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

from kafka import KafkaProducer

from benchmarks.measure import TRAILCAST, measure_command
from benchmarks.running import start_new_service, wait_for_checkpoints
from trailcast.ops.runtime.service_process import ServiceProcess

REPEAT_COUNT = 5
# The flags of `simulate` at a scale of 1 or 10.
SHAPES = {
    "many users, few visits": lambda n: f"--users {1500 * n} --days 1 --places {400 * n} --no-app-events",
    "few users, long histories": lambda n: f"--users 10 --days {150 * n} --no-app-events",
    "huge catalog": lambda n: f"--users {150 * n} --days 10 --places {50_000 * n} --no-app-events",
    "mostly app events": lambda n: f"--users {10 * n} --days 7 --apps-per-visit 60",
}


def time_command(*arguments: object) -> tuple[float, float]:
    return measure_command(*TRAILCAST, *arguments)


def measure_shapes(directory: Path) -> None:
    print("| City | Events | simulate | embed | replay |\n|---|---|---|---|---|")
    for name, flags in SHAPES.items():
        runs, sizes = [], []
        for scale in (1, 10):
            city = directory / "city.csv"
            simulation = time_command("simulate", "--out", city, *flags(scale).split())
            replay = time_command("replay", city, "--out", directory / "out", "--text-encoder", "none")
            runs.append([simulation, time_command("embed", city, "--out", directory / "vectors.txt"), replay])
            sizes.append(len(city.read_bytes().splitlines()) - 1)
        cells = [f"{a[0]:.1f} → {b[0]:.1f} s, {a[1]:.0f} → {b[1]:.0f} MiB" for a, b in zip(*runs, strict=True)]
        print(f"| {name} | {sizes[0]:,} → {sizes[1]:,} | {' | '.join(cells)} |", flush=True)


def time_plain_producer(service: ServiceProcess, file: Path) -> float:
    """Seconds for kafka-python to send a file's lines as they are, keyed by user, with no check and no start-up."""
    producer = KafkaProducer(bootstrap_servers=service.settings.kafka.broker)
    topic = service.settings.kafka.topic_names.events
    start = time.perf_counter()
    with file.open("rb") as lines:
        for line in lines:
            producer.send(topic, line, json.loads(line)["user"].encode())
    producer.close()
    return time.perf_counter() - start


def measure_startup(directory: Path) -> dict[str, float]:
    time_command("simulate", "--out", small := directory / "small.csv", "--users", 12, "--days", 2, "--no-app-events")
    replay = ("replay", small, "--out", directory / "small")
    time_command(*replay)
    rows = len(small.read_bytes().splitlines()) - 1
    return {"`trailcast --help`": time_command("--help")[0], f"`replay` of {rows} rows": time_command(*replay)[0]}


def measure_service_commands(directory: Path) -> dict[str, float]:
    timings = {}
    time_command(
        "simulate", "--out", city := directory / "city.jsonl", "--users", 1000, "--days", 50, "--no-app-events"
    )
    events = f"{len(city.read_bytes().splitlines()):,} events"
    with start_new_service(("intake",), score=False) as service:
        service.stop()  # Leaves the topics, and the broker to the publisher alone.
        command = ("publish", city, "--broker", service.settings.kafka.broker)
        trailcast_result, plain = zip(
            *((time_command(*command)[0], time_plain_producer(service, city)) for _ in range(REPEAT_COUNT)), strict=True
        )
        timings |= {
            f"`publish` of {events}": median(trailcast_result),
            "A plain kafka-python loop over them": median(plain),
        }
    with start_new_service(text_encoder="none") as service:
        broker = ("--broker", service.settings.kafka.broker)
        time_command("simulate", "--out", city, "--users", 500, "--days", 15, "--no-app-events")
        time_command("publish", city, *broker)
        wait_for_checkpoints(service)
        service.wait_until(lambda: not service.get_metric("trailcast_lag_records", role="learner"), "the learner")
        recommendation_count = service.get_metric("trailcast_recommendations_total")
        timings[f"`tail --exit` of {recommendation_count:,.0f} recommendations"] = time_command(
            "tail", "--exit", *broker
        )[0]
        timings["`model export`"] = time_command("model", "export", "--out", directory / "model", *broker)[0]
        timings["`model import`"] = time_command("model", "import", directory / "model", *broker)[0]
        for name, step in {"Shutdown": service.stop, "Restart, until ready": service.start}.items():
            start = time.perf_counter()
            step()
            timings[name] = time.perf_counter() - start
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("shapes", "commands"))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as directory:
        if only != "shapes":
            print("| What | Seconds |\n|---|---|")
            for name, seconds in (measure_startup(Path(directory)) | measure_service_commands(Path(directory))).items():
                print(f"| {name} | {seconds:.2f} |")
            print()
        if only != "commands":
            measure_shapes(Path(directory))


if __name__ == "__main__":
    main()
