"""Loading settings, and the command line's help."""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from trailcast.errors import UsageError
from trailcast.ops import settings, settings_docs
from trailcast.ops.cli import COMMANDS, main


def parse_settings(argv, environ):
    parser = argparse.ArgumentParser()
    settings.add_flags(parser, ("recommendations", "privacy", "windows"))
    return settings.load_settings(parser.parse_args(argv), environ)


def test_flag_overrides_variable_and_variable_overrides_file(tmp_path):
    (file := tmp_path / "a.toml").write_text(
        '\ufefftop = 3\nMin-Visitors = 7\ngrace = 9\nprivate_categories = ["A, B"]'
    )
    environ = {
        "TRAILCAST_CONFIG": str(file),
        "TRAILCAST_TOP": "4",
        "TRAILCAST_GRACE": "1.5",
        "TRAILCAST_SCORE": "false",
    }
    actual = parse_settings(["--top", "5"], environ)
    assert (actual.recommendations.top, actual.windows.grace, actual.privacy.min_visitors) == (5, 1.5, 7)
    assert (actual.recommendations.score, actual.privacy.private_categories) == (False, ("A, B",))


@pytest.mark.parametrize(
    ("values", "message"),
    [({"topp": 3}, "did you mean 'top'"), ({"top": "many"}, "--top"), ({"merge_rule": "x"}, "bounded-sum, average")],
)
def test_invalid_setting_is_named_in_error(values, message):
    with pytest.raises(UsageError, match=message):
        settings.build_settings(values)


def test_names_are_unique_and_flattening_round_trips():
    assert max(Counter(setting.name for setting in settings.iter_settings()).values()) == 1
    actual = settings.build_settings({"input_topics": "a, b", "data_dir": "x"})
    assert settings.build_settings(settings.flatten_settings(actual)) == actual


def test_repr_redacts_secrets():
    assert "hunter2" not in repr(settings.build_settings({"api_token": "hunter2"}))


def test_settings_docs_are_up_to_date():
    assert (Path(__file__).parents[3] / "docs/settings.md").read_text() == settings_docs.render_settings_docs()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: trailcast {command}" in capsys.readouterr().out


def test_cli_does_not_import_heavy_libraries():
    code = """
import contextlib, sys
from trailcast.ops.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print(sorted({"numpy", "numba", "torch", "kafka", "faust"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"
