"""TLS, SASL authentication and ACLs, on a secured Kafka broker."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing

import faust
import psutil
import pytest
import trustme
from aiokafka import AIOKafkaConsumer, TopicPartition
from confluent_kafka.admin import NewTopic

from tests.support.federation import write_federation_files
from tests.support.secure_cluster import MECHANISMS, PASSWORD, SecureCluster, create_token
from tests.support.service import FAST_OPTIONS, read_records
from trailcast.errors import TrailcastError, UsageError
from trailcast.ops.broker import find_free_port
from trailcast.ops.cli import main
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import acls, topics
from trailcast.stream.kafka.client import connection, security
from trailcast.stream.kafka.client.errors import ConnectionRejectedError, UnreachableError
from trailcast.stream.kafka.client.oauth import TokenProvider
from trailcast.stream.kafka.stores.blob_store import BlobStore, BlobWriter
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.settings.kafka import load_hub_settings
from trailcast.stream.simulator import City, simulate_events


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SecureCluster(tmp_path_factory.mktemp("secure")).run() as secure_cluster:
        yield secure_cluster


@pytest.fixture
def run_cli(cluster, prefix, tmp_path, capsys):
    """A function that runs a command, as the administrator by default, and returns its exit status and output."""

    def run_command(*argv, **options):
        config = write_toml(tmp_path / "settings.toml", {"broker": cluster.address, "prefix": prefix} | options)
        capsys.readouterr()
        return main([*argv, "--config", config]), "".join(capsys.readouterr())

    return run_command


def write_toml(file, options):
    file.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items()))
    return str(file)


def list_requirements(run_cli, *argv, **options):
    return json.loads(run_cli("topics", "--json", *argv, **options)[1])


def create_topics(cluster, requirements):
    """Create topics from the output of `trailcast topics --json` alone, as an administrator would."""
    new_topics = [NewTopic(topic["name"], topic["partitions"], 1, config=topic["config"]) for topic in requirements]
    for future in cluster.admin.create_topics(new_topics).values():
        future.result()
    with connection.create_admin_client(build_settings({"broker": cluster.address}).kafka) as admin:
        admin.wait_for_topics([topic["name"] for topic in requirements], 60_000)


def build_acl(resource, name, *operations):
    return {"resource": resource, "name": name, "operations": operations}


@pytest.mark.parametrize("mechanism", [*MECHANISMS, "SCRAM without TLS"])
def test_each_client_library_authenticates(cluster, prefix, mechanism, tmp_path):
    if mechanism in MECHANISMS:
        options = cluster.build_options(mechanism)
    else:
        options = cluster.build_options("SCRAM-SHA-512") | {"broker": cluster.addresses["BARE"], "tls_ca": ""}
        options["sasl_plaintext"] = True
    settings, topic = build_settings(options).kafka, prefix + "notes"
    create_topics(cluster, [{"name": topic, "partitions": 1, "config": {}}])
    cluster.grant_acls("service", [build_acl("topic", topic, "Read", "Write")])
    with closing(connection.create_producer(settings)) as producer:
        producer.send(topic, b"kafka-python").get(60)

    async def write_with_faust_and_read():
        credentials = security.build_faust_credentials(settings)
        app = faust.App("a", broker=f"kafka://{settings.broker}", broker_credentials=credentials, datadir=tmp_path)
        await app.producer.start()
        await app.producer.send_and_wait(topic, None, b"faust", 0, None, None)
        await app.producer.stop()
        async with AIOKafkaConsumer(
            **connection.build_client_options(settings), auto_offset_reset="earliest"
        ) as consumer:
            consumer.assign([TopicPartition(topic, 0)])
            return [(await consumer.getone()).value for _ in range(2)]

    assert asyncio.run(write_with_faust_and_read()) == [b"kafka-python", b"faust"]


def test_system_cas_are_trusted_by_default(cluster, run_cli, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", cluster.ca_file)
    assert run_cli("topics", "--create", broker=cluster.addresses["TLS"], tls=True)[0] == 0


def test_clients_share_token_and_reread_token_file(cluster):
    for _ in range(2):
        connection.create_admin_client(build_settings(cluster.build_options("token endpoint", "cached")).kafka).close()
    assert cluster.endpoint.token_recipients.count("cached") == 1

    settings = build_settings(cluster.build_options("token file", "rotating")).kafka
    (file := cluster.directory / "rotating.token").write_text(create_token("rotating", lifetime_seconds=-2))
    with pytest.raises(ConnectionRejectedError, match="rejected the token"):
        connection.create_admin_client(settings)
    file.write_text(create_token("rotating"))
    connection.create_admin_client(settings).close()


def list_invalid_settings(cluster):
    """Return pairs of an expected error pattern and the invalid settings that cause it."""
    scram, tls, oauth = (cluster.build_options(mechanism) for mechanism in ("SCRAM-SHA-512", "TLS", "token endpoint"))
    untrusted = cluster.issue_certificate("untrusted", trustme.CA())
    return [
        ("rejected the user name or password of service", scram | {"sasl_password": "wrong-" + PASSWORD}),
        ("certificate that is not trusted .*check --tls-ca", scram | {"tls_ca": ""}),
        ("requires TLS; pass --tls", {"broker": tls["broker"]}),
        ("rejected the user name or password", cluster.build_options("PLAIN") | {"sasl_password": "wrong-" + PASSWORD}),
        ("Hostname mismatch", tls | {"broker": tls["broker"].replace("127.0.0.1", "localhost")}),
        ("does not support TLS", tls | {"broker": cluster.address}),
        ("does not support TLS.*--sasl-plaintext", scram | {"broker": cluster.addresses["BARE"]}),
        ("pass --sasl with one of OAUTHBEARER, PLAIN", tls | {"broker": scram["broker"]}),
        ("does not support SASL", scram | {"broker": tls["broker"]}),
        ("requires a client certificate", tls | {"broker": cluster.addresses["MUTUAL"]}),
        ("rejected the client certificate", cluster.build_options("mutual TLS") | untrusted),
        ("check --tls-key and --tls-key-password", cluster.build_options("mutual TLS") | {"tls_key_password": ""}),
        ("--tls-ca .*No such file", tls | {"tls_ca": str(cluster.directory / "none")}),
        (r"rejected the client service \(invalid_client\)", oauth | {"sasl_password": "wrong-" + PASSWORD}),
        ("token endpoint .* status 503", oauth | {"sasl_username": "unavailable"}),
        ("--oauth-token-file .*No such", cluster.build_options("token file") | {"oauth_token_file": "none"}),
    ]


def test_connection_failure_reports_cause(cluster, run_cli):
    for cause, options in list_invalid_settings(cluster):
        status, output = run_cli("topics", "--create", **options)
        assert status and re.search(cause, output), output
        assert PASSWORD not in output


def test_untrusted_token_endpoint_is_rejected(cluster):
    with pytest.raises(ConnectionRejectedError, match=r"certificate of the token endpoint .* is not trusted"):
        TokenProvider(build_settings(cluster.build_options("token endpoint") | {"tls_ca": ""}).kafka).token()


def test_each_command_reports_connection_failure_cause(cluster, run_cli, tmp_path):
    for cause, options in list_invalid_settings(cluster)[:3]:
        for command in (["publish", "-"], ["tail"], ["model", "list"]):
            status, output = run_cli(*command, **options)
            assert status == 1 and re.search(cause, output), output
        service = ServiceProcess(options | {"data_dir": tmp_path})
        command = [sys.executable, "-m", "trailcast.ops", "run", *service.flags]
        result = subprocess.run(command, env=service.environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == 1 and re.fullmatch(f"trailcast run: .*{cause}.*\n", result.stderr), result.stderr


def test_missing_topics_and_acls_are_reported(cluster, run_cli, prefix):
    requirements, options = list_requirements(run_cli), cluster.build_options("token file", "restricted")
    cluster.grant_acls("restricted", requirements["rights"])
    create_topics(cluster, [topic for topic in requirements["topics"] if topic["name"] != prefix + "trails"])
    status, output = run_cli("topics", "--create", **options)
    assert status == 1 and f"there is no topic {prefix}trails, and Kafka rejected its creation" in output
    assert f"there is no topic {prefix}trails" in run_cli("tail", "trails", **options)[1]

    create_topics(cluster, [topic for topic in requirements["topics"] if topic["name"] == prefix + "trails"])
    assert run_cli("topics", "--create", **options)[0] == 0
    status, output = run_cli("topics", "--create", "--retention", "3600", **options)
    assert status == 0 and f"{prefix}state could not be changed (the AlterConfigs ACL is required)" in output

    revoked_acls = [
        build_acl("topic", prefix + "events", "Write"),
        build_acl("topic", prefix + "state", "Write"),
        build_acl("topic", prefix + "models", "Read", "Write"),
        build_acl("group", prefix + "learner", "Read"),
        build_acl("transactional id", prefix + "aggregator", "Write"),
    ]
    cluster.revoke_acls("restricted", revoked_acls)
    status, output = run_cli("topics", "--create", **options)
    names = [str(acls.Acl(**denied)) for denied in revoked_acls]
    assert status == 1 and all(name in output for name in names[2:]) and names[1] in output and "packs" not in output
    assert f"does not allow Write on topic {prefix}events" in run_cli("publish", "-", **options)[1]
    assert f"does not allow Read on topic {prefix}models" in run_cli("model", "list", **options)[1]


def test_missing_optional_acls_only_warn(cluster, run_cli, prefix):
    assert run_cli("topics", "--create")[0] == 0
    requirements = list_requirements(run_cli, "--role=worker")["rights"]
    cluster.grant_acls(
        "minimal", [acl | {"operations": {*acl["operations"]} - {*acl["optional"]}} for acl in requirements]
    )
    status, output = run_cli("topics", "--create", "--role=worker", **cluster.build_options("token file", "minimal"))
    assert status == 0 and f"continuing without Write and DescribeConfigs on topic {prefix}events" in output


def test_later_authorization_error_names_missing_acl(cluster, run_cli, prefix):
    """For a transactional id, only Describe can be checked in advance."""
    settings = build_settings(cluster.build_options("token file", "late") | {"prefix": prefix}).kafka
    assert run_cli("topics", "--create")[0] == 0
    cluster.grant_acls("late", [build_acl("topic", prefix + name, "Read", "Write") for name in ("models", "updates")])
    cluster.grant_acls("late", [build_acl("transactional id", prefix + "operator", "Describe")])
    required_acls = topics.list_model_acls(settings, "rollback")
    with (
        pytest.raises(TrailcastError, match=f"Write on transactional id {prefix}operator"),
        acls.checked_access(settings, *required_acls),
        closing(BlobStore(settings, "updates")) as store,
    ):
        BlobWriter(store, "operator")

    with (
        pytest.raises(TrailcastError, match=f"does not allow Write on topic {prefix}updates"),
        acls.checked_access(settings, *required_acls),
        closing(connection.create_producer(settings)) as producer,
    ):
        cluster.revoke_acls("late", [build_acl("topic", prefix + "updates", "Write")])
        producer.send(prefix + "updates", b"", b"key").get(60)


def test_each_role_runs_with_only_its_listed_acls(cluster, run_cli, prefix, tmp_path):
    """Run the four roles of a site as separate principals, with a further principal for the hub."""
    hub = cluster.build_options("token file", "site") | {"prefix": f"hub-{prefix}"}
    site = {"site": "north", "hub": hub.pop("broker"), "hub_config": write_toml(tmp_path / "hub.toml", hub)}
    federation_options = write_federation_files(tmp_path, ["north", "south"])
    site |= federation_options["north"]
    hub_options = federation_options["hub"] | {"prefix": hub["prefix"]}
    hub_requirements = list_requirements(run_cli, "--role=aggregator", **hub_options)
    create_topics(cluster, list_requirements(run_cli)["topics"] + hub_requirements["topics"])
    cluster.grant_acls("operator", hub_requirements["rights"])
    cluster.grant_acls("site", list_requirements(run_cli, **site)["hub_rights"])
    logins = {
        "intake": ("PLAIN", "intake"),
        "worker": ("token endpoint", "worker"),
        "learner": ("mutual TLS", "learner"),
        "aggregator": ("SCRAM-SHA-512", "service"),
        "operator": ("token file", "operator"),
    }
    for role, (_, user) in logins.items():
        cluster.grant_acls(user, list_requirements(run_cli, "--role", role, **site)["rights"])
    operator = cluster.build_options(*logins.pop("operator"))
    events = list(itertools.chain.from_iterable(simulate_events(City(users=20, days=6, places=40))))
    events = [json.loads(encode_event(event)) for event in events if isinstance(event, Visit)]
    events = [event | {"user": f"private-{event['user']}", "lat": 12.345678, "lon": 76.543219} for event in events]
    (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    new_user_visit = events[-1] | {"user": "private-newcomer"}

    with ExitStack() as stack:
        hub_options |= FAST_OPTIONS | operator | {"data_dir": tmp_path / "hub"}
        hub_service = ServiceProcess(hub_options, ["aggregator"], tmp_path / "hub.log")
        stack.callback(hub_service.stop)
        hub_service.start(wait=False)
        services = {}
        for role, login in logins.items():
            options = (
                FAST_OPTIONS | cluster.build_options(*login) | site | {"prefix": prefix, "data_dir": tmp_path / role}
            )
            services[role] = ServiceProcess(options | {"session_timeout": 30}, [role], tmp_path / f"{role}.log")
            stack.callback(services[role].stop)
            services[role].start(wait=False)
        intake, worker, _, aggregator = services.values()
        assert run_cli("publish", str(tmp_path / "events.jsonl"), **operator)[0] == 0
        with closing(connection.create_producer(build_settings(operator).kafka)) as producer:
            producer.send(prefix + "events", json.dumps(new_user_visit | {"time": "never"}).encode()).get(60)
        for service in services.values():
            service.wait_until(service.is_ready, "readiness")
        headers = {"Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(intake.url + "/v1/events", json.dumps(new_user_visit).encode(), headers)
        )

        route = "/v1/users/private-newcomer/recommendations"
        intake.wait_until(
            lambda: (intake.get_json(route) or {}).get("after"), "the worker's recommendation, through intake"
        )
        assert "private-newcomer" in run_cli("tail", "--user=private-newcomer", "--limit=1", **operator)[1]
        aggregator.wait_until(lambda: aggregator.get_metric("trailcast_hub_up"), "the hub")
        worker.wait_until(lambda: worker.get_metric("trailcast_model_number", role="worker"), "a model")
        aggregator.wait_until(lambda: read_records(cluster.address, hub["prefix"] + "site.north"), "a join on the hub")
        status, output = run_cli("model", "rollback", "1", **operator)
        assert status == 0 and "with the weights of 1" in output, output
        assert run_cli("model", "export", "--out", str(tmp_path / "model"), **operator)[0] == 0

        exposed_text = [service.get("/metrics")[1].decode() for service in services.values()]
        for service in services.values():
            parent = psutil.Process(service.process.pid)
            exposed_text += [" ".join(process.cmdline()) for process in (parent, *parent.children())]
            exposed_text.append(repr(service.settings))
        for service in services.values():
            service.process.terminate()
    logs = "".join(service.log.read_text() for service in services.values())
    assert not re.search("Traceback|not allow|denied access|continuing without|starting it again", logs), logs
    for secret in (PASSWORD, create_token("any").split(".")[0], "private-", "12.3456", "76.5432"):
        assert secret not in logs + "".join(exposed_text)


def test_hub_settings_exclude_site_credentials(tmp_path):
    site = {"site": "a", "hub": "hub:1", "prefix": "p.", "tls_ca": "ca", "tls_cert": "mine"}
    site |= {"sasl": "PLAIN", "sasl_username": "me", "sasl_password": PASSWORD}
    plain = {"broker": "hub:1", "prefix": "p."}
    assert load_hub_settings(build_settings(site).kafka) == build_settings(plain | {"tls": True, "tls_ca": "ca"}).kafka

    hub_options = {"prefix": "hub.", "sasl": "PLAIN", "sasl_username": "a", "sasl_password": "other"}
    site["hub_config"] = write_toml(tmp_path / "hub.toml", hub_options)
    assert load_hub_settings(build_settings(site).kafka) == build_settings(plain | hub_options).kafka
    for invalid_options, message in [
        ({"sasl": "PLAIN"}, "needs --sasl-username"),
        ({"pasword": PASSWORD}, "unknown field"),
    ]:
        write_toml(tmp_path / "hub.toml", invalid_options)
        with pytest.raises(UsageError, match=message) as error:
            load_hub_settings(build_settings(site).kafka)
        assert PASSWORD not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sasl_password": PASSWORD}, "need --sasl"),
        ({"sasl": "PLAIN", "sasl_password": PASSWORD}, "needs --sasl-username"),
        ({"tls_key": "key"}, "need --tls-cert"),
        ({"sasl": "OAUTHBEARER"}, "either --oauth-url or"),
        ({"oauth_token_file": "token"}, "need --sasl OAUTHBEARER"),
        ({"sasl": "OAUTHBEARER", "oauth_token_file": "t", "sasl_plaintext": True, "tls": True}, "contradicts"),
        ({"sasl": "OAUTHBEARER", "oauth_url": "http://a", "sasl_username": "a", "sasl_password": "b"}, "https://"),
    ],
)
def test_inconsistent_security_settings_are_rejected(options, message):
    with pytest.raises(UsageError, match=message) as error:
        build_settings(options)
    assert PASSWORD not in str(error.value)


def test_unreachable_broker_is_not_reported_as_rejection(cluster, monkeypatch):
    monkeypatch.setitem(connection._COMMON_CLIENT_CONFIG, "bootstrap_timeout_ms", 200)
    with pytest.raises(UnreachableError, match="Kafka is unreachable") as failure:
        connection.create_admin_client(
            build_settings(cluster.build_options("PLAIN") | {"broker": f"127.0.0.1:{find_free_port()}"}).kafka
        )
    assert not isinstance(failure.value, ConnectionRejectedError)
