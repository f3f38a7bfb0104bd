import pytest

from trailcast.stream.settings.input import InputSettings


@pytest.mark.parametrize(
    "invalid_settings",
    [{"timezone": "Paris"}, {"encoding": "hex"}, {"columns": ("who=user",)}, {"time_format": "dd/mm/yyyy"}],
)
def test_invalid_setting_error_names_flag(invalid_settings):
    with pytest.raises(ValueError, match=next(iter(invalid_settings)).replace("_", "-")):
        InputSettings(**invalid_settings)
