"""The status page in Chromium. Every test checks a desktop and a phone viewport."""

import itertools
import re
import socket

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.http import (
    AUTH_HEADERS,
    MARKUP,
    TOKEN,
    USER,
    build_user_path,
    make_visit,
    post_events_and_wait,
    send_request,
)
from tests.support.service import create_service, publish_events


@pytest.fixture
def trail_service(start_service):
    """An empty service with --no-score, which starts quickly."""
    return start_service(score=False)


def open_pages(pages, service):
    for page in pages:
        page.goto(service.url.replace("0.0.0.0", "127.0.0.1"))


def expect_text(pages, selector, text):
    for page in pages:
        expect(page.locator(selector)).to_contain_text(text)


def select_tile(label):
    return f'.tile:has(span:text-is("{label}"))'


def look_up_user(page, user):
    page.get_by_label("User id").fill(user)
    page.get_by_role("button", name="Look up").click()


def override_response(page, url_pattern, change_body):
    """Pass each real JSON response for `url_pattern` through `change_body`."""

    def handle_route(route):
        change_body(body := route.fetch().json())
        route.fulfill(json=body)

    page.route(url_pattern, handle_route)


def test_empty_service_shows_next_step_and_then_rejections(trail_service, pages):
    kafka = trail_service.settings.kafka
    open_pages(pages, trail_service)
    expect_text(pages, "#next-step", f"trailcast publish FILE --broker {kafka.broker} --prefix {kafka.prefix}")
    expect_text(pages, "#next-step", f"topic {kafka.prefix}events on {kafka.broker}")

    visit = make_visit("u", "cafe", id="v1", poi_categories=["Coffee Shop"])
    publish_events(trail_service, [visit, visit, {"user": "u", "poi": "p"}])
    assert (
        send_request(trail_service, "/v1/events", "POST", [visit, visit | {"poi": ""} | {"type": "visit"}]).status
        == 400
    )
    expect_text(
        pages, "#rejected", re.compile(rf"time is missingmissingtime{kafka.prefix}events, partition \d+, offset 2")
    )
    expect_text(pages, "#rejected", "poi is missingmissingpoiHTTP request, event 1")
    expect_text(pages, "#rejected-note", "The API has rejected 1 event")
    expect_text(pages, "#outcomes", re.compile(r"Applied1Duplicates1.*Rejected1(?!\d)"))
    for page in pages:
        expect(page.locator("#next-step")).to_be_hidden()
        look_up_user(page, "u")
    expect_text(pages, "#visits", "cafe Coffee Shop")
    expect_text(pages, "#user-summary", "No prediction: the service runs with --no-score")


def test_backlog_of_paused_worker_and_totals_after_restart(trail_service, pages):
    open_pages(pages, trail_service)
    [worker] = [child for child in psutil.Process(trail_service.process.pid).children() if "worker" in child.cmdline()]
    worker.suspend()
    try:
        visits = [make_visit(f"user-{index}", "cafe") for index in range(3282)]
        publish_events(trail_service, [*visits, b"not JSON"])
        expect_text(pages, select_tile("Backlog"), "3,282events: worker 3.28K")
        expect_text(pages, "#problems", "Worker: the process has exited or does not respond")
        expect_text(pages, select_tile("Events applied"), re.compile("applied0"))
    finally:
        worker.kill()
    expect_text(pages, select_tile("Events applied"), "3,282")
    expect_text(pages, select_tile("Backlog"), "no event is waiting")

    trail_service.stop()
    expect_text(pages, "#problems", "The service is not responding")
    for page in pages:
        look_up_user(page, "user-1")
    expect_text(pages, "#user-note", "No result for user user-1: the service is not responding.")

    trail_service.options["api_token"] = TOKEN
    trail_service.start()
    for page in pages:
        expect(page.get_by_label("API token")).to_be_visible()
        page.reload()
    expect_text(pages, select_tile("Events applied"), "3,282")
    expect_text(pages, "#outcomes", re.compile(r"Applied3,282.*Rejected1(?!\d)"))


def test_unreachable_kafka_is_reported_as_the_cause(pages, tmp_path):
    with socket.socket() as unreachable_broker:
        unreachable_broker.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unreachable_broker.getsockname()[1]}"
        instance = create_service(address, "unreachable.", tmp_path).start(wait=False)
        try:
            instance.wait_until(lambda: instance.get("/healthz")[0] == 200, "the server")
            open_pages(pages, instance)
            expect_text(pages, "#problems", f"no response from Kafka at {address}")
            expect_text(pages, select_tile("Backlog"), "–not available")
        finally:
            instance.kill()


