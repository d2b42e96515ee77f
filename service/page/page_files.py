"""The page's HTML, and the files that it loads."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from jinja2 import Template

from partita.analysis.report.assets import theme

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def index_html(needs_token: bool) -> str:
    source = (files(__package__) / "index.html").read_text(encoding="utf-8")
    html: str = Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(needs_token=needs_token)
    return html


@cache
def static_files() -> dict[str, tuple[bytes, str]]:
    """Each one's content and media type, by name."""
    found = {"theme.css": (theme().encode(), _MEDIA_TYPES[".css"])}
    for file in (files(__package__) / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            found[file.name] = (file.read_bytes(), media_type)
    return found
