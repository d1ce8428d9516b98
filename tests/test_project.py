"""The layers stay in order."""

import ast
import re

from tests.conftest import ROOT


def test_imports_follow_the_layers():
    table = (
        (ROOT / "docs/development/design.md").read_text().split("## Layers")[1].split("\n## ")[0]
    )
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    level = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (ROOT / "irlnx").rglob("*.py"):
        own = path.relative_to(ROOT / "irlnx").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("irlnx")
                and own[0] != "_"
            ):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name == "_version" or level[name] <= level[own], f"{path} imports {name}"
