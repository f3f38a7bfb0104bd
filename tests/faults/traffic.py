"""A seeded event generator that publishes through confluent-kafka while faults are injected."""

import itertools
import json
import random
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from threading import Event, RLock, Thread

from confluent_kafka import Producer

from tests.faults.reference import DISCARDED_ID_PREFIX, GPS_USER_PREFIX, get_visit_id

ACTIVE_USER_COUNT = 12
BURST_EVENT_COUNT = 16
BURST_INTERVAL_SECONDS = 0.5
DELIVERY_TIMEOUT_SECONDS = 300
TRANSACTION_TIMEOUT_SECONDS = 120
STAY_LONGITUDE, STAY_ZONE = -74.0, timezone(timedelta(hours=-5))


@dataclass
class SimulatedUser:
    name: str
    last_visit_time: datetime
    remaining_visit_count: int = 0


def _list_expected_visits(events):
    """Return the visits that trails must hold for `events`. A departure follows its visit, and a user has one stay."""
    visits, stays = [], {}
    for event in events:
        if event.get("type") == "departure":
            visits[-1] = visits[-1] | {"end": event["time"]}
        elif event.get("lon") == STAY_LONGITUDE:
            stay = {
                "id": get_visit_id(event["user"], None, event["time"]),
                "user": event["user"],
                "time": event["time"],
            }
            stays.setdefault(event["user"], stay)["end"] = event["time"]
        elif "poi" in event and "duplicate" not in event:
            visits.append(event)
    return [*visits, *stays.values()]


