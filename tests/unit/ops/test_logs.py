"""Log formatters redact exception messages, which may contain personal data."""

import logging
import re

import pytest

from trailcast.ops import logs


@pytest.mark.parametrize("formatter_type", [logs.RedactingFormatter, logs.JsonFormatter])
def test_traceback_omits_user_id_and_coordinate(formatter_type):
    user, latitude = "u-1234", "40.7321"
    try:
        try:
            {}[user]
        except KeyError:
            int(latitude)
    except ValueError as error:
        record = logging.LogRecord("faust", logging.ERROR, "", 0, "crashed: %r", (error,), (ValueError, error, None))
    text = formatter_type().format(record)
    assert re.search(r"test_logs\.py.*KeyError.*ValueError", text, re.DOTALL)
    assert user not in text
    assert latitude not in text
