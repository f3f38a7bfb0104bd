"""A broker like a managed service's: behind a slow network, and with a policy that refuses some topic settings."""

import random
import subprocess
from contextlib import closing

import pytest

from tests.support.http import require_program
from tests.support.tcp_proxy import TcpProxy
from trailcast.ops.broker import LocalBroker, find_free_port, java
from trailcast.ops.cli import main
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.stores import blob_store
from trailcast.stream.kafka.stores.blob_store import Blob, BlobStore, BlobWriteError, BlobWriter

# The limits that Confluent Cloud and MSK Express document. The message does not name the setting.
POLICY_SOURCE = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

public class ManagedPolicy implements CreateTopicPolicy {
    public void configure(Map<String, ?> configs) {}
    public void close() {}

    public void validate(RequestMetadata request) {
        Map<String, String> config = request.configs();
        boolean isRefused = isBelow(config, "segment.bytes", 50L << 20) || isBelow(config, "segment.ms", 14_400_000);
        if (request.topic().startsWith("express.")) {
            isRefused |= isBelow(config, "max.compaction.lag.ms", 604_800_000);
            isRefused |= config.containsKey("min.insync.replicas");
        }
        if (isRefused) throw new PolicyViolationException("not allowed");
    }

    private static boolean isBelow(Map<String, String> config, String key, long minimum) {
        return config.containsKey(key) && Long.parseLong(config.get(key)) < minimum;
    }
}
"""


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """The proxy through which every client reaches the broker."""
    require_program("javac")
    directory, port, command = tmp_path_factory.mktemp("remote"), find_free_port(), java.build_java_command()
    (source := directory / "ManagedPolicy.java").write_text(POLICY_SOURCE)
    compiler = [command[0], "-m", "jdk.compiler/com.sun.tools.javac.Main"]
    subprocess.run([*compiler, "-proc:none", "-cp", command[-1], source], check=True)
    command[-1] += f":{directory}"
    with closing(TcpProxy(port)) as tcp_proxy, pytest.MonkeyPatch.context() as patch:
        patch.setattr(java, "build_java_command", lambda: command)
        config = {
            "advertised.listeners": f"PLAINTEXT://127.0.0.1:{tcp_proxy.port}",
            "create.topic.policy.class.name": "ManagedPolicy",
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 100,
        }
        with LocalBroker(directory / "kafka", port, config):
            yield tcp_proxy


def test_default_topics_are_within_segment_limits(proxy):
    assert main(["topics", "--create", f"--broker=127.0.0.1:{proxy.port}", "--prefix=cloud."]) == 0


def test_rejected_topic_settings_are_named_and_can_be_replaced(proxy, capsys):
    command = ["topics", "--create", f"--broker=127.0.0.1:{proxy.port}", "--prefix=express."]
    assert main(command) == 1
    expected = "refuses max.compaction.lag.ms=172800000, min.insync.replicas=1; pass --topic-config"
    assert expected in capsys.readouterr().err
    command.append("--topic-config=max.compaction.lag.ms=604800000,min.insync.replicas=")
    assert (main(command), main(command), capsys.readouterr().err) == (0, 0, "")


def test_aborted_blob_write_raises_and_a_new_writer_repeats_it(proxy, monkeypatch):
    settings = build_settings({"broker": f"127.0.0.1:{proxy.port}", "prefix": "slow."})
    topics.ensure_topics(settings, ["aggregator"])
    blobs = {"model": Blob("metadata", random.Random(0).randbytes(4_000_000))}
    with closing(BlobStore(settings.kafka, "models")) as store:
        monkeypatch.setattr(proxy, "bytes_per_second", 2_000_000)
        with monkeypatch.context() as patch:
            patch.setattr(blob_store, "_TRANSACTION_TIMEOUT_MS", 500)
            with closing(BlobWriter(store, "aggregator")) as writer, pytest.raises(BlobWriteError):
                writer.write_blobs(blobs)
        with closing(BlobWriter(store, "aggregator")) as writer:
            assert store.manifests == {}
            writer.write_blobs(blobs)
        assert store.read_blob("model") == blobs["model"].data


def test_topics_without_ids_are_accepted():
    class AdminWithoutTopicIds:
        def describe_topics(self, names):
            return [{"name": name, "error_code": 0} for name in names]

    assert topics.fetch_topic_ids(AdminWithoutTopicIds(), ["events"]) == {"events": "None"}
