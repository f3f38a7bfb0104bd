"""A Kafka broker with ACLs and one listener per security protocol, and an OAuth token endpoint, on loopback."""

import base64
import json
import ssl
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import trustme
from confluent_kafka.admin import AclBinding, AclBindingFilter, AdminClient, ResourceType
from cryptography.hazmat.primitives import serialization

from trailcast.ops.broker import LocalBroker, find_free_port

PASSWORD = "s3cret-of-the-service"
MECHANISMS = ("TLS", "mutual TLS", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "token endpoint", "token file")
_PROTOCOLS = {"PLAINTEXT": "PLAINTEXT", "TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "BARE": "SASL_PLAINTEXT"}
_PACKAGE = "org.apache.kafka.common.security"


def create_token(user, lifetime_seconds=3600):
    """Return an unsigned JWT, which Kafka's built-in validator accepts."""
    parts = ({"alg": "none"}, {"sub": user, "iat": int(time.time()) - 5, "exp": int(time.time()) + lifetime_seconds})
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


class TokenEndpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        user, password = base64.b64decode(self.headers["Authorization"].split()[1]).decode().split(":")
        status, response = 401, {"error": "invalid_client", "error_description": f"{password} is not the secret"}
        if user == "unavailable":
            status, response = 503, {}
        elif password == PASSWORD and b"grant_type=client_credentials" in body:
            status, response = 200, {"access_token": create_token(user), "token_type": "Bearer", "expires_in": 3600}
            self.server.token_recipients.append(user)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


class SecureCluster:
    """The anonymous principal is the administrator. Other principals have only the ACLs from `grant_acls`."""

    def __init__(self, directory):
        self.directory, self.authority = directory, trustme.CA()
        self.addresses = {name: f"127.0.0.1:{find_free_port()}" for name in (*_PROTOCOLS, "CONTROLLER")}
        self.address, self.ca_file = self.addresses["PLAINTEXT"], str(directory / "ca.pem")
        self.authority.cert_pem.write_to_path(self.ca_file)
        self._server_certificate = self.authority.issue_cert("127.0.0.1")

    @contextmanager
    def run(self):
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name=service,password={PASSWORD}]" for bits in (256, 512)]
        port = int(self.address.split(":")[1])
        with (
            ThreadingHTTPServer(("127.0.0.1", 0), TokenEndpoint) as self.endpoint,
            LocalBroker(self.directory / "kafka", port, self._build_broker_config(), format_arguments=users),
        ):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._server_certificate.configure_cert(context)
            self.endpoint.socket = context.wrap_socket(self.endpoint.socket, server_side=True)
            self.endpoint.token_recipients = []
            Thread(target=self.endpoint.serve_forever, daemon=True).start()
            self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
            yield self
            del self.admin
            self.endpoint.shutdown()

    def build_options(self, mechanism, user="service"):
        """Return Trailcast's settings for authenticating with `mechanism`. The only SCRAM user is `service`."""
        options = {"broker": self.addresses["SASL"], "tls_ca": self.ca_file}
        credentials = {"sasl_username": user, "sasl_password": PASSWORD}
        match mechanism:
            case "TLS":
                return options | {"broker": self.addresses["TLS"]}
            case "mutual TLS":
                return options | {"broker": self.addresses["MUTUAL"]} | self.issue_certificate(user, self.authority)
            case "token endpoint":
                url = f"https://127.0.0.1:{self.endpoint.server_port}/token"
                return options | credentials | {"sasl": "OAUTHBEARER", "oauth_url": url}
            case "token file":
                (file := self.directory / f"{user}.token").write_text(create_token(user) + "\n")
                return options | {"sasl": "OAUTHBEARER", "oauth_token_file": str(file)}
        return options | credentials | {"sasl": mechanism}

    def issue_certificate(self, user, authority):
        leaf_certificate = authority.issue_cert("client.example", common_name=user)
        certificate, key = self.directory / f"{user}.pem", self.directory / f"{user}.key"
        leaf_certificate.cert_chain_pems[0].write_to_path(certificate)
        key.write_bytes(_encode_pkcs8(leaf_certificate, serialization.BestAvailableEncryption(PASSWORD.encode())))
        return {"tls_cert": str(certificate), "tls_key": str(key), "tls_key_password": PASSWORD}

    def grant_acls(self, user, acls):
        """`acls` are in the format of `trailcast topics --json`."""
        bindings = [AclBinding(*fields) for fields in _iterate_binding_fields(user, acls)]
        for future in self.admin.create_acls(bindings).values():
            future.result()
        self._wait_for_acls(lambda actual: set(bindings) <= actual)

    def revoke_acls(self, user, acls):
        for future in self.admin.delete_acls(
            [AclBindingFilter(*fields) for fields in _iterate_binding_fields(user, acls)]
        ).values():
            future.result()
        self._wait_for_acls(
            lambda actual: not actual & {AclBinding(*fields) for fields in _iterate_binding_fields(user, acls)}
        )

    def _wait_for_acls(self, condition):
        any_acl = AclBindingFilter("any", None, "any", None, None, "any", "any")
        while not condition(set(self.admin.describe_acls(any_acl).result())):
            time.sleep(0.05)

    def _build_broker_config(self):
        keystore_path = self.directory / "broker.pem"
        keystore_path.write_bytes(
            _encode_pkcs8(self._server_certificate, serialization.NoEncryption())
            + self._server_certificate.cert_chain_pems[0].bytes()
        )
        scram = f"{_PACKAGE}.scram.ScramLoginModule required;"
        return {
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, _PROTOCOLS.items())) + ",CONTROLLER:PLAINTEXT",
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "num.network.threads": 1,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore_path,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca_file,
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/",
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.sasl.plain.sasl.jaas.config": (
                f'{_PACKAGE}.plain.PlainLoginModule required user_service="{PASSWORD}" user_intake="{PASSWORD}";'
            ),
            "listener.name.sasl.oauthbearer.sasl.jaas.config": (
                f'{_PACKAGE}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
            ),
            "listener.name.bare.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.bare.scram-sha-512.sasl.jaas.config": scram,
        }


def _encode_pkcs8(leaf_certificate, encryption):
    key = serialization.load_pem_private_key(leaf_certificate.private_key_pem.bytes(), None)
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


def _iterate_binding_fields(user, acls):
    for acl in acls:
        resource_type = ResourceType[acl["resource"].upper().replace(" ", "_")]
        for operation in acl["operations"]:
            pattern = "prefixed" if acl.get("prefixed") else "literal"
            yield (
                resource_type,
                acl["name"],
                pattern,
                f"User:{user}",
                "*",
                operation.replace("Configs", "_configs"),
                "allow",
            )
