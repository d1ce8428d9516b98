"""The examples in a Markdown page, and the outputs and figures that the page shows for them.

The `python` fences of a page run in order, in one namespace. A `text` fence straight after one is
what it prints, and an image straight after those is the figure that it draws. Code in a `py` fence
is not run.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib import pyplot
from PIL import Image

_EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n"
    r"(\n```text\n(?P<output>.*?)```\n)?"
    r"(\n!\[[^]]+\]\((?P<figure>[^)]+)\))?",
    re.DOTALL,
)

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")

DPI = 110


def run(page: str, namespace: dict | None = None) -> Iterator[tuple[re.Match, str]]:
    """Run each example in the text of a page. Yield its match and what it printed.

    Any figure that it drew stays open until the next example is asked for.
    """
    namespace = {"__name__": __name__} if namespace is None else namespace
    for example in _EXAMPLE.finditer(page):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], namespace)
        yield example, re.sub(r" +\n", "\n", printed.getvalue())
        pyplot.close("all")


def agree(shown: str, printed: str) -> bool:
    """Tell whether two outputs are the same, but for what differs between machines.

    That is the optimiser's count of steps, and numbers to within 1% or one in their last digit.
    """
    shown, printed = (re.sub(r"after \d+ steps", "", x) for x in (shown, printed))
    if _NUMBER.sub("0", shown).split() != _NUMBER.sub("0", printed).split():
        return False
    for one, other in zip(_NUMBER.findall(shown), _NUMBER.findall(printed), strict=True):
        last_digit = 10.0 ** -len(one.partition(".")[2]) if "." in one else 0.0
        if abs(float(one) - float(other)) > max(0.01 * abs(float(one)), 1.5 * last_digit):
            return False
    return True


def small_png(source: Path | io.BytesIO) -> bytes:
    """Return an image as a PNG with a palette, which is about a third of the size."""
    smaller = io.BytesIO()
    with Image.open(source) as image:
        palette = image.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE, kmeans=1)
        palette.save(smaller, "png", optimize=True)
    return smaller.getvalue()


def current_figure() -> bytes:
    """Return pyplot's current figure as a small PNG."""
    drawn = io.BytesIO()
    pyplot.savefig(drawn, dpi=DPI)
    return small_png(drawn)
