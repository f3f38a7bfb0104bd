import socket
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.federation import write_federation_files
from tests.support.http import EVENTS, PUBLISHED_EVENT_COUNT, READ_TOKEN, TOKEN, require_program
from tests.support.service import create_service, publish_events
from trailcast.ops.broker import find_free_port

VIEWPORTS = {"desktop": {"width": 1280, "height": 900}, "phone": {"width": 375, "height": 700}}
FIND_CLIPPED_TABLES = """() => [...document.querySelectorAll("table")]
    .filter((table) => table.getBoundingClientRect().right > table.parentElement.getBoundingClientRect().right + 1)
    .map((table) => table.parentElement.id)"""


@pytest.fixture(scope="package")
def instances(broker, tmp_path_factory):
    """The `service` and `site` instances, started concurrently to save time."""
    with ExitStack() as stack:
        unreachable_hub = stack.enter_context(socket.socket())
        unreachable_hub.bind(("127.0.0.1", 0))
        options = {"site": "north", "hub": f"127.0.0.1:{unreachable_hub.getsockname()[1]}"}
        options |= {"http": f"0.0.0.0:{find_free_port()}", "api_token": TOKEN, "api_read_token": READ_TOKEN}
        options |= write_federation_files(tmp_path_factory.mktemp("federation"), ["north", "south"])["north"]
        roles = ("intake", "worker", "aggregator")
        services = {
            "service": create_service(broker.address, "operations.", tmp_path_factory.mktemp("service")),
            "site": create_service(broker.address, "north.", tmp_path_factory.mktemp("site"), roles, **options),
        }
        for instance in services.values():
            stack.callback(instance.start(wait=False).stop)
        yield services


@pytest.fixture(scope="package")
def service(instances):
    """All roles on loopback with no token, serving a model trained on a simulated city."""
    instance = instances["service"]
    instance.wait_until(instance.is_ready, "the service to be ready")
    publish_events(instance, EVENTS[:PUBLISHED_EVENT_COUNT])
    instance.wait_until(
        lambda: instance.get_metric("trailcast_events_total") == PUBLISHED_EVENT_COUNT, "the city to be applied"
    )
    instance.wait_until(lambda: instance.get_metric("trailcast_model_number", role="worker"), "a model")
    return instance


@pytest.fixture(scope="package")
def site(instances):
    """A federation site that listens on all interfaces with a token. Its hub is unreachable."""
    instance = instances["site"]
    instance.wait_until(instance.is_ready, "the site to be ready")
    return instance


@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium")
    browser_flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=browser_flags)


@pytest.fixture
def pages(browser, tmp_path):
    """A page for each viewport. Each must fit its width, log no script error and load no external resource.

    Their final screenshots are saved in `tmp_path`.
    """
    pages, errors, requests = [browser.new_page(viewport=size) for size in VIEWPORTS.values()], [], []
    for page in pages:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
    yield pages
    for page, (name, size) in zip(pages, VIEWPORTS.items(), strict=True):
        page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert not page.evaluate(FIND_CLIPPED_TABLES)
        assert not page.locator("img, #injected").count()
        assert not [word for word in ("NaN", "undefined", "null", "[object") if word in page.inner_text("body")]
        assert all(url.startswith(page.url) for url in requests)
        page.unroute_all(behavior="ignoreErrors")
        page.close()
    assert not errors
