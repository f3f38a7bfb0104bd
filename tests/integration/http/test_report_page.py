"""The replay report in Chromium. Every test checks a desktop and a phone viewport."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.http import EVENTS, MARKUP
from trailcast.ops.pages.report import write_report
from trailcast.ops.replay_runner import replay_files
from trailcast.ops.settings import build_settings
from trailcast.stream.evaluation.report import ReplayEvaluator
from trailcast.stream.schema.events import encode_event


def run_replay(directory, **options):
    """Replay a simulated city and one invalid record into `directory`, and return the content of report.json."""
    events_path = directory / "events.jsonl"
    events_path.write_bytes(b"\n".join([*map(encode_event, EVENTS[:1500]), b'{"user": "u", "poi": "p"}']))
    settings = build_settings({"text_encoder": "none"})
    replay_files([events_path], directory, settings, freeze_at=EVENTS[0].time, **options)
    return json.loads((directory / "report.json").read_text())


def test_report_states_scope_margin_and_definitions(pages, tmp_path):
    report = run_replay(tmp_path)
    margin = f"{abs(100 * report['margin']['difference']):.1f} percentage points"
    for page in pages:
        page.goto((tmp_path / "report.html").as_uri())
        assert float(page.locator(".tile b").first.inner_text()[:-1]) == pytest.approx(
            100 * report["accuracy"]["served"]["acc@1"], abs=0.051
        )
        assert page.locator(".tile span").all_inner_texts() == [
            f"{metric}, last fifth" for metric in ("Acc@1", "Acc@5", "Acc@10", "MRR@10")
        ]
        assert "@20" not in page.content().partition('<script type="application/json"')[0]
        expect(page.locator("#margin")).to_contain_text(re.compile(rf"{margin} (above|below) the best baseline.*95%"))
        expect(page.locator("#summary")).to_contain_text("UTC")
        expect(page.locator("#ranking-note")).to_contain_text("clustered by user")
        assert {"Acc@k", "NDCG@k", "MRR@k"} <= set(page.locator("#definitions dt").all_inner_texts())
        expect(page.locator("#ranking tbody tr")).to_have_count(3)
        expect(page.locator("#accuracy .series")).to_have_count(2)
        expect(page.locator("#timing")).to_contain_text(f"{report['timing']['next_visit']['served']['loss']:.2f}"[:-1])
        expect(page.locator("#rejected tbody")).to_have_text("missing1")


def test_discovery_report_compares_with_popular_pois(pages, tmp_path):
    report = run_replay(tmp_path, new_only=True)
    for page in pages:
        page.goto((tmp_path / "report.html").as_uri())
        assert float(page.locator(".tile b").nth(2).inner_text()[:-1]) == pytest.approx(
            100 * report["discovery"]["served"]["acc@10"], abs=0.051
        )
        expect(page.locator("#ranking")).to_contain_text("Nearby popular POIs")
        expect(page.locator("#kinds")).to_be_hidden()
        expect(page.locator("#margin")).to_contain_text("first visits")


def test_empty_report_shows_notice_and_escapes_file_name(pages, tmp_path):
    write_report(ReplayEvaluator().build_report() | {"files": [MARKUP]}, tmp_path / "report.html")
    for page in pages:
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator("#summary")).to_contain_text(MARKUP)
        expect(page.locator("#accuracy")).to_contain_text("No user has two visits")
