"""The formulas of a model's declaration, which compute a setting from the keys of a config.

Python's parser reads one, and this module walks the tree. No code is run.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from kgen.spec.document import brief
from kgen.spec.parse import MAX_LENGTH

_MOST_NODES = 200
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow},
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.In: lambda item, items: item in items},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": math.sqrt, "log": math.log, "min": min, "max": max}
_STRUCTURE = (ast.BoolOp, ast.IfExp, ast.Subscript, ast.Tuple, ast.List, ast.Constant)


class Formula:
    """Raises ValueError for a text that is no formula, and for keys with which it has no value."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        if len(self.text) > MAX_LENGTH:
            raise ValueError(f"a formula may have at most {MAX_LENGTH} characters")
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"cannot parse {brief(self.text)}: {getattr(error, 'msg', 'it is too deep')}") from None
        if sum(1 for _ in ast.walk(self._tree)) > _MOST_NODES:
            raise ValueError(f"a formula may have at most {_MOST_NODES} terms")
        self.keys = tuple(dict.fromkeys(_keys(self._tree)))

    def __call__(self, config: Mapping[str, Any]) -> Any:
        """A key that the config lacks is None."""
        try:
            return _value(self._tree, config)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            raise ValueError(f"{self.text} has no value, since {self.given(config)}") from None

    def given(self, config: Mapping[str, Any]) -> str:
        """Its keys, with their values."""
        values = {key: look_up(config, key) for key in self.keys}
        return " and ".join(f"{key} is {'not given' if v is None else brief(v)}" for key, v in values.items())


formula = lru_cache(1024)(Formula)


def look_up(config: Mapping[str, Any], key: str) -> Any:
    """A dot leads into a mapping, as in config.json, or is part of the key, as in GGUF."""
    if key in config:
        return config[key]
    first, _, rest = key.partition(".")
    if rest and isinstance(config.get(first), Mapping):
        return look_up(config[first], rest)
    return {own.removeprefix(f"{key}."): value for own, value in config.items() if own.startswith(f"{key}.")} or None


def _dotted(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        return (outer := _dotted(node.value)) and f"{outer}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _keys(node: ast.expr) -> list[str]:
    match node:
        case ast.Name() | ast.Attribute() if key := _dotted(node):
            return [key]
        case ast.Call(ast.Name(function), parts, []) if function in _FUNCTIONS:
            pass
        case ast.BinOp(left, kind, right) if type(kind) in _ARITHMETIC:
            parts = [left, right]
        case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
            parts = [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            parts = [operand]
        case ast.Dict(names, parts) if all(isinstance(name, ast.Constant) for name in names):
            pass
        case _ if isinstance(node, _STRUCTURE):
            parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        case _:
            raise ValueError(
                f"{brief(ast.unparse(node))} is not allowed. Use keys, numbers, quoted text, arithmetic, comparisons, "
                f"and, or, not, if and else, and {', '.join(_FUNCTIONS)}"
            )
    return [key for part in parts for key in _keys(part)]


def _value(node: Any, config: Mapping[str, Any]) -> Any:
    def of(part: Any) -> Any:
        return _value(part, config)

    def number(part: Any) -> int | float:
        if not isinstance(found := of(part), int | float):
            raise TypeError
        return found

    match node:
        case ast.Constant(value):
            return value
        case ast.Call(ast.Name(function), arguments):
            return _FUNCTIONS[function](*map(number, arguments))
        case ast.BinOp(left, kind, right):
            return _ARITHMETIC[type(kind)](number(left), number(right))
        case ast.Compare(left, [comparison], [right]):
            return _COMPARISONS[type(comparison)](of(left), of(right))
        case ast.UnaryOp(kind, operand):
            return not of(operand) if isinstance(kind, ast.Not) else -number(operand)
        case ast.BoolOp(kind, parts):
            for part in parts:
                if bool(found := of(part)) == isinstance(kind, ast.Or):
                    break
            return found
        case ast.IfExp(test, body, otherwise):
            return of(body if of(test) else otherwise)
        case ast.Subscript(items, index):
            return of(items)[of(index)]
        case ast.Tuple(parts) | ast.List(parts):
            return list(map(of, parts))
        case ast.Dict(names, parts):
            return dict(zip(map(of, names), map(of, parts), strict=True))
    return look_up(config, _dotted(node) or "")
