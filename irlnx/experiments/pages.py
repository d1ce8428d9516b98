"""`report.html`: one page that needs no other file."""

import base64
import html
import json
from collections.abc import Iterable
from pathlib import Path

from irlnx.experiments.folder import header
from irlnx.experiments.schema import Section
from irlnx.io.files import write_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .2em .7em; text-align: right }
img { width: 34em; max-width: 100%; vertical-align: top }
"""


def image(path: Path, text: str) -> str:
    """A PNG file, held inside the page."""
    data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{html.escape(text)}" src="data:image/png;base64,{data}">'


def write(place: Path, title: str, parts: Iterable[str], config: Section) -> None:
    """Write the page, from parts that are HTML already, with the config at its foot."""
    setup = header() | {"config": config.model_dump(mode="json", exclude_none=True)}
    lines = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>',
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1>",
        *parts,
        "<details><summary>Config and versions</summary>",
        f"<pre>{html.escape(json.dumps(setup, indent=2, ensure_ascii=False))}</pre>",
        "</details></html>",
    ]
    write_text(place / "report.html", "\n".join(lines))
