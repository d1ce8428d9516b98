"""From formulas and tables of subjects or trials to a row of covariates for each episode."""

import ast
import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice
from irlnx.model import Demonstrations
from irlnx.tables.labels import coded, spelling
from irlnx.tables.reader import Source, read_table
from irlnx.tables.table import Table, column_key

_FUNCTIONS = {
    *("C", "I", "center", "scale", "poly", "bs", "log", "exp", "np.log", "np.exp", "np.sqrt"),
    *("contr.treatment", "contr.sum", "contr.helmert", "contr.diff", "contr.poly"),
}
"""All that a formula may call. It comes from a config too, which must not run code."""

_SYNTAX = (ast.Expression, ast.Constant, ast.Name, ast.List, ast.keyword, ast.expr_context)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)

_MOST_COLUMNS = 200


class Design(NamedTuple):
    """One formula's design matrix, without its intercept.

    Attributes:
        matrix: A row for each episode.
        terms: The term of the formula that each column is of.
        variables: The columns that the formula reads, with a row for each episode.
    """

    matrix: pd.DataFrame
    terms: list[str]
    variables: pd.DataFrame


class _Matched(NamedTuple):
    """A user's table, the subject or episode of each row (-1 if none), and that of each episode."""

    table: Table
    of_row: np.ndarray
    of_episode: np.ndarray
    keyword: str

    def column(self, name: str) -> pd.Series:
        """A column's value for each episode."""
        table, unit = self.table.only(self.of_row >= 0), self.of_row[self.of_row >= 0]
        values = table.values(name)
        for row in np.flatnonzero(values.isna() | values.isin([np.inf, -np.inf])):
            raise InputError(
                f"{table.place(row)}: the covariate {name!r} is missing. Fill it in, or drop those "
                "decisions from the data."
            )
        codes, first = pd.factorize(values)[0], np.unique(unit, return_index=True)[1]
        for row in np.flatnonzero(codes != codes[first][unit]):
            remedy = "Pass it as trials=." if self.keyword == "subjects" else "Keep one value."
            raise InputError(
                f"{table.place(row)}: {name!r} differs from that in {table.place(first[unit[row]])}"
                f", for one of the {self.keyword}. {remedy}"
            )
        if values.dtype.kind in "mM":
            raise InputError(f"The covariate {name!r} holds times. Turn it into a number of days.")
        if not pd.api.types.is_numeric_dtype(values) and values.dtype != "category":
            is_text = pd.to_numeric(values.str.replace(",", "."), errors="coerce").isna()
            if is_text.mean() < 0.5:
                table.numbers(name)  # It names the cell that spoils a column of numbers.
            _check_levels(table, name, values)
        values = values.iloc[first[self.of_episode]].reset_index(drop=True)
        return values.cat.remove_unused_categories() if values.dtype == "category" else values


def _check_levels(table: Table, name: str, values: pd.Series) -> None:
    """Refuse levels that differ only in case or spacing: each would get its own coefficient."""
    first: dict[str, int] = {}
    for row in np.flatnonzero(~values.duplicated()):
        other = first.setdefault(" ".join(str(values.iloc[row]).casefold().split()), int(row))
        if other != row:
            raise InputError(
                f"{table.place(row)}: {name!r} is {values.iloc[row]!r}, and elsewhere "
                f"{values.iloc[other]!r}. Spell them alike. If they are two levels, rename one, "
                "or give the column the dtype 'category'."
            )


def designs(
    formulas: Mapping[str, str] | None,
    demos: Demonstrations,
    subjects: Source | None,
    trials: Source | None,
) -> dict[str, Design]:
    """The design of each parameter's formula. A column is looked for in `subjects` first."""
    if not formulas:
        return {}
    if not isinstance(formulas, Mapping) or not all(isinstance(x, str) for x in formulas.values()):
        raise InputError("covariates maps parameters to formulas, as in {'k': 'age + C(group)'}.")
    if subjects is None and trials is None:
        raise InputError("covariates= needs a table of their values, as subjects= or trials=.")
    parsed = {name: _Formula.of(name, text) for name, text in formulas.items()}
    columns = [x for formula in parsed.values() for x in formula.columns] * (trials is None)
    sources = [] if subjects is None else [_by_subject(read_table(subjects, columns), demos)]
    sources += [] if trials is None else [_by_trial(read_table(trials, []), demos)]
    return {name: formula.design(sources) for name, formula in parsed.items()}


