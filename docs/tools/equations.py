"""A MkDocs hook that typesets equations as MathML, so that the site needs no script or network.

Pages write them as GitHub and GitLab do: in a fence called `math`, or inline as $`x`$.
"""

import html
import re
from typing import Any

from latex2mathml.converter import convert


def on_config(config: Any) -> None:
    """Register the fence."""
    fence = {"name": "math", "class": "equation", "format": _displayed}
    config.mdx_configs["pymdownx.superfences"] = {"custom_fences": [fence]}


def _displayed(source: str, *_: Any, **__: Any) -> str:
    """Return the HTML of an equation that stands on a line of its own."""
    return f'<div class="equation">{convert(source, display="block")}</div>'


def on_page_content(content: str, **_: Any) -> str:
    """Typeset the inline equations, which Markdown has taken for code between dollar signs."""
    return re.sub(r"\$<code>(.+?)</code>\$", lambda x: convert(html.unescape(x[1])), content)
