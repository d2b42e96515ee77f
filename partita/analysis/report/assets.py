"""The report's style and script. They hold no data, so a Content-Security-Policy can name them by their hashes."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

_STYLES = ("theme.css", "report.css", "charts.css", "print.css")
_SCRIPTS = ("shared.js", "timeline.js", "graph.js", "sheets.js", "nodes.js", "framed.js", "main.js")


def theme() -> str:
    """The colours and controls that the server's web page shares with the report."""
    return _joined("styles", _STYLES[:1])


def style() -> str:
    return _joined("styles", _STYLES)


def script() -> str:
    return _joined("scripts", _SCRIPTS)


def policy(*also_from: str) -> str:
    """A Content-Security-Policy that allows the report's style and script, and nothing else but `also_from`."""
    sources = {
        "default-src": also_from or ["'none'"],
        "style-src": [*also_from, _hashed(style())],
        "script-src": [*also_from, _hashed(script())],
        "img-src": [*also_from, "data:"],
        "base-uri": ["'none'"],
        "form-action": ["'none'"],
    }
    return "; ".join(" ".join([directive, *allowed]) for directive, allowed in sources.items())


@cache
def _joined(folder: str, names: tuple[str, ...]) -> str:
    return "\n".join((files(__package__) / folder / name).read_text(encoding="utf-8") for name in names)


def _hashed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
