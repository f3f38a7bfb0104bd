"""The HTML report of a replay."""

from pathlib import Path
from typing import Any

from trailcast.ops.pages.page import render_page


def write_report(report: dict[str, Any], path: Path) -> None:
    """Write `report`, the content of `report.json`, to `path` as a self-contained HTML page."""
    path.write_text(render_page("report", "report.js", data=report), encoding="utf-8")
