"""An aggregator from its formula, such as `Sum(0.99) - 0.5 * Variance()`. Nothing is executed."""

import ast
import operator
from typing import Any

from irlnx import aggregators
from irlnx.errors import InputError, check_choice
from irlnx.experiments.catalogue import AGGREGATORS

_LONGEST = 2000
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def parse_aggregator(key: str, formula: str) -> aggregators.Aggregator:
    """Build the aggregator that `formula` spells out, or raise an InputError that names `key`.

    A formula has numbers, `+ - * /`, calls of the classes in `irlnx.aggregators`, and
    `.of("channel")`. Its syntax tree is walked, and anything else in it is refused.
    """

    def value(node: ast.expr) -> Any:
        """Evaluate one node of the formula's syntax tree to a number or an aggregator."""
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(
                ast.Attribute(ast.Call() | ast.BinOp() as inner, "of"),
                [ast.Constant(str(channel))],
                [],
            ):
                return value(inner).of(channel)
            case ast.Call(ast.Name(name), arguments, keywords):
                check_choice(f"aggregator in {key}", name, AGGREGATORS)
                named = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                return AGGREGATORS[name](*map(value, arguments), **named)
        raise SyntaxError(f"cannot use {ast.unparse(node)!r}")

    if len(formula) > _LONGEST:
        raise InputError(
            f"The config key {key!r} has {len(formula):,} characters, and the limit is "
            f"{_LONGEST:,}. Use fewer terms."
        )
    try:
        built = value(ast.parse(formula.strip(), mode="eval").body)
        if not isinstance(built, aggregators.Aggregator):
            raise TypeError("it is only a number")
    except (AttributeError, ArithmeticError, RecursionError, SyntaxError, TypeError) as error:
        raise InputError(
            f"The config key {key!r} is {formula!r}: {error}. Write it as in "
            "'Sum(0.99) - 0.5 * Variance()'."
        ) from None
    return built