def patterns(matrices: list[np.ndarray], episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of these matrices side by side, and which of them each episode has."""
    rows = np.hstack([np.zeros((episodes, 0)), *matrices])
    if not rows.size:
        return rows[:1], np.zeros(episodes, int)
    distinct, pattern = np.unique(rows, axis=0, return_inverse=True)
    return distinct, pattern.ravel()


class _Formula(NamedTuple):
    """A parsed formula, the columns that it reads, and how a message refers to it."""

    parsed: Any
    columns: list[str]
    where: str

    @classmethod
    def of(cls, name: str, text: str) -> "_Formula":
        import formulaic

        where = f"The formula for {name!r}, {text!r},"
        with _explained(where):
            parsed: Any = formulaic.Formula(text.strip().removeprefix("~"))
            if not isinstance(parsed, formulaic.SimpleFormula) or "1" not in map(str, parsed):
                raise InputError(f"{where} must be a right-hand side, and keep its intercept.")
            columns = [x for term in parsed for one in term.factors for x in _read_by(one, where)]
        if not columns:
            raise InputError(f"{where} names no column. Add one, or leave {name!r} out.")
        return cls(parsed, list(dict.fromkeys(columns)), where)

    def design(self, sources: list[_Matched]) -> Design:
        variables = pd.DataFrame({name: _column(name, sources) for name in self.columns})
        _check_width(self.where, self.parsed, variables)
        with _explained(self.where), np.errstate(all="ignore"):
            built = self.parsed.get_model_matrix(variables, context={}, na_action="ignore")
        terms = {i: str(term) for term, at in built.model_spec.term_indices.items() for i in at}
        matrix = pd.DataFrame(np.asarray(built, np.float64)[:, 1:], columns=list(built.columns)[1:])
        _check_columns(self.where, matrix)
        return Design(matrix, [terms[i + 1] for i in range(matrix.shape[1])], variables)


@contextlib.contextmanager
def _explained(where: str) -> Iterator[None]:
    """Raise formulaic's errors as irlnx's. A level that `levels=` leaves out is one too."""
    from formulaic import errors

    try:
        with warnings.catch_warnings(action="error", category=errors.DataMismatchWarning):
            yield
    except InputError:
        raise
    except (
        errors.FormulaicError,
        errors.DataMismatchWarning,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{where} cannot be used: {str(error).splitlines()[0].rstrip('.')}. A name with spaces "
            "or brackets goes between backticks."
        ) from None


def _read_by(factor: Any, where: str) -> list[str]:
    """The columns that one factor of a formula reads, if it does nothing but compute with them."""
    if factor.eval_method.value != "python":
        return [factor.expr] if factor.eval_method.value == "lookup" else []
    pieces = factor.expr.split("`")  # Names with spaces stand between backticks.
    quoted, names = pieces[1::2], list[str]()

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _FUNCTIONS:
            children: Any = [*node.args, *node.keywords]
        elif isinstance(node, ast.Attribute) and ast.unparse(node) in _FUNCTIONS:
            children = []
        elif isinstance(node, _SYNTAX + _ARITHMETIC):
            children = ast.iter_child_nodes(node)
            names.extend([node.id] if isinstance(node, ast.Name) and node.id != "_" else [])
        else:
            raise InputError(
                f"{where} may use only columns, arithmetic and {', '.join(sorted(_FUNCTIONS))}. "
                f"Compute {ast.unparse(node)} as a column first, or put a name between backticks."
            )
        for child in children:
            visit(child)

    visit(ast.parse("_".join(pieces[::2]), mode="eval"))
    return quoted + names


def _column(name: str, sources: list[_Matched]) -> pd.Series:
    if not (having := [x for x in sources if name in x.table]):
        check_choice("covariate", name, [x for one in sources for x in one.table.other_columns()])
    return having[0].column(name)


def _check_width(where: str, parsed: Any, variables: pd.DataFrame) -> None:
    """Refuse a factor with a level for nearly every row, before its matrix is made."""
    factors = [x.expr for term in parsed for x in term.factors]
    for name, values in variables.items():
        categorical = not pd.api.types.is_numeric_dtype(values)
        categorical |= any(x.startswith((f"C({name})", f"C({name},")) for x in factors)
        if categorical and values.nunique() > _MOST_COLUMNS:
            raise InputError(
                f"{where} has {values.nunique():,} levels of {name!r}, and the limit is "
                f"{_MOST_COLUMNS}. Group them, or use varying=."
            )


def _check_columns(where: str, matrix: pd.DataFrame) -> None:
    for name in matrix.columns[~np.isfinite(matrix).all()]:
        raise InputError(f"{where} gives values of {name} that are not finite. Check its range.")
    centred = (matrix - matrix.mean()).to_numpy()
    sizes = np.linalg.norm(matrix, axis=0)
    left = np.zeros(len(sizes))
    left[: min(matrix.shape)] = abs(np.diag(np.linalg.qr(centred, "r")))
    for name in matrix.columns[left <= 1e-9 * sizes] if len(sizes) else ["each term"]:
        raise InputError(
            f"{where} is redundant: {name} is constant in these data, or follows from the columns "
            "before it. Drop that term."
        )


def _keys(table: Table, wanted: list[str]) -> dict[str, pd.Series]:
    """Those of the `wanted` keys that a table has, in its index or else as columns."""
    index = table.frame.index
    levels = {column_key(x): pd.Series(index.get_level_values(x)) for x in index.names if x}
    columns = {x: table.cells(x) for x in wanted if x not in levels and x in table}
    return {x: levels[x] for x in wanted if x in levels} | columns


def _spelt(values: Any) -> np.ndarray:
    codes, distinct = coded(values)
    return np.array([spelling(x) for x in distinct.tolist()], object)[codes]


def _by_subject(table: Table, demos: Demonstrations) -> _Matched:
    keys = _keys(table, ["subject"])
    owner, labels = demos._groups("subject"), pd.Index(_spelt(demos.subjects))
    guesses: dict[str, Any] = dict(keys)
    if not keys:
        index = table.frame.index
        guesses = {
            f"the column {name!r}": x
            for name, x in table.typed().items()
            if pd.api.types.is_hashable(x.iloc[0])
        }
        # Rows that pandas merely numbered are subjects only if there is one for each.
        numbered = index.dtype.kind == "i" and len(index) != len(labels)
        if table.unit == "row" and index.nlevels == 1 and (index.name or not numbered):
            guesses = ({} if index.name else guesses) | {"the index": index}
    found = {name: labels.get_indexer(_spelt(x)) for name, x in guesses.items()}
    lacking = {name: np.setdiff1d(np.arange(len(labels)), x) for name, x in found.items()}
    best = min(lacking, key=lambda name: len(lacking[name]))
    remedy = "Give subjects= a column, or an index, that is named 'subject' and has them all."
    for absent in labels[lacking[best]]:
        raise InputError(f"{table.origin} has no row for the subject {absent!r}. {remedy}")
    for other in (x for x in found if not len(lacking[x]) and any(found[x] != found[best])):
        raise InputError(f"{table.origin}: {best} and {other} could both be the subjects. {remedy}")
    return _Matched(table, found[best], owner, "subjects")


def _by_trial(table: Table, demos: Demonstrations) -> _Matched:
    own = demos._episodes()[1].frame()
    keys = _keys(table, list(own))
    for key in (key for key in own if key not in keys):
        raise InputError(
            f"{table.origin} has no column {key!r}. trials= needs a row for each episode, labelled "
            "as in demos.to_frame(). After read_choices, pass its .table."
        )
    labels = pd.MultiIndex.from_arrays([_spelt(own[key]) for key in own])
    of_row = labels.get_indexer(pd.MultiIndex.from_arrays([_spelt(keys[key]) for key in own]))
    for absent in np.setdiff1d(np.arange(len(own)), of_row):
        raise InputError(f"{table.origin} has no row for {own.iloc[absent].to_dict()}. Add one.")
    return _Matched(table, of_row, np.arange(len(own)), "trials")
