"""Settings for reading events from files and topics."""

import io
import re
from datetime import UTC, date, datetime
from typing import Annotated

from msgspec import Meta, Struct

from trailcast.stream.schema.events import INPUT_FIELDS, EventValidationError
from trailcast.stream.schema.timestamps import get_timezone

PRESET_NAMES = ("foursquare", "getnext", "mcmg", "context-trails", "gowalla", "tsinghua", "talkingdata")


class InputSettings(Struct, frozen=True):
    """Input"""

    timezone: Annotated[
        str,
        Meta(
            description="IANA time zone of events with no nonzero UTC offset and no `timezone`. "
            "Default: the zone at the event's coordinates, or UTC."
        ),
    ] = ""
    columns: Annotated[
        tuple[str, ...],
        Meta(description="FIELD=NAME mappings for columns or JSON fields, such as user=member,poi=venue.id."),
    ] = ()
    time_format: Annotated[
        str, Meta(description="strptime format of times that are not ISO 8601, such as '%d/%m/%Y %H:%M'.")
    ] = ""
    encoding: Annotated[str, Meta(description="Encoding of text files, such as cp1252. Default: UTF-8.")] = ""
    preset: Annotated[
        str, Meta(description=f"Layout of a public dataset: {', '.join(PRESET_NAMES)}. Default: auto-detect.")
    ] = ""
    decoder: Annotated[
        str, Meta(description="MODULE:FUNCTION that decodes a Kafka record value to a dict, for Avro or Protobuf.")
    ] = ""

    def __post_init__(self) -> None:
        self._validate_timezone()
        self._validate_encoding()
        self._validate_time_format()
        self._validate_preset()
        self._validate_columns()

    def _validate_timezone(self) -> None:
        try:
            get_timezone(self.timezone)
        except EventValidationError:
            raise ValueError(f"--timezone must be an IANA name, such as Europe/Paris, not {self.timezone!r}") from None

    def _validate_encoding(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding must name a text encoding, such as cp1252, not {self.encoding!r}") from None

    def _validate_time_format(self) -> None:
        """Require that `time_format` round-trips a sample date."""
        try:
            sample = datetime(2012, 4, 3, 14, 5, tzinfo=UTC).strftime(self.time_format)
            if self.time_format and datetime.strptime(sample, self.time_format).date() != date(2012, 4, 3):
                raise ValueError
        except (ValueError, re.error):
            example = "such as '%d/%m/%Y %H:%M'"
            raise ValueError(
                f"--time-format must include day, month and year, {example}; not {self.time_format!r}"
            ) from None

    def _validate_preset(self) -> None:
        if self.preset.lower() not in ("", *PRESET_NAMES):
            raise ValueError(f"--preset must be one of {', '.join(PRESET_NAMES)}, not {self.preset!r}")

    def _validate_columns(self) -> None:
        for pair, (field, _) in zip(self.columns, self.column_pairs, strict=True):
            if "=" not in pair or field not in INPUT_FIELDS:
                raise ValueError(
                    f"--columns takes FIELD=NAME, where FIELD is one of {', '.join(INPUT_FIELDS)}; not {pair!r}"
                )

    @property
    def column_pairs(self) -> list[tuple[str, str]]:
        """The (field, input name) pairs of `columns`. An empty input name excludes the field."""
        parts = (pair.partition("=") for pair in self.columns)
        return [(field.strip().lower(), name.strip()) for field, _, name in parts]
