"""Writing text, JSON and CSV files that other programs can open safely.

Every write is atomic: the file is replaced whole, or not at all.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from irlnx.archives import atomic

_FORMULA = re.compile(r"[=+\-@\t\r]")
"""Matches the first character of a cell that a spreadsheet might run as a formula."""

_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")
"""Matches a plain decimal number, which is harmless even if it starts with a sign."""


def plain(value: Any) -> Any:
    """Return `value` converted to JSON's own types: dicts, lists, text, numbers, bools and None.

    Arrays and tuples become lists. JSON has no infinity or NaN, so those become None.
    """
    text = json.dumps(value, default=lambda x: x.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` in UTF-8, atomically replacing any file that is there."""
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    """Write `content` to `path` atomically as strict JSON, with null for infinity and NaN.

    Arrays are written as lists. An `indent` of None puts everything on one line.
    """
    write_text(path, json.dumps(plain(content), indent=indent, ensure_ascii=False) + "\n")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` atomically as CSV, without its index.

    A cell or column name that a spreadsheet would run as a formula gets a leading apostrophe.
    """

    def defuse(cell: Any) -> Any:
        """Put an apostrophe before `cell` if a spreadsheet would run it as a formula."""
        risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if risky else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: text[name].map(defuse) for name in text}).rename(columns=defuse)
    with atomic(path) as draft:
        safe.to_csv(draft, index=False)
