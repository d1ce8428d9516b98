"""Parsing and checking a formula of covariates, and evaluating it to a design matrix."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from irlnx.errors import InputError

_FUNCTIONS = {
    *("C", "I", "center", "scale", "poly", "bs", "log", "exp", "np.log", "np.exp", "np.sqrt"),
    *("contr.treatment", "contr.sum", "contr.helmert", "contr.diff", "contr.poly"),
}
"""The only functions that a formula may call. It may come from a config, which must run no code."""


_SYNTAX = (ast.Expression, ast.Constant, ast.Name, ast.List, ast.keyword, ast.expr_context)
"""The kinds of syntax node, other than calls and operators, that a formula may contain."""

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)
"""The syntax nodes of arithmetic and comparisons, which a formula may contain."""

_LOGICAL = (ast.BitAnd, ast.BitOr, ast.Invert)
"""The operators &, | and ~, which a formula may apply only to comparisons."""


_CARET = re.compile(r"""(`[^`]*`|"[^"]*"|'[^']*')|\^""")
"""Matches a caret, or else a quoted name or text, in which a caret is only a character."""


_MOST_COLUMNS = 200
"""The most levels that a categorical covariate may have."""


class Design(NamedTuple):
    """One formula's design matrix, without its intercept.

    Attributes:
        matrix: The design matrix, with a row for each episode and a column for each coefficient.
        terms: For each column of `matrix`, the term of the formula that it comes from.
        variables: The covariates that the formula reads, with a row for each episode.
    """

    matrix: pd.DataFrame
    terms: list[str]
    variables: pd.DataFrame


class Formula(NamedTuple):
    """A parsed and checked formula of covariates, such as `"age + C(group)"`.

    Attributes:
        parsed: The formula as the formulaic library holds it.
        columns: The names of the covariates that it reads.
        where: The words that name it at the start of an error message.
    """

    parsed: Any
    columns: list[str]
    where: str

    @classmethod
    def of(cls, name: str, text: str) -> "Formula":
        """Parse `text`, the formula for the parameter `name`, such as `"age + C(group)"`.

        Raise InputError unless it is a right-hand side that keeps its intercept, reads some column,
        and uses only arithmetic and the allowed functions. Both ^ and ** are powers.
        """
        import formulaic

        where = f"The formula for {name!r}, {text!r},"
        with _explained(where):
            # Inside a call formulaic runs Python, in which a caret would be an exclusive or.
            with_powers = _CARET.sub(lambda found: found[1] or "**", text)
            parsed: Any = formulaic.Formula(with_powers.strip().removeprefix("~"))
            if not isinstance(parsed, formulaic.SimpleFormula) or "1" not in map(str, parsed):
                raise InputError(f"{where} must be a right-hand side, and keep its intercept.")
            _check_powers(with_powers.strip().removeprefix("~"), parsed, where)
            columns = [x for term in parsed for one in term.factors for x in _read_by(one, where)]
        if not columns:
            raise InputError(f"{where} names no column. Add one, or leave {name!r} out.")
        return cls(parsed, list(dict.fromkeys(columns)), where)

    def design(self, variables: pd.DataFrame) -> Design:
        """Return the design matrix, given the covariates' values with a row for each episode.

        Raise InputError if a covariate has too many levels, or a column of the matrix is not finite
        or is redundant.
        """
        _check_width(self.where, self.parsed, variables)
        with _explained(self.where), np.errstate(all="ignore"):
            built = self.parsed.get_model_matrix(
                self._widened(variables), context={}, na_action="ignore"
            )
        terms = {i: str(term) for term, at in built.model_spec.term_indices.items() for i in at}
        matrix = pd.DataFrame(np.asarray(built, np.float64)[:, 1:], columns=list(built.columns)[1:])
        _check_columns(self.where, matrix)
        return Design(matrix, [terms[i + 1] for i in range(matrix.shape[1])], variables)

    def _widened(self, variables: pd.DataFrame) -> pd.DataFrame:
        """Return `variables` with numeric columns cast to 64 bits, so that none overflows.

        They become floats, except for integers and bools that the formula uses only inside `C()`.
        Those name levels, so they stay integers or bools.
        """
        factors = [one for term in self.parsed for one in term.factors]
        computed = {
            name for x in factors if not x.expr.startswith("C(") for name in _read_by(x, self.where)
        }
        dtypes: dict[Any, Any] = {}
        for name, values in variables.items():
            if not pd.api.types.is_numeric_dtype(values):
                continue
            if name in computed or pd.api.types.is_float_dtype(values):
                dtypes[name] = np.float64
            else:
                dtypes[name] = bool if pd.api.types.is_bool_dtype(values) else np.int64
        return variables.astype(dtypes)


@contextlib.contextmanager
def _explained(where: str) -> Iterator[None]:
    """Return a context that turns formulaic's errors into an InputError that starts with `where`.

    Formulaic's warning that the data have a level which `levels=` omits becomes an error too.
    """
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
    """Return the names of the columns that one factor of a formula, such as `log(age)`, reads.

    Raise InputError, starting with `where`, if the factor uses anything other than columns,
    constants, arithmetic and the allowed functions.
    """
    if factor.eval_method.value != "python":
        return [factor.expr] if factor.eval_method.value == "lookup" else []
    pieces = factor.expr.split("`")  # Names with spaces stand between backticks.
    quoted = pieces[1::2]
    names = list[str]()

    def visit(node: ast.AST) -> None:
        """Check this node and all below it, and add the columns that they read to `names`."""
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _FUNCTIONS:
            children: Any = [*node.args, *node.keywords]
        elif isinstance(node, ast.Attribute) and ast.unparse(node) in _FUNCTIONS:
            children = []
        elif isinstance(node, _SYNTAX + _ARITHMETIC):
            children = ast.iter_child_nodes(node)
            _check_logic(node, where)
            if isinstance(node, ast.Name) and node.id != "_":
                names.append(node.id)
        else:
            raise InputError(
                f"{where} may use only columns, arithmetic and {', '.join(sorted(_FUNCTIONS))}. "
                f"Compute {ast.unparse(node)} as a column first, or put a name between backticks."
            )
        for child in children:
            visit(child)

    visit(ast.parse("_".join(pieces[::2]), mode="eval"))
    return quoted + names