def test_accuracy_states_count_time_and_model(service, pages):
    def serve_newer_model(status):
        status["metrics"]["accuracy_model_number"] = {"oldest": 0, "newest": 0}
        status["samples"][-1]["model"] = 4

    open_pages(pages, service)
    scope_pattern = r"The latest [1-9][\d,]* predictions, made by models? \d.*; last scored \d+ \w+ ago"
    expect_text(pages, "#accuracy-scope", re.compile(scope_pattern))
    expect_text(pages, "#timing", re.compile(r"Next visit\d\.\d{3}"))
    for page in pages:
        expect(page.locator("#roles .good")).to_have_count(4)
        for chart in ("accuracy", "throughput", "lag", "models"):
            expect(page.locator(f"#{chart} svg")).to_be_visible()
        override_response(page, "**/status.json", serve_newer_model)
    expect_text(pages, "#accuracy-scope", re.compile(r"model 0 \(untrained\).*Model 4 is now served, and none of its"))
    expect_text(pages, "#tiles", "Acc@1, model 0")


def test_predictions_have_reasons_times_and_separate_labels(service, pages):
    def stack_predictions(recommendation):
        first, *others = recommendation["pois"]
        for poi in others:
            poi |= {"lat": first["lat"], "lon": first["lon"], "score": 0.0002}

    open_pages(pages, service)
    for page in pages:
        override_response(page, "**/recommendations?*", stack_predictions)
        look_up_user(page, USER)
        expect(page.locator("#user-heading")).to_have_text(f"User {USER}")
        expect(page.locator("#user-summary")).to_contain_text(re.compile(r"Next visit: about \d+ \w+ .*80% interval"))
        expect(page.locator("#visits tbody tr")).to_have_count(10)
        expect(page.locator("#predictions .reasons").first).to_contain_text(re.compile(r"\d+ (time|visit)"))
        assert page.locator("#predictions td.numeric").all_inner_texts()[1:] == ["<0.1%"] * 9
        boxes = page.locator("#map .rank").evaluate_all(
            "all => all.map((label) => label.getBoundingClientRect().toJSON())"
        )
        assert len(boxes) == 10
        for first, second in itertools.combinations(boxes, 2):
            assert any(
                first[start] + first[size] <= second[start] or second[start] + second[size] <= first[start]
                for start, size in (("x", "width"), ("y", "height"))
            )


def test_slow_lookup_hides_previous_user_and_times_out(service, pages):
    for page in pages:
        page.clock.install()
        open_pages([page], service)
        look_up_user(page, USER)
        expect(page.locator("#user-heading")).to_have_text(f"User {USER}")
        page.route(f"**{build_user_path('slow')}**", lambda route: None)
        look_up_user(page, "slow")
        expect(page.locator("#user-note")).to_have_text("Loading user slow…")
        expect(page.locator("#user-view")).to_be_hidden()
        page.clock.fast_forward(21_000)
        expect(page.locator("#user-note")).to_have_text(
            "No result for user slow: the service did not respond within 20 s."
        )
        page.route(f"**{build_user_path('proxied')}**", lambda route: route.fulfill(status=502, body="<html>"))
        look_up_user(page, "proxied")
        expect(page.locator("#user-note")).to_contain_text("the service responded with status 502")
        look_up_user(page, "nobody")
        expect(page.locator("#user-note")).to_contain_text("no data is stored")


def test_lookup_requires_token_and_escapes_markup(site, pages):
    events = [make_visit(MARKUP, f"poi {MARKUP}", poi_categories=[f"category {MARKUP}"], lat=1, lon=2)]
    post_events_and_wait(site, events, **AUTH_HEADERS)
    open_pages(pages, site)
    for page in pages:
        look_up_user(page, MARKUP)
        expect(page.locator("#user-note")).to_contain_text("token is missing or invalid")
        page.get_by_label("API token").fill(TOKEN)
        look_up_user(page, MARKUP)
        for table in ("visits", "predictions"):
            expect(page.locator(f"#{table}")).to_contain_text(f"poi {MARKUP} category {MARKUP}")
