"""The manual's examples give what it shows, and its reference is complete."""

import ast
import inspect
import json
import re
import types

import pytest

import irlnx
from docs.tools import examples
from irlnx.estimation import diagnosis
from irlnx.results.posterior import NOT_MIXED
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "docs").glob("tutorials/*.ipynb"))


def name_of(path):
    return path.relative_to(ROOT).as_posix().removeprefix("docs/")


def text_of(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    return "\n".join("".join(x["source"]) for x in json.loads(path.read_text("utf-8"))["cells"])


@pytest.mark.parametrize("page", [x for x in PAGES if "```python" in text_of(x)], ids=name_of)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example, printed in examples.run(text_of(page)):
        assert examples.agree(example["output"] or "", printed), printed


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("k  0.79 ok, after 31 steps", True),
        ("k 0.81 ok, after 22 steps", False),
        ("k -0.78 ok, after 22 steps", False),
        ("k 0.78 unbounded, after 22 steps", False),
        ("k 0.78 0.78 ok, after 22 steps", False),
    ],
)
def test_outputs_may_differ_only_by_rounding(printed, same):
    assert examples.agree("k 0.78 ok, after 22 steps", printed) == same


def test_links_lead_somewhere():
    for page in [*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md"]:
        links = re.findall(r"\]\(([^):#]+\.\w+)[)#]", text_of(page))
        assert [x for x in links if not (page.parent / x).exists()] == [], page


def test_figures_are_small_and_used_and_have_alternative_text():
    shown = re.findall(r"!\[([^]]*)\]\([^)]*?([\w-]+\.png)\)", "".join(map(text_of, PAGES)))
    files = list((ROOT / "docs/figures").iterdir())
    assert {name for _, name in shown} == {x.name for x in files}
    assert all(len(alt) > 30 for alt, _ in shown)
    assert max(x.stat().st_size for x in files) < 80_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_tutorials_are_stored_with_their_outputs_and_a_figure(path):
    cells = [x for x in json.loads(path.read_text("utf-8"))["cells"] if x["cell_type"] == "code"]
    assert [x["execution_count"] for x in cells] == list(range(1, len(cells) + 1))
    drawing = [x for x in cells if any("image/png" in y.get("data", ()) for y in x["outputs"])]
    assert drawing and all(len(x["metadata"]["alt"]) > 30 for x in drawing)


def public_verbs(module):
    """Yield each public function, and each public method that users call and do not override."""
    hooks = {"weight", "log_weight", "ratio", "tail_rate", "update", "post", "equivalent"}
    hooks |= {"unknowns", "bind", "log_probability", "reset", "step", "observe", "available"}
    hooks |= {"memories", "start", "terminal", "reward"}
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, types.ModuleType):
            yield from public_verbs(value)
        elif inspect.isclass(value):
            for name, member in inspect.getmembers(value, inspect.isroutine):
                is_ours = getattr(member, "__module__", None) and "irlnx" in member.__module__
                if is_ours and not name.startswith("_") and name not in hooks:
                    yield member
        elif callable(value):
            yield value


def test_every_public_verb_documents_each_argument_and_has_an_example():
    faults = set()
    for verb in public_verbs(irlnx):
        text = inspect.getdoc(verb)
        if ">>> " not in text:
            faults.add(f"{verb.__qualname__} has no example")
        for name in inspect.signature(verb).parameters.keys() - {"self"}:
            if not re.search(rf"^    \**{name}:", text, re.MULTILINE):
                faults.add(f"{verb.__qualname__} does not describe {name}")
    assert sorted(faults) == []


def test_every_status_has_an_entry():
    named = {x for name, x in vars(diagnosis).items() if name.isupper() and isinstance(x, str)}
    entries = re.findall(r"^### `(.+)`", text_of(ROOT / "docs/reference/statuses.md"), re.MULTILINE)
    assert set(entries) == named | {"ok", "at bound", "unchecked", NOT_MIXED}


def test_the_entries_for_notes_quote_their_present_words():
    strings = [
        node.value
        for path in (ROOT / "irlnx").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    source = "\n".join(strings)
    page = " ".join(text_of(ROOT / "docs/reference/statuses.md").split())
    quoted = re.findall(r"\*\*(.+?)\.?\*\*", page)
    assert len(quoted) > 50
    assert [words for words in quoted if words not in source] == []
