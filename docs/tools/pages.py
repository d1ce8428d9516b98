"""A MkDocs hook that adds the README, the changelog and the API reference to the site."""

import re
import types
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

import irlnx

ROOT = Path(__file__).parents[2]

_SETUP = "The examples on this page use [a few shared names](index.md)."


def on_files(files: Any, config: Any) -> Any:
    """Add the pages that have no file of their own in docs/."""
    made = {"index.md": _from_root("README.md"), "changelog.md": _from_root("CHANGELOG.md")}
    members = [getattr(irlnx, name) for name in irlnx.__all__]
    for module in [irlnx, *(x for x in members if isinstance(x, types.ModuleType))]:
        made[f"reference/api/{module.__name__}.md"] = _entries(module)
    for path, content in made.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the manual's links to the changelog at its page on the site."""
    return markdown.replace("../CHANGELOG.md", "changelog.md")


def _from_root(name: str) -> str:
    """Return a page of the repository's root, with its links made relative to docs/."""
    text = (ROOT / name).read_text("utf-8")
    text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
    return re.sub(r"\[([^]]+)\]\(LICENSE\)", r"\1", text)


def _entries(module: types.ModuleType) -> str:
    """Return a page with mkdocstrings' directive for each public name of a module."""
    lines = [f"# {module.__name__}", _SETUP]
    members = {name: getattr(module, name) for name in module.__all__}
    # Functions come before classes, since most readers look for a verb.
    for name in sorted(members, key=lambda name: (name[0].isupper(), name)):
        value = members[name]
        if callable(value):
            options = f"heading: {module.__name__}.{name}, toc_label: {name}"
            lines.append(f"::: {value.__module__}.{value.__name__}\n    options: {{{options}}}")
    return "\n\n".join(lines)