class TrafficGenerator:
    """Publishes events to `topic` from a background thread.

    Each user is active for a few seconds, so that a later recommendation does not hide a stale one. Some users return
    with a duplicate event or a visit on a closed day, which is handled correctly only if their state has survived.
    `visits` lists each distinct visit that Kafka has acknowledged, and `record_count` counts all valid records,
    including the `duplicate_count` repeated ones.
    """

    def __init__(self, address, topic, seed):
        self.visits, self.erased_users = [], set()
        self.record_count = self.duplicate_count = 0
        self._address, self._topic, self._rng = address, topic, random.Random(seed)
        self._active_users, self._generated_events, self._id_counter = [], [], itertools.count(1)
        self._lock, self._stop_event, self._error = RLock(), Event(), None
        self._thread = Thread(target=self._send_bursts, daemon=True)
        self._producer = None

    def start(self):
        self._thread.start()

    def stop(self):
        self._stop_event.set()
        self._thread.join(60)

    def raise_if_failed(self):
        """Raise the exception that ended the background thread, if any."""
        if self._error:
            raise self._error

    @contextmanager
    def pause_sending(self):
        """Block the background thread. It resumes with a new producer, which has no cached topic metadata."""
        with self._lock:
            yield
            self._producer = None

    def send_events(self, event_count, **producer_config):
        with self._lock:
            self._deliver_events(self._create_producer(**producer_config), self._generate_events(event_count))

    def send_fixed_events(self, events):
        """Send the caller's `events`. The generator never repeats them or continues their users."""
        with self._lock:
            self._deliver_events(self._create_producer(), events)
            self.erased_users.update(event["user"] for event in events if event.get("type") == "forget")

    def send_user_visits(self, user_name, visit_count):
        """Send and return visits of a user that the generator does not otherwise use."""
        with self._lock:
            user = replace(self._create_user(), name=user_name)
            visits = [self._generate_visit(user) for _ in range(visit_count)]
            self.send_fixed_events(visits)
        return visits

    def switch_cluster(self, address):
        with self.pause_sending():
            self._address = address

    def generate_id(self, prefix):
        return f"{prefix}{next(self._id_counter)}"

    def send_transactions(self):
        """Alternate committed and aborted transactions, ending with an aborted one.

        Returns the number of offsets that hold no input record: aborted records, and one marker per written partition.
        """
        producer, unused_offset_count = self._create_producer(**{"transactional.id": "faults"}), 0
        with self._lock:
            producer.init_transactions(TRANSACTION_TIMEOUT_SECONDS)
            for _ in range(2):
                producer.begin_transaction()
                unused_offset_count += len(set(self._deliver_events(producer, self._generate_events(20))))
                producer.commit_transaction(TRANSACTION_TIMEOUT_SECONDS)
                producer.begin_transaction()
                partitions = self._deliver_events(producer, self._generate_discarded_visits(5), is_expected=False)
                unused_offset_count += len(partitions) + len(set(partitions))
                producer.abort_transaction(TRANSACTION_TIMEOUT_SECONDS)
        return unused_offset_count

    def send_discarded_visits(self, visit_count):
        """Send visits that the caller will delete, and that must appear in no trail."""
        self._deliver_events(self._create_producer(), self._generate_discarded_visits(visit_count), is_expected=False)

    def _send_bursts(self):
        try:
            while not self._stop_event.wait(BURST_INTERVAL_SECONDS):
                with self._lock:
                    self._producer = self._producer or self._create_producer()
                    self._deliver_events(self._producer, self._generate_events(BURST_EVENT_COUNT))
        except Exception as error:
            self._error = error

    def _create_producer(self, **config):
        defaults = {"enable.idempotence": True, "reconnect.backoff.max.ms": 500, "log_level": 0}
        return Producer({"bootstrap.servers": self._address, **defaults, **config})

    def _deliver_events(self, producer, events, is_expected=True):
        """Return each event's partition once all are acknowledged. With `is_expected`, the output must hold them."""
        errors, partitions = [], []

        def record_delivery(error, message):
            errors.append(error)
            partitions.append(message.partition())

        for event in events:
            producer.produce(self._topic, json.dumps(event), event["user"], on_delivery=record_delivery)
        deadline = time.monotonic() + DELIVERY_TIMEOUT_SECONDS
        while producer.flush(1) and time.monotonic() < deadline:
            pass
        assert errors == [None] * len(events), errors
        if is_expected:
            self.visits += _list_expected_visits(events)
            self.duplicate_count += sum("duplicate" in event for event in events)
            self.record_count += len(events)
        return partitions

    def _generate_events(self, event_count):
        """Return at least `event_count` events. Some visits are followed by a departure, and some are GPS fixes."""
        events = []
        while len(events) < event_count:
            events += self._generate_stay() if self._rng.random() < 0.03 else self._generate_user_events()
        self._generated_events += [event for event in events if "id" in event]
        return events

    def _generate_stay(self):
        """Return the fixes of a new user who stays at `STAY_LONGITUDE` for nine minutes and then drives away."""
        user = self._create_user()
        arrival_time, latitude = (
            user.last_visit_time.replace(hour=12, tzinfo=STAY_ZONE),
            40 + self._rng.randrange(10) / 100,
        )
        return [
            {
                "user": GPS_USER_PREFIX + user.name,
                "time": (arrival_time + timedelta(minutes=minutes)).isoformat(),
                "lat": latitude,
                "lon": STAY_LONGITUDE + max(minutes - 9, 0) / 100,
            }
            for minutes in range(0, 21, 3)
        ]

    def _generate_discarded_visits(self, visit_count):
        return [
            self._generate_visit(self._create_user()) | {"id": f"{DISCARDED_ID_PREFIX}{index}"}
            for index in range(visit_count)
        ]

    def _generate_user_events(self):
        """Return a duplicate (5%), a late visit (7%), an app event (8%), or a next visit and perhaps its departure."""
        sample = self._rng.random()
        if self._generated_events and sample < 0.12:
            event = self._rng.choice(self._generated_events)
            if sample < 0.05:
                return [event | {"duplicate": True}]
            user = SimulatedUser(event["user"], datetime.fromisoformat(event["time"]))
            return [self._generate_visit(user, min_gap_seconds=-20_000, max_gap_seconds=-1)]
        self._active_users = [user for user in self._active_users if user.remaining_visit_count]
        self._active_users += [self._create_user() for _ in range(ACTIVE_USER_COUNT - len(self._active_users))]
        user = self._rng.choice(self._active_users)
        if sample < 0.2:
            event_time = user.last_visit_time.isoformat()
            return [{"id": self.generate_id("a"), "user": user.name, "time": event_time, "app_categories": ["Maps"]}]
        user.remaining_visit_count -= 1
        events = [self._generate_visit(user)]
        if sample < 0.35:
            end_time = user.last_visit_time + timedelta(seconds=30)
            events.append({"type": "departure", "user": user.name, "time": end_time.isoformat()})
        return events

    def _create_user(self):
        zone = timezone(timedelta(minutes=self._rng.choice((-480, -240, 0, 330, 540))))
        start_time = datetime(2020, 1, 1, tzinfo=zone) + timedelta(seconds=self._rng.randrange(86_400 * 30))
        return SimulatedUser(self.generate_id("u"), start_time, remaining_visit_count=self._rng.randint(3, 14))

    def _generate_visit(self, user, min_gap_seconds=60, max_gap_seconds=30_000):
        user.last_visit_time += timedelta(seconds=self._rng.randint(min_gap_seconds, max_gap_seconds))
        poi_index = min(self._rng.randrange(40), self._rng.randrange(40))
        return {
            "id": self.generate_id("v"),
            "user": user.name,
            "poi": f"p{poi_index}",
            "time": user.last_visit_time.isoformat(),
            "poi_categories": [f"category {poi_index % 5}"],
        }
