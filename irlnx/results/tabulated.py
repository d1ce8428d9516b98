"""Several fits side by side, as a paper prints them."""

import dataclasses
import html
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice, check_count
from irlnx.results import display
from irlnx.results.maximum import Maximum
from irlnx.results.result import FitResult
from irlnx.tables.labels import spelling

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line's end, a bracket or a star would be read as its option.
    "]": "{]}",
    "*": "{*}",
}

_NUMBER = re.compile(r"(\(?)(-?[0-9.,]+)(?:e([+-][0-9]+))?(\)?)")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ResultsTable:
    """Several fits' estimates as a table for a paper, which `side_by_side` returns.

    In every format, names are escaped so that they stay plain text.

    Attributes:
        estimates: Two rows of text for each parameter, its estimate and its standard error, and a
            column for each fit.
        statistics: The rows below those, from the log-likelihood on.
        notes: The lines below the table.
    """

    estimates: pd.DataFrame
    statistics: pd.DataFrame
    notes: tuple[str, ...]

    def _rows(self, text: Any, cell: Any = None) -> list[list[list[str]]]:
        """Return the rows of the header, the estimates and the statistics, as lists of cells.

        `text` escapes the names, and the numbers too unless `cell` is given for those.
        """

        def name(x: Any) -> str:
            """Return a row's or a column's label as escaped text on one line."""
            return text(" ".join(str(x).split()))

        body = (
            [[name(x), *map(cell or text, row)] for x, *row in part.itertuples(name=None)]
            for part in (self.estimates, self.statistics)
        )
        return [[["", *map(name, self.estimates.columns)]], *body]

    def to_latex(self) -> str:
        r"""Return the table as a LaTeX `tabular`, which needs the package booktabs.

        >>> print(irlnx.side_by_side({"fit": result}).to_latex().splitlines()[0])
        \begin{tabular}{lc}
        """
        head, *parts = (
            "".join(" & ".join(row) + " \\\\\n" for row in part)
            for part in self._rows(_latex, _latex_cell)
        )
        width = len(self.estimates.columns)
        notes = (
            f"\\multicolumn{{{width + 1}}}{{l}}{{\\footnotesize {_latex(x)}}} \\\\\n"
            for x in self.notes
        )
        body = "\\midrule\n".join([head, *parts])
        return (
            f"\\begin{{tabular}}{{l{'c' * width}}}\n\\toprule\n{body}\\bottomrule\n"
            f"{''.join(notes)}\\end{{tabular}}\n"
        )

    def to_markdown(self) -> str:
        """Return the table in Markdown, with pipes.

        >>> print(irlnx.side_by_side({"fit": result}).to_markdown().splitlines()[0])
        |  | fit |
        """
        (head,), estimates, statistics = self._rows(_markdown)
        rows = [head, [":--", *["--:"] * (len(head) - 1)], *estimates, *statistics]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([lines, *map(_markdown, self.notes)]) + "\n"

    def to_html(self) -> str:
        """Return the table as an HTML `<table>`, with the statistics as its foot.

        >>> irlnx.side_by_side({"fit": result}).to_html().startswith("<table")
        True
        """

        def row(cells: list[str], part: str) -> str:
            """Return one `<tr>` for the section `part`, with its first cell as a heading."""
            tag = "th" if part == "thead" else "td"
            rest = "".join(f"<{tag}>{x}</{tag}>" for x in cells[1:])
            return f'<tr><th style="text-align: left">{cells[0]}</th>{rest}</tr>\n'

        parts = (
            f"<{name}>\n{''.join(row(x, name) for x in rows)}</{name}>\n"
            for name, rows in zip(("thead", "tbody", "tfoot"), self._rows(html.escape), strict=True)
        )
        notes = "".join(f"<p>{html.escape(note)}</p>\n" for note in self.notes)
        return f"<table>\n{''.join(parts)}</table>\n{notes}"

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return "\n".join([pd.concat([self.estimates, self.statistics]).to_string(), *self.notes])


def side_by_side(
    fits: Mapping[str, FitResult], *, labels: Mapping[str, str] | None = None, digits: int = 3
) -> ResultsTable:
    """Give each fit a column, with standard errors in brackets, for LaTeX, Markdown or HTML.

    Where an estimate is in doubt, its status stands in place of its standard error.

    Args:
        fits: Results of any kind by name, such as a comparison's `.fits`.
        labels: Other names for some parameters. Rows with one label are joined.
        digits: Significant digits.

    >>> side_by_side({"hyperbolic": result}).estimates.columns.tolist()
    ['hyperbolic']
    """
    if not (
        isinstance(fits, Mapping) and fits and all(isinstance(x, FitResult) for x in fits.values())
    ):
        raise InputError("side_by_side takes fits by name, as in {'hyperbolic': result}.")
    digits = check_count("digits", digits, most=15)
    labels = labels or {}
    for name in labels:
        check_choice(
            "parameter in labels=", name, {x: 0 for f in fits.values() for x in f.table.index}
        )
    cells: dict[str, dict[Any, tuple[str, str]]] = {}
    for column, fit in fits.items():
        for name, value, stderr, status in fit._finding.shown.iloc[:, :3].itertuples():
            row = cells.setdefault(labels.get(name, display.labelled(name)), {})
            if column in row:
                raise InputError(f"Two parameters of {column!r} have the label of {name!r}.")
            error = _rounded(stderr, digits) if status == "ok" and np.isfinite(stderr) else status
            row[column] = (
                _rounded(value, max(digits, _known_digits(value, stderr))),
                "" if error in ("ok", "unchecked") else f"({error})",
            )
    rows = [[row.get(x, ("", ""))[i] for x in fits] for row in cells.values() for i in (0, 1)]
    estimates = pd.DataFrame(rows, [x for name in cells for x in (name, "")], list(fits))
    statistics = pd.concat({name: _statistics(fit) for name, fit in fits.items()}, axis=1)
    return ResultsTable(estimates, statistics.fillna(""), _notes(fits))


