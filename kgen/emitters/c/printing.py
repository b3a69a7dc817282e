"""A program's primitives in vector C. A float program's values are `vf`, and an integer program's are `vl`."""

import re
from collections.abc import Sequence

from kgen.emitters.c.unit import literal
from kgen.ir.program import Step
from kgen.spec.dtypes import I64, DType

_SCALARS = {
    **{"f32": "float", "u8": "uint8_t", "i8": "int8_t", "u16": "uint16_t", "i16": "int16_t"},
    **{"i32": "int32_t", "i64": "int64_t"},
}
_FLOATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "min": "minimum({}, {})",
    "max": "maximum({}, {})",
    "abs": "magnitude({})",
    "sqrt": "square_root({})",
    "if_less": "if_less({}, {}, {}, {})",
    "if_nan": "if_nan({}, {}, {})",
    "exponent": "(vf)((vu){} << 23)",
}


def vector_type(is_integer: bool) -> str:
    return "vl" if is_integer else "vf"


def applied(primitive: str, arguments: Sequence[str], is_integer: bool) -> str:
    return f"long_{primitive}({', '.join(arguments)})" if is_integer else _FLOATS[primitive].format(*arguments)


def splat(scalar: str, is_integer: bool) -> str:
    return f"long_splat({scalar})" if is_integer else f"splat((float){scalar})"


def number(value: float, is_integer: bool) -> str:
    if is_integer:
        return "long_splat(INT64_MIN)" if value == I64.low else f"long_splat({int(value)})"
    return f"splat({literal(value)})"


def constant(step: Step, is_integer: bool) -> str:
    assert isinstance(step.detail, int | float)
    return number(step.detail, is_integer)


def element(dtype: DType, pointer: str, at: str) -> str:
    """One element, as a C number."""
    if kind := _SCALARS.get(dtype.name):
        return f"((const {kind} *){pointer})[{at}]"
    return f"(((const uint8_t *){pointer})[{at}] != 0)" if dtype.is_integer else f"read_{dtype}({pointer}, {at}, 1)[0]"


def read(dtype: DType, pointer: str, at: str, count: str, is_integer: bool) -> str:
    return f"{'long_' * is_integer}read_{dtype}({pointer}, {at}, {count})"


def write(dtype: DType, pointer: str, at: str, count: str, value: str, is_integer: bool, saturates: bool) -> str:
    """FP8 that `saturates` is in range already."""
    suffix = "_unclamped" * (dtype.is_fp8 and not saturates)
    return f"{'long_' * is_integer}write_{dtype}{suffix}({pointer}, {at}, {count}, {value});"


def remark(name: str) -> str:
    """A user's name, as a comment."""
    return f"/* {re.sub(r'[^A-Za-z0-9_ ]', '?', name)} */"
