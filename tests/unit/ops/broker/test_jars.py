"""Fetching pinned jars, from a Maven mirror on loopback."""

import base64
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from trailcast.ops.broker import JarsUnavailableError, jars

CONTENT = b"a jar" * 10_000
JAR = jars.Jar(hashlib.sha256(CONTENT).hexdigest(), "org.example", "thing", "1.0")
REPOSITORY_PATH = "org/example/thing/1.0/thing-1.0.jar"


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        is_authorized = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:s3cret/@").decode()
        body = is_authorized and self.path == f"/maven/{REPOSITORY_PATH}" and self.server.content
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(CONTENT) if body else 0))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.request_count, server.content = 0, CONTENT
        (tmp_path / ".m2").mkdir()
        (tmp_path / ".m2" / "settings.xml").write_text(f"""
            <settings xmlns="urn:maven:settings">
              <localRepository>${{user.home}}/repository</localRepository>
              <servers><server><id>ours</id><username>me</username><password>${{env.SECRET}}</password></server></servers>
              <mirrors>
                <mirror><id>a</id><mirrorOf>*,!central</mirrorOf><url>http://127.0.0.1:{server.server_port}/a</url></mirror>
                <mirror><id>ours</id><mirrorOf>*</mirrorOf><url>http://127.0.0.1:{server.server_port}/maven/</url></mirror>
              </mirrors>
            </settings>""")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("SECRET", "s3cret/@")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_concurrent_fetches_populate_cache(mirror):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: jars.fetch_jars([JAR])[0].read_bytes(), range(4))) == {CONTENT}
    mirror.request_count = 0
    [path] = jars.fetch_jars([JAR])
    assert (mirror.request_count, list(path.parent.iterdir())) == (0, [path])


def test_corrupt_jar_is_fetched_again(mirror):
    jars.fetch_jars([JAR])[0].write_bytes(b"corrupt")
    assert jars.fetch_jars([JAR])[0].read_bytes() == CONTENT


def test_local_repository_takes_precedence(mirror, tmp_path):
    local_path = tmp_path / "repository" / REPOSITORY_PATH
    local_path.parent.mkdir(parents=True)
    local_path.write_bytes(CONTENT)
    assert (jars.fetch_jars([JAR])[0].read_bytes(), mirror.request_count, local_path.exists()) == (CONTENT, 0, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [(CONTENT.upper(), "pinned SHA-256"), (CONTENT[:100], "failed"), (None, "is not available from")],
    ids=["altered", "truncated", "absent"],
)
def test_failed_download_raises_and_leaves_no_file(mirror, tmp_path, content, message):
    mirror.content = content
    with pytest.raises(JarsUnavailableError, match=message) as error:
        jars.fetch_jars([JAR])
    assert "s3cret" not in str(error.value)
    assert not list(tmp_path.rglob("*.jar"))
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_offline_mode_sends_no_request(mirror, tmp_path):
    maven_settings = tmp_path / ".m2" / "settings.xml"
    maven_settings.write_text(maven_settings.read_text().replace("<mirrors>", "<offline>true</offline><mirrors>"))
    with pytest.raises(JarsUnavailableError, match="offline mode"):
        jars.fetch_jars([JAR])
    assert mirror.request_count == 0
