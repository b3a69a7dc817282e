"""Parses the text of a fusion or a format's value. Python's parser reads it; nothing evaluates it."""

import ast
import keyword
import math
import re
import warnings

from kgen.errors import SpecError
from kgen.spec.document import brief
from kgen.spec.expr import Binary, Call, Expr, Lookup, Name, Number

MAX_LENGTH = 2000
MAX_DEPTH = 64

_OPERATORS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_COMPARISONS: dict[type, str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}


def parse_expression(text: str, compares: bool = False) -> Expr:
    """The tree of `text`. Its errors have no location: the caller knows the file and key."""
    text = " ".join(text.split())
    if len(text) > MAX_LENGTH:
        raise SpecError(f"an expression may have at most {MAX_LENGTH} characters")
    if not text:
        raise SpecError("the expression is empty")
    if stray := next((c for c in text if c == "#" or not (c.isascii() and c.isprintable())), None):
        raise SpecError(f"{stray!r} (U+{ord(stray):04X}) has no meaning in an expression. Use ASCII names and + - * /")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
    except SyntaxError as error:
        word = next(filter(keyword.iskeyword, re.findall(r"\w+", text)), None)
        reason = f"{word!r} is a reserved word. Choose another name" if word else error.msg
        raise SpecError(f"cannot parse {brief(text)}: {reason}") from None
    except (RecursionError, MemoryError):
        raise _too_deep() from None
    return _convert(tree.body, text, MAX_DEPTH, compares)


def _too_deep() -> SpecError:
    return SpecError(f"an expression may be nested at most {MAX_DEPTH} levels deep")


def _convert(node: ast.expr, text: str, depth: int, compares: bool) -> Expr:
    if depth == 0:
        raise _too_deep()

    def convert(child: ast.expr) -> Expr:
        return _convert(child, text, depth - 1, compares)

    source = brief(text[node.col_offset : node.end_col_offset])
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            if not value < math.ldexp(1, 128):
                raise SpecError(f"{source} is too large for float32")
            return Number(float(value))
        case ast.Name(name):
            return Name(name)
        case ast.UnaryOp(ast.UAdd(), operand):
            return convert(operand)
        case ast.UnaryOp(ast.USub(), operand):
            inner = convert(operand)
            return Number(0.0 - inner.value) if isinstance(inner, Number) else Binary("*", Number(-1.0), inner)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return Binary(_OPERATORS[type(operator)], convert(left), convert(right))
        case ast.Compare(left, [operator], [right]) if compares and type(operator) in _COMPARISONS:
            return Call(_COMPARISONS[type(operator)], (convert(left), convert(right)))
        case ast.Call(ast.Name(function), arguments, []):
            return Call(function, tuple(map(convert, arguments)))
        case ast.Subscript(ast.Name(table), index):
            return Lookup(table, convert(index))
    raise SpecError(f"{source} is not allowed. Use names, numbers, + - * /, function(a, b) and table[index]")
