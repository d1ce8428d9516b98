"""Numbers that are written as text, with a decimal point or a decimal comma.

A number such as 1.200 is a decimal in one country and a thousand in another. It is read only if
its column, or else the rest of its file, shows which mark is the decimal one.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")

_DECIMAL = re.compile(r"[+-]?[0-9]*(?P<mark>[.,])[0-9]+([eE][+-]?[0-9]+)?")

_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<separator>[.,'\N{RIGHT SINGLE QUOTATION MARK}\s])[0-9]{3}"
    r"((?P=separator)[0-9]{3})*((?!(?P=separator))(?P<mark>[.,])[0-9]+)?"
)
"""A number with a separator between its thousands, and perhaps a decimal mark of another kind."""

_OTHER_MARK = {".": ",", ",": "."}


def is_ambiguous(text: str) -> bool:
    """Say whether this could be a decimal as well as a number of thousands."""
    return _AMBIGUOUS.fullmatch(text) is not None


def decimal_marks(texts: Iterable[str]) -> list[str]:
    """Return the marks that some of these cells prove to be decimal, the earliest first."""
    marks: dict[str, None] = {}
    for text in texts:
        if ("." not in text and "," not in text) or is_ambiguous(text):
            continue
        if number := _DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text):
            marks[number["mark"] or _OTHER_MARK[number["separator"]]] = None
    return list(marks)


def look_like_thousands(texts: Sequence[str]) -> bool:
    """Say whether a column has cells like both 850 and 1.200.

    A program that pads 1.2 with zeros would have padded 850 too.
    """
    padded = any(text.endswith("0") and is_ambiguous(text) for text in texts)
    return padded and any(text.isdigit() and text != "0" for text in texts)


def parse(texts: Sequence[str], mark: str | None) -> np.ndarray:
    """Return the number in each of a column's cells under this decimal mark, or NaN if none.

    The other mark separates thousands only if some cell leaves no doubt, as 1.200,50 does. If the
    mark is not known, no ambiguous cell is read.
    """
    if mark is None:
        return np.where(list(map(is_ambiguous, texts)), np.nan, parse(texts, "."))
    values = np.array([_plain(text, mark) for text in texts], np.float64)
    grouped = {}
    for i in np.flatnonzero(np.isnan(values)).tolist():
        number = _GROUPED.fullmatch(texts[i])
        if number and number["separator"] != mark and number["mark"] in (None, mark):
            grouped[i] = _plain(texts[i].replace(number["separator"], ""), mark)
    if not all(is_ambiguous(texts[i]) for i in grouped):
        values[list(grouped)] = list(grouped.values())
    return values


def _plain(text: str, mark: str) -> float:
    if _OTHER_MARK[mark] in text or "_" in text:
        return np.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan
