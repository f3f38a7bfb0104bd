"""Coverage-guided fuzzing of the event parser: `python -m tests.fuzz_parser -max_total_time=600`.

The arguments are libFuzzer's. It fails if the parser raises anything but its own errors, or if an accepted event
changes when it is published and parsed again.
"""

import json
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["trailcast"]):
    from trailcast.errors import TrailcastError
    from trailcast.stream.decoding import EventParser, build_decoder
    from trailcast.stream.files import read_events
    from trailcast.stream.schema.events import INPUT_FIELDS, EventValidationError, encode_event
    from trailcast.stream.schema.validation import reject_future_event
    from trailcast.stream.settings.input import InputSettings

NOW_MS = 1_800_000_000_000
SETTINGS = [
    InputSettings(),
    InputSettings(timezone="America/Los_Angeles"),
    InputSettings(time_format="%d/%m/%Y %H:%M", columns=("poi=venue.0.id", "lat=")),
]
VALID_RECORD = {"user": "u", "poi": "p", "time": "2024-03-04T09:00:00Z", "lat": 37.7, "lon": -122.4}
SAMPLE_VALUES = [
    *("visit", "app", "poi", "position", "departure", "forget", "retract", "merge", "public", "Asia/Kolkata", "-05:00"),
    *("2024-03-04T09:00:00+01:00", "2024-03-04 09:00", "13/4/2012 2:00 PM", "Tue Apr 03 18:00:09 +0000 2012", "9:30"),
    *("20240601", "41002.58", "0.5", "1709571600", "7.0", "Mo-Fr 08:00-18:00", "['a' \"b\"]", "{a,b}", "c('\\u00e9')"),
]
PARSERS = [(settings, EventParser(settings), build_decoder(settings)) for settings in SETTINGS]


def generate_value(provider, depth=0):
    match provider.ConsumeIntInRange(0, 7):
        case 0:
            return provider.PickValueInList([None, True, {}, ""])
        case 1:
            return provider.ConsumeInt(provider.ConsumeIntInRange(1, 9))
        case 2:
            return provider.ConsumeFloat()
        case 3 if depth < 2:
            return [generate_value(provider, depth + 1) for _ in range(provider.ConsumeIntInRange(0, 3))]
        case 4:
            return provider.ConsumeUnicode(provider.ConsumeIntInRange(0, 40))
    text = provider.PickValueInList(SAMPLE_VALUES)
    if provider.ConsumeBool():
        index = provider.ConsumeIntInRange(0, len(text))
        text = text[:index] + provider.ConsumeUnicode(provider.ConsumeIntInRange(0, 3)) + text[index + 1 :]
    return text


def check_parser(parse_input, value):
    try:
        reject_future_event(event := parse_input(value), NOW_MS)
    except EventValidationError:
        return
    actual = PARSERS[0][2](encode_event(event))
    assert actual == event, (actual, event)


def check_input(data, path):
    provider = atheris.FuzzedDataProvider(data)
    settings, parser, decode_record = provider.PickValueInList(PARSERS)
    mode, field_count = provider.ConsumeIntInRange(0, 15), provider.ConsumeIntInRange(0, 5)
    record = VALID_RECORD | {
        provider.PickValueInList([*INPUT_FIELDS]): generate_value(provider) for _ in range(field_count)
    }
    if mode < 12:
        check_parser(parser.parse_fields, record)
        check_parser(decode_record, json.dumps(record).encode())
        return
    csv_text = f"{','.join(record)}\n{','.join(map(str, record.values()))}\n"
    content = [json.dumps(record), json.dumps([record], indent=1), csv_text, ""][mode - 12].encode(errors="replace")
    index = provider.ConsumeIntInRange(0, len(content))
    content = content[:index] + provider.ConsumeBytes(200) + content[index:]
    check_parser(decode_record, content)
    path.write_bytes(content)
    with suppress(TrailcastError):
        list(read_events([path], settings))


def main():
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        atheris.Setup(sys.argv, lambda data: check_input(data, Path(directory, "events")))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
