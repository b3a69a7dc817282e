"""A program's primitives in vector C. A float program's values are `vf`, and an integer program's are `vl`."""

import re
from collections.abc import Iterable

from kgen.emitters.literals import literal
from kgen.ir.printer import Dialect
from kgen.ir.program import Program
from kgen.ir.quantize import expanded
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
    "add_to_bits": "(vf)((vu){} + to_integer({}))",  # a whole number, to the bits of a float
}
_INTEGERS = {
    primitive: f"long_{primitive}({', '.join(['{}'] * count)})"
    for count, primitives in (
        (1, "abs"),
        (2, "add sub mul div min max shift_left shift_right bit_and bit_or bit_xor"),
        (4, "if_less"),
    )
    for primitive in primitives.split()
}
DIALECT = Dialect(
    _FLOATS,
    _INTEGERS,
    lambda value: f"splat({literal(value)})",
    lambda value: f"long_splat({'INT64_MIN' if value == I64.low else value})",
)
_LONG_PROGRAM = 160  # steps


def gang_for(programs: Iterable[Program], usual: int) -> int:
    """A gang of a long program would only spill, and take long to compile."""
    return usual if sum(len(expanded(program).steps) for program in programs) <= _LONG_PROGRAM else 1


def declaration(name: str, expression: str, is_integer: bool, is_gang: bool) -> tuple[str, str]:
    """The statement, and how later ones refer to its value."""
    kind = "vl" if is_integer else "vf"
    if is_gang:
        return f"{kind} {name}[GANG]; EACH {name}[g] = {expression};", f"{name}[g]"
    return f"const {kind} {name} = {expression};", name


def splat(scalar: str, is_integer: bool) -> str:
    return f"long_splat({scalar})" if is_integer else f"splat((float){scalar})"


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
