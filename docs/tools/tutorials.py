"""A MkDocs hook that shows each notebook as a page, with the outputs that are stored in it."""

import base64
import re
from pathlib import PurePosixPath
from typing import Any

import nbformat
from mkdocs.structure.files import File


def on_files(files: Any, config: Any) -> Any:
    """Add a page and its figures beside each notebook, which stays on the site to download."""
    for notebook in [x for x in files if x.src_uri.endswith(".ipynb")]:
        path = PurePosixPath(notebook.src_uri)
        figures: dict[str, bytes] = {}
        cells = nbformat.read(notebook.abs_src_path, as_version=4).cells
        parts = [_markdown(cell, path.stem, figures) for cell in cells]
        parts.append(f'<a href="{path.name}" download>Download this page as a notebook.</a>')
        page = str(path.with_suffix(".md"))
        files.append(File.generated(config, page, content="\n\n".join(parts)))
        for name, image in figures.items():
            files.append(File.generated(config, str(path.with_name(name)), content=image))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links to notebooks at their pages."""
    return re.sub(r"(\]\([^)]+)\.ipynb\)", r"\1.md)", markdown)


def _markdown(cell: Any, stem: str, figures: dict[str, bytes]) -> str:
    """Return a cell and its outputs as Markdown. Its images are added to `figures`, by name."""
    if cell.cell_type == "markdown":
        return cell.source
    parts = [f"```python\n{cell.source}\n```"]
    for output in cell.outputs:
        if output.output_type == "stream":
            parts.append(f"```text\n{output.text.rstrip()}\n```")
        elif "image/png" in output.data:
            name = f"{stem}-{len(figures) + 1}.png"
            figures[name] = base64.b64decode(output.data["image/png"])
            parts.append(f"![{cell.metadata['alt']}]({name})")
        else:
            parts.append(f"```text\n{output.data['text/plain']}\n```")
    return "\n\n".join(parts)
