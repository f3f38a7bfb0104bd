"""The highest steady rate at which p99 of the publish-to-recommendation delay is under 50 ms, on a simulated city.

Every role runs, and models switch. The publisher, the consumer that times the recommendations and the broker share the
machine with the service. With --baseline, a checkout of version 0.1.0 gets the same search.
"""

import argparse
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.running import get_cpu_seconds, get_role_processes, start_new_service
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.simulator import City, simulate_events

CITY = City(users=2000, days=1000, places=5000, app_events=False)
MAX_DELAY_MS = 50
RATES = (250, 500, 750, 1000, 1500, 2000, 3000, 4000, 5000, 6000)
_WARM_UP_RATE = 1000
_DRAIN_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.002


class RecommendationHeader(msgspec.Struct):
    after: str
    model: int


class LoadGenerator:
    def __init__(self, service: ServiceProcess) -> None:
        kafka, partition_count = service.settings.kafka, service.settings.windows.partitions
        connection = {"bootstrap.servers": kafka.broker, "socket.nagle.disable": True}
        self._topic, self._producer = kafka.prefix + "events", Producer(connection)
        self._consumer = Consumer({"group.id": "delay", "enable.auto.commit": False, **connection})
        topic = kafka.prefix + "recommendations"
        self._consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(partition_count)])
        self._visits = (event for batch in simulate_events(CITY) for event in batch if isinstance(event, Visit))

    def run(self, rate: int, seconds: float) -> tuple[np.ndarray, int]:
        """Return each visit's delay in milliseconds from when it was due to be sent, and the number of models seen.

        A visit that gets no recommendation has an infinite delay.
        """
        visits = list(itertools.islice(self._visits, int(rate * seconds)))
        records = [(encode_event(visit), visit.user) for visit in visits]
        indices = {visit.id: index for index, visit in enumerate(visits)}
        delays, versions = np.full(len(visits), np.inf), set()
        decode_header, start, sent_count = msgspec.json.Decoder(RecommendationHeader).decode, time.perf_counter(), 0
        while indices and (elapsed := time.perf_counter() - start) < seconds + _DRAIN_TIMEOUT_SECONDS:
            for value, key in records[sent_count : (sent_count := int(elapsed * rate) + 1)]:
                self._producer.produce(self._topic, value, key)
            self._producer.poll(0)
            for record in self._consumer.consume(1000, _POLL_INTERVAL_SECONDS):
                header = decode_header(record.value())
                if (index := indices.pop(header.after, None)) is not None:
                    delays[index] = (time.perf_counter() - start - index / rate) * 1000
                    versions.add(header.model)
        return delays, len(versions)

    def close(self) -> None:
        self._consumer.close()


def search_rates(rates: Sequence[int], results: dict[int, bool]) -> Iterator[int]:
    """Yield the steps of a binary search in the ascending `rates`. The caller records in `results` whether each passed.

    >>> results = {}
    >>> for rate in search_rates(range(1, 11), results):
    ...     results[rate] = rate <= 7
    >>> results
    {5: True, 8: False, 6: True, 7: True}
    """
    low, high = 0, len(rates) - 1
    while low <= high:
        yield rates[middle := (low + high) // 2]
        low, high = (middle + 1, high) if results[rates[middle]] else (low, middle - 1)


def find_highest_rate(baseline: Path | None, rates: Sequence[int], seconds: float, warm_up_seconds: float) -> int:
    """Print a table row for each rate tried, and return the highest that passed, or 0."""
    results: dict[int, bool] = {}
    with start_new_service(baseline=baseline, text_encoder="none") as service, closing(LoadGenerator(service)) as load:
        roles = list(get_role_processes(service).values())
        load.run(_WARM_UP_RATE, warm_up_seconds)  # Warms the broker's JIT, and gives a model and some history.
        for rate in search_rates(rates, results):
            cpu_seconds, start = get_cpu_seconds(roles), time.monotonic()
            delays, model_count = load.run(rate, seconds)
            cores = (get_cpu_seconds(roles) - cpu_seconds) / (time.monotonic() - start)
            p50, p99 = np.percentile(delays, [50, 99], method="higher")
            results[rate] = p99 < MAX_DELAY_MS
            cells = f"{rate:,} | {p50:.0f} | {p99:.0f} | {np.isinf(delays).sum()} | {model_count} | {cores:.2f}"
            print(f"| {'0.1.0' if baseline else 'This one'} | {cells} |", flush=True)
    return max((rate for rate, has_passed in results.items() if has_passed), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of version 0.1.0, with its own .venv")
    parser.add_argument("--rates", type=int, nargs="+", default=RATES, help="visits a second, to search among")
    parser.add_argument("--seconds", type=float, default=20, help="at each rate")
    parser.add_argument("--warm-up-seconds", type=float, default=20)
    args = parser.parse_args()
    print("| Version | Visits a second | p50 ms | p99 ms | Missing | Models served | Cores used |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rate = find_highest_rate(None, sorted(args.rates), args.seconds, args.warm_up_seconds)
    summary = f"The highest rate with p99 under {MAX_DELAY_MS} ms is {rate:,} visits a second."
    if args.baseline:
        # An overloaded step leaves a backlog, and version 0.1.0 saturates at about 2,000 visits a second.
        lower_rates = [rate for rate in sorted(args.rates) if rate <= 2000]
        baseline_rate = find_highest_rate(args.baseline, lower_rates, args.seconds, args.warm_up_seconds)
        summary += f" For version 0.1.0 it is {baseline_rate:,}."
    print(f"\n{summary}")


if __name__ == "__main__":
    main()
