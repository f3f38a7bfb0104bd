"""A blocking Kafka request whose latest result is shared by all HTTP requests."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from kafka.errors import KafkaError

from trailcast.errors import TrailcastError

T = TypeVar("T")


class BackgroundFetch(Generic[T]):
    """Calls `fetch` on demand, one call at a time, with at least `min_interval_seconds` between calls.

    Attributes:
        value: The result of the last successful call.
        error: The exception of the last call, or None if it succeeded.
        end_time: When a call last ended, on the monotonic clock.
    """

    def __init__(self, fetch: Callable[[], T], min_interval_seconds: float) -> None:
        self._fetch, self._min_interval_seconds = fetch, min_interval_seconds
        # A separate thread: it blocks while Kafka is unreachable, and must not starve the supervisor's pool.
        self._executor = ThreadPoolExecutor(1, "kafka-fetch")
        self._task: asyncio.Task[None] | None = None
        self.value: T | None = None
        self.error: Exception | None = None
        self.end_time = -math.inf

    def start_refresh(self) -> asyncio.Task[None]:
        """Return the pending refresh, or else start one."""
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._refresh_value())
        return self._task

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._executor.shutdown(wait=False)

    async def _refresh_value(self) -> None:
        await asyncio.sleep(max(self.end_time + self._min_interval_seconds - time.monotonic(), 0))
        try:
            self.value, self.error = await asyncio.get_running_loop().run_in_executor(self._executor, self._fetch), None
        except (KafkaError, TrailcastError) as error:
            self.error = error
        finally:
            self.end_time = time.monotonic()
