"""The manual's commands and links. What needs another host, a container or outside data is only parsed."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from trailcast.ops.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LIFECYCLE_PAGE = ROOT / "docs" / "lifecycle.md"
"""Its commands start and stop services, so `test_lifecycle.py` runs them."""


def find_code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.M | re.S)


def find_commands(page):
    lines = (line.removeprefix("$ ") for block in find_code_blocks(page, "sh|console") for line in block.splitlines())
    return [line for line in lines if line.startswith(("trailcast ", "curl "))]


def test_documented_commands_run(start_service, tmp_path):
    service = start_service()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TRAILCAST_BROKER": service.settings.kafka.broker,
        "TRAILCAST_PREFIX": service.settings.kafka.prefix,
        "TRAILCAST_TEXT_ENCODER": "none",
    }

    def run_command(command):
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
        assert process.returncode == 0, f"{command}: {process.stderr}"
        return process.stdout

    outputs = {}
    for line in (line for page in PAGES if page != LIFECYCLE_PAGE for line in find_commands(page)):
        if not line.startswith("trailcast run") and "example.com" not in line:
            local = line.replace("localhost:8080", service.settings.service.http).replace("curl ", "curl -fsS ")
            output = run_command(shlex.split(local.replace("history.csv", "city.csv"), comments=True))
            outputs.setdefault(line.split()[1], output)  # The README comes first.
    assert '"pois":[{"poi":' in outputs["tail"]
    assert "visit counter" in outputs["replay"]
    assert "ScoredPoi(" in run_command([sys.executable, "-c", *find_code_blocks(ROOT / "docs/python.md", "python")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    quoted = re.findall(r"`(trailcast (?:replay|embed) [^`]* --out [^`]*)`", page.read_text())
    for line in [*find_commands(page), *quoted]:
        program, *argv = shlex.split(line, comments=True)
        if program == "trailcast":
            monkeypatch.setattr(importlib.import_module(f"trailcast.ops.commands.{argv[0]}"), "run", lambda *_: None)
            for name in re.findall(r"\S+\.toml", line):
                (tmp_path / name).touch()
            assert main(argv) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, fragment in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert fragment in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], fragment
