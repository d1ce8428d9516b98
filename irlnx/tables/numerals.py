"""Numbers that are written as text, with a decimal point or a decimal comma.

A number such as 1.200 is a decimal in one country and a thousand in another. It is read only if
its column, or else the rest of its file, shows which mark is the decimal one.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np

_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
"""Matches a number such as 1.200, whose one mark may be decimal or may separate thousands."""


_DECIMAL = re.compile(r"[+-]?[0-9]*(?P<mark>[.,])[0-9]+([eE][+-]?[0-9]+)?")
"""Matches a number with one decimal point or comma, and perhaps an exponent."""


_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}(?P<separator>[.,'\N{RIGHT SINGLE QUOTATION MARK}\s])[0-9]{3}"
    r"((?P=separator)[0-9]{3})*((?!(?P=separator))(?P<mark>[.,])[0-9]+)?"
)
"""Matches a number with a separator between thousands, and perhaps a different decimal mark."""

_OTHER_MARK = {".": ",", ",": "."}
"""For each decimal mark, the mark that then separates thousands."""


def is_ambiguous(text: str) -> bool:
    """Return whether `text` is a number whose one point or comma may be decimal or mark thousands.

    For example, `1.200` is 1.2 in an English file and 1200 in a German one.
    """
    return _AMBIGUOUS.fullmatch(text) is not None


def decimal_marks(texts: Iterable[str]) -> list[str]:
    """Return the decimal marks, "." or ",", that the cells `texts` show unambiguously.

    For example, "1,5" and "1.200.000" each show a decimal comma, and "1.200" shows nothing. The
    marks are in order of first appearance.
    """
    marks: dict[str, None] = {}
    for text in texts:
        if ("." not in text and "," not in text) or is_ambiguous(text):
            continue
        if number := _DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text):
            marks[number["mark"] or _OTHER_MARK[number["separator"]]] = None
    return list(marks)


def is_numeral(text: str) -> bool:
    """Return whether `text` is a number in digits, with any decimal mark or thousands separator."""
    whole = text.lstrip("+-").isdecimal()
    return whole or bool(_DECIMAL.fullmatch(text) or _GROUPED.fullmatch(text))


def is_plain_decimal(text: str) -> bool:
    """Return whether `text` is a number with exactly one point or comma, as in "1,5"."""
    return _DECIMAL.fullmatch(text) is not None


def assumed_mark(texts: Sequence[str], elsewhere: Sequence[str], delimiter: str) -> str | None:
    """Guess the decimal mark, "." or ",", of a column with ambiguous numbers such as 1.200.

    Return None if the rest of the file does not settle it.

    Args:
        texts: The column's cells.
        elsewhere: The decimal marks that the file's other columns show. They are weak evidence,
            since they may come from a list such as `1,3`.
        delimiter: The character that separates the file's cells.
    """
    # Thousands are mixed with smaller numbers that have no mark, as in 850 and 1.200.
    has_whole = any(text.lstrip("+-").isdecimal() and text != "0" for text in texts)
    if delimiter != ",":
        return elsewhere[0] if len(elsewhere) == 1 and not has_whole else None
    # Programs that split cells by commas nearly always write a decimal point. But one that pads 1.2
    # with zeros would have padded 850 too.
    is_padded = any(text.endswith("0") and is_ambiguous(text) for text in texts)
    return None if list(elsewhere) == [","] or (has_whole and is_padded) else "."


def parse(texts: Sequence[str], mark: str | None) -> np.ndarray:
    """Convert a column's cells `texts` to floats, with `mark` as decimal mark. NaN marks a failure.

    The other mark is taken to separate thousands only if some cell leaves no doubt, as 1.200,50
    does. If `mark` is None, a point is assumed, and ambiguous cells such as 1.200 give NaN.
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
    """Convert `text` to a float, with `mark` as its decimal mark and no thousands separator.

    Return NaN if it is not such a number.
    """
    if _OTHER_MARK[mark] in text or "_" in text:
        return np.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan
