"""Exceptions that commands report as a message, without a traceback."""


class TrailcastError(Exception):
    """A failure whose message names the cause and the fix. Commands exit with status 1."""


class UsageError(TrailcastError):
    """An invalid flag or setting. Commands exit with status 2."""


def check_format_version(source_name: str, actual_version: int, max_version: int) -> None:
    """Raise `TrailcastError` if a later release wrote the stored data that `source_name` describes."""
    if actual_version > max_version:
        raise TrailcastError(
            f"{source_name} is in format {actual_version}, and this release reads up to {max_version};"
            " upgrade Trailcast"
        )
