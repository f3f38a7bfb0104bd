"""Detection of missing ACLs, and error messages that name them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import aiokafka.errors
from kafka import KafkaAdminClient
from kafka.errors import (
    AuthorizationError,
    InvalidTopicError,
    KafkaError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
)

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.errors import UnreachableError
from trailcast.stream.settings.kafka import KafkaSettings

log = logging.getLogger(__name__)
_AUTHORIZATION_ERRORS = (
    AuthorizationError,
    aiokafka.errors.TopicAuthorizationFailedError,
    aiokafka.errors.GroupAuthorizationFailedError,
)


class Acl(NamedTuple):
    """The operations needed on one resource. The field names are the keys in `trailcast topics --json`.

    Attributes:
        resource: "topic", "group" or "transactional id".
        prefixed: Whether `name` is a prefix pattern.
        optional: The subset of `operations` that the service can run without.
    """

    resource: str
    name: str
    operations: tuple[str, ...]
    prefixed: bool = False
    optional: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{' and '.join(self.operations)} on {self.resource} {self.name}{'*' * self.prefixed}"


def require_access(settings: KafkaSettings, acls: Sequence[Acl]) -> None:
    """Raise `TrailcastError` unless the topics in `acls` exist and the required operations are allowed."""
    with connection.create_admin_client(settings) as admin:
        if missing_topics := find_missing_topics(admin, _list_topic_names(acls)):
            raise TrailcastError(
                f"there is no topic {', '.join(missing_topics)}; start `trailcast run`, or check --broker and --prefix"
            )
        check_acls(admin, acls)


def find_missing_topics(admin: KafkaAdminClient, topic_names: list[str]) -> list[str]:
    """Return the topics known not to exist. Kafka does not reveal this for a topic that the client may not describe."""
    error_codes = (UnknownTopicOrPartitionError.errno, InvalidTopicError.errno)
    return sorted(topic["name"] for topic in admin.describe_topics(topic_names) if topic["error_code"] in error_codes)


def check_acls(admin: KafkaAdminClient, acls: Sequence[Acl]) -> None:
    """Raise one error that lists every required operation that Kafka reports as denied; warn of optional ones."""
    topic_descriptions = {topic["name"]: topic for topic in admin.describe_topics(_list_topic_names(acls))}
    missing_required, missing_optional = [], []
    for acl in acls:
        if acl.resource == "topic":
            denied_operations = _find_denied_topic_operations(acl, topic_descriptions[acl.name])
        else:
            denied_operations = _fetch_denied_operations(admin, acl)
        if required_operations := tuple(operation for operation in denied_operations if operation not in acl.optional):
            missing_required.append(str(acl._replace(operations=required_operations)))
        elif denied_operations:
            missing_optional.append(str(acl._replace(operations=denied_operations)))
    if missing_required:
        raise TrailcastError(
            f"Kafka does not allow {', '.join(missing_required)}; `trailcast topics` lists the required ACLs"
        )
    if missing_optional:
        log.warning(
            "continuing without %s. DescribeConfigs is needed to validate a topic, Write for events sent over HTTP, "
            "and the others for the status page",
            ", ".join(missing_optional),
        )


@contextmanager
def explain_authorization_errors(settings: KafkaSettings, acls: Sequence[Acl]) -> Iterator[None]:
    """Replace Kafka's authorization errors, which omit the operation, with errors that name the missing ACL."""
    try:
        yield
    except Exception as error:
        if not (authorization_error := _find_authorization_error(error)):
            raise
        with suppress(KafkaError, UnreachableError):
            require_access(settings, acls)
        resource_type = type(authorization_error).__name__.partition("Authorization")[0].lower()
        related_acls = [str(acl) for acl in acls if acl.resource.replace(" ", "") == resource_type]
        raise TrailcastError(
            f"Kafka denied access ({authorization_error}); check {', '.join(related_acls) or 'the ACLs'}"
        ) from None


@contextmanager
def checked_access(settings: KafkaSettings, *acls: Acl) -> Iterator[None]:
    """Check `acls` on entry, and explain any authorization error that the block raises."""
    require_access(settings, acls)
    with explain_authorization_errors(settings, acls):
        yield


def _list_topic_names(acls: Sequence[Acl]) -> list[str]:
    return [acl.name for acl in acls if acl.resource == "topic"]


def _find_authorization_error(error: BaseException) -> BaseException | None:
    """Search `error` and its direct causes: a failed producer raises other errors that wrap the original one."""
    causes = (error, error.__cause__, error.__context__, *error.args)
    return next((cause for cause in causes if isinstance(cause, _AUTHORIZATION_ERRORS)), None)


def _find_denied_topic_operations(acl: Acl, description: dict[str, Any]) -> tuple[str, ...]:
    if description["error_code"] == TopicAuthorizationFailedError.errno:
        return acl.operations
    return _exclude_authorized(acl, None if description["error_code"] else description.get("authorized_operations"))


def _fetch_denied_operations(admin: KafkaAdminClient, acl: Acl) -> tuple[str, ...]:
    """Check a group or a transactional id.

    Kafka lists the authorized operations only for an existing group. Otherwise it reports only a complete denial.
    """
    try:
        if acl.resource == "group":
            return _exclude_authorized(acl, admin.describe_groups([acl.name])[acl.name].get("authorized_operations"))
        admin.describe_transactions([acl.name + "0" * acl.prefixed])
    except AuthorizationError:
        return acl.operations
    except KafkaError:  # The resource has never been used, or its coordinator is unavailable.
        pass
    return ()


def _exclude_authorized(acl: Acl, authorized_operations: list[str] | None) -> tuple[str, ...]:
    """Return the operations of `acl` that are not authorized; none if Kafka did not list the authorized ones."""
    authorized = {operation.replace("_", "") for operation in authorized_operations or ()}
    return tuple(operation for operation in acl.operations if authorized and operation.upper() not in authorized)
