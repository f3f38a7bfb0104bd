import msgspec
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.learners.kernels.message_pack import read_float, read_integer, read_length, skip_value

INTEGERS = st.integers(-(2**63), 2**63 - 1)
SCALARS = st.none() | st.booleans() | INTEGERS | st.floats() | st.text(max_size=300)
VALUES = st.recursive(
    SCALARS, lambda items: st.lists(items, max_size=20) | st.dictionaries(st.text(), items, max_size=20)
)
quick_settings = settings(derandomize=True, deadline=None, max_examples=100)


def encode_value(value):
    return np.frombuffer(msgspec.msgpack.encode(value), np.uint8)


@quick_settings
@given(INTEGERS, st.floats(allow_nan=False))
def test_numbers_are_read_exactly(integer, number):
    assert read_integer(data := encode_value(integer), 0) == (integer, len(data))
    assert read_float(encode_value(number), 0) == (number, 9)


@quick_settings
@given(VALUES)
def test_skip_stops_at_the_next_value(value):
    assert skip_value(encode_value([value, 1]), 1) == 1 + len(encode_value(value))


def test_lengths_of_every_header_size():
    for length in (0, 15, 16, 31, 32, 255, 256, 65_535, 65_536):
        for value in ("x" * length, [0] * length, dict.fromkeys(range(length))):
            assert read_length(encode_value(value), 0)[0] == length
    assert read_length(encode_value("x" * 300)[:10], 0) == (7, 3)
