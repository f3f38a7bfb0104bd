"""Inlines a page's markup, stylesheet, scripts and data into one HTML document."""

import base64
import hashlib
import json
from importlib.resources import files

_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Trailcast {name}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
{body}<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render_page(name: str, *scripts: str, data: object = None) -> str:
    """Render `name`.html with `scripts`, which read `data` and insert it only as text nodes.

    The Content Security Policy blocks every other script.
    """
    style = _read_asset("page.css")
    script = "\n".join(['"use strict";', *map(_read_asset, ["draw.js", *scripts])])
    policy = (
        f"default-src 'none'; script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    text = json.dumps(data, allow_nan=False, default=str).replace("<", "\\u003c")
    return _PAGE_TEMPLATE.format(
        name=name, policy=policy, style=style, body=_read_asset(f"{name}.html"), data=text, script=script
    )


def _read_asset(name: str) -> str:
    return files("trailcast.ops.pages").joinpath(name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
