"""Prints docs/settings.md from the declarations: `python -m trailcast.ops.settings_docs > docs/settings.md`."""

from itertools import groupby

from trailcast.ops import settings

INTRODUCTION = """\
# Settings

Each setting is a flag, an environment variable and a key of a TOML file, in that order of precedence.
Name the file with `--config` or `TRAILCAST_CONFIG`. In flags and variables, commas separate a list's items,
and `--no-NAME` turns a switch off.

| Flag | Variable | TOML |
|---|---|---|
| `--min-visitors 10` | `TRAILCAST_MIN_VISITORS=10` | `min_visitors = 10` |

`trailcast COMMAND --help` shows those that a command uses. Give secrets by variable or file: other users can see flags.
This page is made by `python -m trailcast.ops.settings_docs`.
"""


def render_settings_docs() -> str:
    lines = [INTRODUCTION]
    for group, members in groupby(settings.iter_settings(), lambda setting: setting.group):
        lines += [f"## {settings.get_group_title(group)}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        for setting in members:
            default = f"`{setting.shown_default}`" if setting.shown_default else ""
            meaning = f"{setting.meta.description}{setting.choices}".replace("|", "\\|")
            lines.append(f"| `{setting.name}` | {default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_settings_docs(), end="")