def _statistics(fit: FitResult) -> pd.Series:
    """Return a fit's log-likelihood, AIC, BIC and numbers of parameters, decisions and subjects.

    They are formatted as text, and indexed by title. Any that the result lacks is left out.
    """
    rows = {}
    if isinstance(fit._finding, Maximum):
        found = fit._finding.criteria()
        rows = {
            "Log-likelihood": f"{fit.log_likelihood:,.1f}",
            "Parameters": f"{found['parameters']}",
            "AIC": f"{found['aic']:,.1f}",
            "BIC": f"{found['bic']:,.1f}",
        }
    if fit._has_model:
        evidence = fit._finding.study.evidence
        others = sum(x.n_decisions for x in evidence if not x._is_choices)
        rows["Decisions"] = f"{fit.n_decisions - others:,.10g}"
        if others:
            rows["Other observations"] = f"{others:,}"
        named = [x.subjects for x in evidence if x.subjects is not None]
        if named:
            rows["Subjects"] = f"{len({spelling(x) for subjects in named for x in subjects}):,}"
    return pd.Series(rows, dtype=object)


def _notes(fits: Mapping[str, FitResult]) -> tuple[str, ...]:
    """Return the footnotes of a table of `fits`: what its numbers mean, and when to doubt them."""
    notes = ["Standard errors are in brackets."]
    maxima = {k: x._finding for k, x in fits.items() if isinstance(x._finding, Maximum)}
    whole = [x for x in fits.values() if x._has_model]
    if len(kinds := {x.errors for x in maxima.values()} - {"none"}) > 1:
        notes.append(f"They are: {'; '.join(f'{x.errors} for {k}' for k, x in maxima.items())}.")
    elif kinds == {"cluster"}:
        subjects = [fits[name].demos.subjects for name in maxima]
        by_subject = all(x is not None and x.size > 1 for x in subjects)
        notes.append("They are clustered by subject." if by_subject else "They are clustered.")
    for name in (name for name in fits if name not in maxima):
        notes.append(f"The column {name} has posterior means and standard deviations.")
    if any(x.demos._weighted for x in whole):
        notes.append("Decisions have sampling weights.")
    sizes = [x.criteria() for x in maxima.values()]
    if any(x["effective_parameters"] != x["parameters"] for x in sizes):
        listed = ", ".join(f"{x['effective_parameters']:.1f}" for x in sizes)
        notes.append(f"AIC and BIC charge for the effective parameters: {listed}.")
    if scales := {x: None for fit in whole for x in fit._finding.study.scales}:
        notes.append(
            f"Spreads and covariates' coefficients are those of {', and of '.join(scales)}."
        )
    notes += [f"The fit of {name} did not converge." for name, x in fits.items() if not x.converged]
    if not all(whole[0]._has_data_of(other) for other in whole[1:]):
        notes.append("The fits differ in data or world.")
        notes.append("Compare their likelihoods only if they explain the same choices.")
    return tuple(notes)


def _known_digits(value: float, stderr: float) -> int:
    """Return how many significant digits show `value` down to the first digit of `stderr`.

    It keeps a precise 0.9996 from being printed as 1.00. It is at most 10, and is 0 unless the
    standard error is positive and smaller than the value.
    """
    if not 0 < stderr < abs(value) < np.inf:
        return 0
    return min(int(np.floor(np.log10(abs(value))) - np.floor(np.log10(stderr))) + 1, 10)


def _rounded(value: float, digits: int) -> str:
    """Format a number to so many significant digits, with an exponent only if it is extreme."""
    if not np.isfinite(value) or value == 0:
        return f"{value:g}"
    text = f"{value:.{digits - 1}e}"
    exponent = int(text.partition("e")[2])
    return f"{float(text):,.{max(digits - 1 - exponent, 0)}f}" if -6 < exponent < 7 else text


def _latex(text: str) -> str:
    """Escape text for LaTeX, on one line."""
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _latex_cell(text: str) -> str:
    """Escape a cell for LaTeX. A number is set as mathematics, for its minus sign."""
    if not (number := _NUMBER.fullmatch(text)):
        return _latex(text)
    left, digits, exponent, right = number.groups()
    power = f" \\times 10^{{{int(exponent)}}}" if exponent else ""
    return f"${left}{digits.replace(',', '{,}')}{power}{right}$"


def _markdown(text: str) -> str:
    """Escape text for a cell of a Markdown table, on one line."""
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", " ".join(text.split()))
    return html.escape(escaped, quote=False)