def _check_powers(text: str, parsed: Any, where: str) -> None:
    """Raise InputError if the formula `text` has a power that has no effect, such as `age**2`.

    Outside a call such as `I()`, a power means interactions, so `age**2` is only `age`. `parsed` is
    the parsed formula, and `where` starts the message.
    """
    import formulaic

    for power in re.finditer(r"\*\*\s*\d+(?![\w.])", text):
        if formulaic.Formula(text[: power.start()] + text[power.end() :]) == parsed:
            raise InputError(
                f"{where} has a power outside I(), where it crosses terms and so adds nothing "
                "here. To square a column, write I(age^2)."
            )


def _is_condition(node: ast.AST) -> bool:
    """Tell whether a syntax tree is a comparison, or only combines comparisons with operators."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, (*_LOGICAL, ast.Mult, ast.Add, ast.Sub)):
        return _is_condition(node.left) and _is_condition(node.right)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert):
        return _is_condition(node.operand)
    return isinstance(node, ast.Compare)


def _check_logic(node: ast.AST, where: str) -> None:
    """Raise InputError, starting with `where`, if a formula's operator would give a surprise.

    That is so if `node` applies &, | or ~ to numbers, which would act on their bits, or adds or
    subtracts two comparisons, which NumPy would not count as 1 and 0.
    """
    if not isinstance(node, ast.BinOp | ast.UnaryOp):
        return
    if isinstance(node.op, _LOGICAL) and not _is_condition(node):
        raise InputError(
            f"{where} has {ast.unparse(node)}, but &, | and ~ combine comparisons. Write them as "
            "in I((a == 1) & (b > 2))."
        )
    if isinstance(node.op, ast.Add | ast.Sub) and _is_condition(node):
        raise InputError(
            f"{where} adds or subtracts comparisons, in {ast.unparse(node)}. To count them as 1 "
            "and 0, multiply the first by 1. For either of them, join them by |."
        )


def _check_width(where: str, parsed: Any, variables: pd.DataFrame) -> None:
    """Raise InputError, starting with `where`, if a categorical covariate has too many levels.

    A column of `variables` is categorical if it is not numeric, or if the formula `parsed` wraps it
    in `C()`. The check comes before the design matrix is built, since that could be huge.
    """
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
    """Raise InputError, starting with `where`, unless a design matrix can be fitted.

    It must have some column. Every column must be finite, and must not be constant or a linear
    combination of a constant and the columns before it.
    """
    not_finite = matrix.columns[~np.isfinite(matrix).all()]
    if len(not_finite):
        name = not_finite[0]
        raise InputError(f"{where} gives values of {name} that are not finite. Check its range.")
    centred = (matrix - matrix.mean()).to_numpy()
    sizes = np.linalg.norm(matrix, axis=0)
    left = np.zeros(len(sizes))
    left[: min(matrix.shape)] = abs(np.diag(np.linalg.qr(centred, "r")))
    redundant = matrix.columns[left <= 1e-9 * sizes]
    if len(redundant) or not len(sizes):
        name = redundant[0] if len(redundant) else "each term"
        raise InputError(
            f"{where} is redundant: {name} is constant in these data, or follows from the columns "
            "before it. Drop that term."
        )
