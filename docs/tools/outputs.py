"""Run pages and notebooks of the manual, and store their outputs and figures in them."""

import argparse
import base64
import contextlib
import io
import tempfile
from pathlib import Path

import nbclient
import nbformat

from docs.tools import examples


def refresh_page(path: Path) -> None:
    """Rewrite the outputs that a Markdown page shows, and the files of its examples' figures."""
    text = path.read_text("utf-8")
    parts, done = [], 0
    for example, printed in examples.run(text):
        if example["output"] is not None:
            parts += [text[done : example.start("output")], printed]
            done = example.end("output")
        if example["figure"] is not None:
            (path.parent / example["figure"]).write_bytes(examples.current_figure())
    path.write_text("".join([*parts, text[done:]]), "utf-8")


def run_notebook(path: Path) -> nbformat.NotebookNode:
    """Return a notebook with fresh outputs. Progress reports and warnings are left out."""
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
    notebook.metadata = metadata
    for cell in (x for x in notebook.cells if x.cell_type == "code"):
        cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
        for output in (x for x in cell.outputs if "image/png" in x.get("data", ())):
            image = examples.small_png(io.BytesIO(base64.b64decode(output.data["image/png"])))
            output.data["image/png"] = base64.b64encode(image).decode()
            output.data["text/plain"] = cell.metadata["alt"]
            output.metadata["image/png"] = {"alt": cell.metadata["alt"]}
    return notebook


def _printed(notebook: nbformat.NotebookNode) -> list[str]:
    """Return the text that each code cell shows, but for cells with the tag `varies`."""
    return [
        "".join(x.get("text") or x.data["text/plain"] for x in cell.outputs)
        for cell in notebook.cells
        if cell.cell_type == "code" and "varies" not in cell.metadata.get("tags", ())
    ]


def check_notebook(path: Path) -> None:
    """Run a notebook, and exit with an error if its text differs from the outputs stored in it."""
    stored, fresh = _printed(nbformat.read(path, as_version=4)), _printed(run_notebook(path))
    for shown, printed in zip(stored, fresh, strict=True):
        if not examples.agree(shown, printed):
            raise SystemExit(f"{path} shows\n{shown}\nbut gives\n{printed}\nRun `make outputs`.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m docs.tools.outputs", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--check", action="store_true", help="only compare notebooks' outputs")
    arguments = parser.parse_args()
    for path in [x.resolve() for x in arguments.paths]:
        print(path.name, flush=True)
        # Examples write files, which must not land in the repository.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            if arguments.check:
                check_notebook(path)
            elif path.suffix == ".ipynb":
                nbformat.write(run_notebook(path), path)
            else:
                refresh_page(path)


if __name__ == "__main__":
    main()
