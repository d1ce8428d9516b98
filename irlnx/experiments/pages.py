"""Figures as PNG files, and `report.html`: one page that needs no other file."""

import base64
import html
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from irlnx.experiments.folder import header
from irlnx.experiments.signatures import Section
from irlnx.io.files import write_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .2em .7em; text-align: right }
img { width: 34em; max-width: 100%; vertical-align: top }
"""


def panels(
    path: Path, items: Mapping[str, Any], draw: Callable[..., Any], share_axes: bool = False
) -> None:
    """Write a PNG file with a panel for each of `items`, by `draw(item, title=name, ax=ax)`."""
    columns = len(items) if len(items) <= 4 else 3
    rows = math.ceil(len(items) / columns)
    canvas = Figure(figsize=(3.6 * columns, 3.2 * rows), layout="constrained")
    for number, (name, item) in enumerate(items.items(), 1):
        first = canvas.axes[0] if share_axes and canvas.axes else None
        ax = canvas.add_subplot(rows, columns, number, sharex=first, sharey=first)
        draw(item, title=name, ax=ax)
    canvas.savefig(path, dpi=110)


def figure(path: Path, draw: Callable[..., Any], inches: tuple[float, float], text: str) -> str:
    """Write what `draw(ax=ax)` draws as a PNG file, and return an `<img>` tag that embeds it.

    `inches` is the width and the height, and `text` the image's alternative text.
    """
    canvas = Figure(figsize=inches, layout="constrained")
    draw(ax=canvas.subplots())
    canvas.savefig(path, dpi=130)
    data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{html.escape(text)}" src="data:image/png;base64,{data}">'


def write(place: Path, title: str, parts: Iterable[str], config: Section) -> None:
    """Write `report.html` in the folder `place`, from `parts` of HTML and then `config`."""
    setup = header() | {"config": config.resolved()}
    lines = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>',
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1>",
        *parts,
        "<details><summary>Config and versions</summary>",
        f"<pre>{html.escape(json.dumps(setup, indent=2, ensure_ascii=False))}</pre>",
        "</details></html>",
    ]
    write_text(place / "report.html", "\n".join(lines))
