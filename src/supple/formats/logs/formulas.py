"""Evaluates the arithmetic in ElastiSim's application models."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from supple.core.errors import UsageError

MAX_LENGTH = 2000

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: math.fmod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "choose": lambda test, yes, no: yes if test else no,
    "min": min,
    "max": max,
    "abs": abs,
    "round": lambda value: math.floor(value + 0.5),
    **{name: getattr(math, name) for name in ("sqrt", "log", "log2", "log10", "exp", "pow", "floor", "ceil")},
}


def evaluate(formula: str | float, variables: Mapping[str, float]) -> float:
    if not isinstance(formula, str):
        return formula
    try:
        return _value(_parse(formula), variables)
    except (SyntaxError, KeyError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
        problem = f"it does not know {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(f"cannot work out {formula[:200]!r} in the application model: {problem}") from None


@lru_cache(maxsize=256)
def _parse(formula: str) -> ast.expr:
    if len(formula) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    text = re.sub(r"\bif\s*\(", "choose(", formula.replace("^", "**")).strip()
    # Python has no `a ? b : c`, so each becomes a call, from the last to the first.
    while "?" in text:
        at = text.rindex("?")
        colon = text.index(":", at)
        first, last = _boundary(text, at, -1), _boundary(text, colon, 1)
        parts = text[first + 1 : at], text[at + 1 : colon], text[colon + 1 : last]
        text = f"{text[: first + 1]}choose({','.join(parts)}){text[last:]}"
    return ast.parse(text, mode="eval").body


def _boundary(text: str, at: int, step: int) -> int:
    depth = 0
    while 0 <= (at := at + step) < len(text):
        depth += step * ((text[at] == "(") - (text[at] == ")"))
        if depth < 0 or (depth == 0 and text[at] in ",?:"):
            break
    return at


def _value(node: ast.expr, variables: Mapping[str, float]) -> float:
    match node:
        case ast.Constant(value=int() | float() as value):
            return float(value)
        case ast.Name(id=name):
            return variables[name]
        case ast.UnaryOp(op=op, operand=operand):
            return float(_OPERATORS[type(op)](_value(operand, variables)))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return float(_OPERATORS[type(op)](_value(left, variables), _value(right, variables)))
        case ast.BoolOp(op=op, values=values):
            return float((all if isinstance(op, ast.And) else any)(_value(each, variables) for each in values))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return float(_FUNCTIONS[name](*[_value(each, variables) for each in arguments]))
    raise SyntaxError(f"{ast.unparse(node)} is not arithmetic")
