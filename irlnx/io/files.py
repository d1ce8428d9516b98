"""JSON and CSV that other programs can open safely, written whole or not at all."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from irlnx.archives import atomic

_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")


def plain(value: Any) -> Any:
    """`value` in JSON's own types. JSON has no inf or NaN, so they become null."""
    text = json.dumps(value, default=lambda x: x.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8."""
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    """Write strict JSON."""
    write_text(path, json.dumps(plain(content), indent=indent, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defuse(cell: Any) -> Any:
        risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if risky else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(defuse) for name in text}).rename(columns=defuse)
    with atomic(path) as draft:
        safe.to_csv(draft, index=False)
