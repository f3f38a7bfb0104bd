from datetime import datetime

import msgspec
import pytest

from trailcast.errors import UsageError
from trailcast.stream.decoding import build_decoder
from trailcast.stream.schema.events import ErasureEvent, EventValidationError, encode_event
from trailcast.stream.schema.validation import convert_event
from trailcast.stream.settings.input import InputSettings

VISIT_FIELDS = {"user": "u", "poi": "p", "time": "2012-04-03T14:00:00-04:00"}


def test_decoder_maps_nested_fields_and_time_format():
    column_pairs = "user=who", "poi=venue.id", "poi_categories=venue.kind", "type="
    decode_record = build_decoder(
        InputSettings(columns=column_pairs, time_format="%d/%m/%Y %H:%MZ", timezone="America/New_York")
    )
    raw = b'{"type":"checkin","who":"u","venue":{"id":"p","kind":"Bar"},"time":"03/04/2012 18:00Z"}'
    assert decode_record(raw) == convert_event(VISIT_FIELDS | {"poi_categories": ["Bar"]})
    assert decode_record(encode_event(ErasureEvent("u"))) == ErasureEvent("u")
    with pytest.raises(EventValidationError, match="poi is missing"):
        decode_record(b'{"who": "u", "venue": 3}')


def test_custom_decoder_errors_omit_record_content():
    decode_record = build_decoder(InputSettings(decoder="msgspec.msgpack:decode"))
    assert (
        decode_record(
            msgspec.msgpack.encode(VISIT_FIELDS | {"time": datetime.fromisoformat(VISIT_FIELDS["time"])})
        ).timestamp_ms
        == convert_event(VISIT_FIELDS).timestamp_ms
    )
    assert decode_record(encode_event(ErasureEvent("u"))) == ErasureEvent("u")
    with pytest.raises(EventValidationError, match=r"^the record could not be decoded \(ValueError\)$"):
        build_decoder(InputSettings(decoder="builtins:float"))(b"secret")
    with pytest.raises(UsageError, match="MODULE:FUNCTION"):
        build_decoder(InputSettings(decoder="json:absent"))
