"""Logging to standard error, as text or as JSON lines."""

import json
import logging
import threading
import traceback
from datetime import UTC, datetime
from typing import Any

from trailcast.errors import TrailcastError

_KAFKA_ERROR_MODULES = ("kafka.errors", "aiokafka.errors")


def describe_exception(error: BaseException) -> str:
    """Return the type of `error`, and its message only if that cannot contain event data.

    >>> describe_exception(KeyError("u1")), describe_exception(TrailcastError("no topic"))
    ('KeyError', 'TrailcastError: no topic')
    """
    error_type = type(error)
    is_message_safe = (
        isinstance(error, TrailcastError | OSError | ImportError) or error_type.__module__ in _KAFKA_ERROR_MODULES
    )
    return f"{error_type.__name__}: {error}" if is_message_safe else error_type.__name__


class RedactingFormatter(logging.Formatter):
    """Keeps stack frames but omits exception messages, which may contain user ids or coordinates."""

    def format(self, record: logging.LogRecord) -> str:
        if isinstance(record.args, tuple):
            record.args = tuple(
                describe_exception(arg) if isinstance(arg, BaseException) else arg for arg in record.args
            )
        if record.name == "asyncio":  # Later lines contain the task's repr and exception message.
            record.msg = str(record.msg).partition("\n")[0]
        record.exc_text = None
        return super().format(record)

    def formatException(self, exc_info: Any) -> str:
        error, chain = exc_info[1], list[BaseException]()
        while error and error not in chain:
            chain.append(error)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return "\n".join(
            "Traceback (most recent call last):\n"
            + "".join(traceback.format_tb(error.__traceback__))
            + describe_exception(error)
            for error in reversed(chain)
        )


class JsonFormatter(RedactingFormatter):
    """Formats each redacted record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(entry)


def configure_logging(as_json: bool) -> None:
    """Log Trailcast at INFO and libraries at ERROR, as JSON lines if `as_json` is set.

    The Kafka clients are limited to CRITICAL: they log every retry as an error, and raise on a real failure.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else RedactingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    threading.excepthook = lambda hook_args: logging.error(
        "uncaught exception in a thread", exc_info=hook_args.exc_value
    )
    for logger_name in ("kafka", "aiokafka"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    logging.getLogger("trailcast").setLevel(logging.INFO)
