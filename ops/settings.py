"""Settings from flags, `TRAILCAST_*` environment variables and a TOML file, in that order of precedence."""

import argparse
import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from trailcast.errors import UsageError
from trailcast.stream.settings import Settings


class Setting(NamedTuple):
    """The declaration of one setting. `group` is a field of `Settings`, and `type` is an `Annotated` type."""

    group: str
    name: str
    type: Any
    default: Any
    meta: msgspec.Meta

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def environment_variable(self) -> str:
        return "TRAILCAST_" + self.name.upper()

    @property
    def is_secret(self) -> bool:
        return bool(self.meta.extra and self.meta.extra.get("secret"))

    @property
    def default_text(self) -> str:
        return _format_value(self.default)

    @property
    def choices(self) -> tuple[str, ...]:
        """The non-empty values that a `Literal` type allows; empty for any other type."""
        value_type = get_args(self.type)[0]
        item_type = get_args(value_type)[0] if get_origin(value_type) is tuple else value_type
        return tuple(filter(None, get_args(item_type))) if get_origin(item_type) is Literal else ()

    @property
    def help_text(self) -> str:
        return f"{self.meta.description}" + (f" Choices: {', '.join(self.choices)}." if self.choices else "")

    def format_argument(self, value: Any) -> str:
        """Return the command-line argument that sets this setting to `value`."""
        if isinstance(value, bool):
            return self.flag if value else f"--no-{self.flag[2:]}"
        return f"{self.flag}={_format_value(value)}"

    def parse_value(self, value: Any) -> Any:
        """Convert and validate `value`. Any type may be given as a string, with commas between list items."""
        if get_origin(get_args(self.type)[0]) is tuple and isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        try:
            return msgspec.convert(value, self.type, strict=False, dec_hook=lambda value_type, text: value_type(text))
        except msgspec.ValidationError as error:
            raise UsageError(f"{self.flag}: {error}. {self.help_text}") from None


def iter_settings() -> Iterator[Setting]:
    """Yield every setting in declaration order."""
    for group in msgspec.structs.fields(Settings):
        for field in msgspec.structs.fields(group.type):
            yield Setting(
                group=group.name, name=field.name, type=field.type, default=field.default, meta=get_args(field.type)[1]
            )


def get_group_title(group: str) -> str:
    """Return the heading of `group` in help and documentation, which is its class's docstring."""
    return str(getattr(Settings(), group).__doc__)


def add_flags(parser: argparse.ArgumentParser, groups: Iterable[str]) -> None:
    """Add `--config` and a flag for each setting in `groups` to `parser`."""
    parser.add_argument("--config", type=Path, metavar="FILE", help="TOML file of settings (or TRAILCAST_CONFIG)")
    sections = {group: parser.add_argument_group(get_group_title(group)) for group in groups}
    for setting in iter_settings():
        if section := sections.get(setting.group):
            default_suffix = f" [{setting.default_text}]" if setting.default_text else ""
            options: dict[str, Any] = {"help": f"{setting.help_text}{default_suffix}".replace("%", "%%")}
            options |= {"action": argparse.BooleanOptionalAction} if type(setting.default) is bool else {"metavar": "X"}
            section.add_argument(setting.flag, **options)


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Build validated settings from `values`, keyed by setting name. Omitted settings take their defaults.

    >>> build_settings({"top": "20"}).recommendations.top
    20
    """
    declarations = {setting.name: setting for setting in iter_settings()}
    groups: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        if name not in declarations:
            matches = difflib.get_close_matches(name, declarations, 1)
            raise UsageError(f"unknown setting {name!r}" + (f"; did you mean {matches[0]!r}?" if matches else ""))
        groups.setdefault(declarations[name].group, {})[name] = declarations[name].parse_value(value)
    try:
        return Settings(**{group: type(getattr(Settings(), group))(**fields) for group, fields in groups.items()})
    except ValueError as error:
        raise UsageError(str(error)) from None


def flatten_settings(settings: Settings) -> dict[str, Any]:
    """Return every value by setting name: the inverse of `build_settings`."""
    return {setting.name: getattr(getattr(settings, setting.group), setting.name) for setting in iter_settings()}


def load_settings(args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> Settings:
    """Build the settings from `read_setting_values` and the defaults."""
    return build_settings(read_setting_values(args, environ))


def read_setting_values(args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Merge the flags in `args`, the variables in `environ` and the TOML file that either of them names."""
    config_path = args.config or environ.get("TRAILCAST_CONFIG")
    values = _read_toml(Path(config_path)) if config_path else {}
    for setting in iter_settings():
        if (flag_value := getattr(args, setting.name, None)) is not None:
            values[setting.name] = flag_value
        elif setting.environment_variable in environ:
            values[setting.name] = environ[setting.environment_variable]
    return values


def _format_value(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple | list) else str(value)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None
    return {name.lower().replace("-", "_"): value for name, value in table.items()}
