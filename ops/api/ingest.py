"""Events received over HTTP: validated with intake's rules, then published to the `events` topic."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable

import msgspec
from aiokafka.errors import KafkaError

from trailcast.errors import TrailcastError
from trailcast.ops.api.metrics import REJECTED_EVENTS
from trailcast.ops.api.responses import ApiError, ServiceUnavailableError
from trailcast.stream.decoding import EventParser
from trailcast.stream.kafka.admin.ordered_publishing import publish_in_order
from trailcast.stream.kafka.admin.service_status import MAX_REJECTION_COUNT, TimedRejection
from trailcast.stream.kafka.client.publisher import Publisher
from trailcast.stream.schema.events import Event, EventValidationError
from trailcast.stream.schema.validation import reject_future_event
from trailcast.stream.settings import Settings
from trailcast.stream.settings.input import InputSettings

MAX_REPORTED_ERRORS = 100
PUBLISH_TIMEOUT_SECONDS = 10

log = logging.getLogger(__name__)


class RejectedEvent(msgspec.Struct):
    """The validation error of the event at `index` in the request."""

    index: int
    reason: str
    field: str | None
    detail: str


class LazyPublisher:
    """Connects on first use, so that the server can start without Kafka, and reconnects after a failure."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._publisher: Publisher | None = None
        self._lock = asyncio.Lock()

    async def publish_events(self, batch: list[Event]) -> None:
        try:
            async with asyncio.timeout(PUBLISH_TIMEOUT_SECONDS):
                async with self._lock:
                    publisher = self._publisher = self._publisher or await Publisher(self._settings).__aenter__()
                await publish_in_order(publisher, batch)
        except TimeoutError:
            raise ServiceUnavailableError(
                f"Kafka did not acknowledge the events within {PUBLISH_TIMEOUT_SECONDS} s"
            ) from None
        except (KafkaError, TrailcastError) as error:
            log.warning("the API could not publish: %s", error)
            await self.aclose()
            raise ServiceUnavailableError("Kafka did not accept the events") from None

    async def aclose(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher:
            await publisher.__aexit__()


class RequestParser:
    """Parses the body of `POST /v1/events`.

    Attributes:
        latest_rejections: For the status page. `topic` is None, and `offset` is the event's index in its request.
    """

    def __init__(self, settings: InputSettings) -> None:
        self._event_parser = EventParser(settings)
        self.latest_rejections: deque[TimedRejection] = deque(maxlen=MAX_REJECTION_COUNT)

    def parse_events(self, body: bytes) -> list[Event]:
        """Return the events. One invalid event rejects them all, so a client can always resend the whole request."""
        now_ms = time.time_ns() // 1_000_000
        valid_events, rejected_events = [], []
        for index, record in enumerate(self._split_records(body)):
            try:
                valid_events.append(self._event_parser.parse_json(record))
                reject_future_event(valid_events[-1], now_ms)
            except EventValidationError as error:
                self._record_rejection(error, index)
                rejected_events.append(RejectedEvent(index, error.reason, error.field, error.detail))
                if len(rejected_events) == MAX_REPORTED_ERRORS:
                    break
        if rejected_events:
            message = f"event {rejected_events[0].index}: {rejected_events[0].detail}; no event was accepted"
            raise ApiError(400, message, refused=rejected_events)
        return valid_events

    def _split_records(self, body: bytes) -> Iterable[bytes]:
        """Return the elements of a JSON array without decoding them, or else the body as one record."""
        if not body.lstrip().startswith(b"["):
            return [body]
        try:
            return map(bytes, msgspec.json.decode(body, type=list[msgspec.Raw]))
        except (msgspec.DecodeError, RecursionError):
            error = EventValidationError("malformed", None, "the body must be JSON: one event, or a list of events")
            self._record_rejection(error, None)
            raise ApiError(400, error.detail) from None

    def _record_rejection(self, error: EventValidationError, index: int | None) -> None:
        REJECTED_EVENTS.labels(error.reason).inc()
        self.latest_rejections.append(
            TimedRejection(
                error.reason, error.field, error.detail, topic=None, partition=None, offset=index, time=time.time()
            )
        )
