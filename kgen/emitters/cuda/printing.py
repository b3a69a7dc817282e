"""A program as lines of CUDA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kgen.emitters.cuda.literals import c_float
from kgen.ir.op import Slot
from kgen.ir.printer import Dialect, render_program
from kgen.ir.program import Program, Step, Value, rewritten
from kgen.ir.quantize import Quantize

_FLOATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "__fmul_rn({}, {})",  # which no compiler flag fuses with an addition
    "div": "{} / {}",
    "divide_to_grid": "divide_to_grid({}, {})",
    # One instruction each, which differs only in the sign of a zero. Nothing but a division can tell.
    "min": "min_or_nan({}, {})",
    "max": "max_or_nan({}, {})",
    "exact_min": "{0} < {1} ? {0} : {1}",
    "exact_max": "{0} > {1} ? {0} : {1}",
    "abs": "fabsf({})",
    "sqrt": "__fsqrt_rn({})",
    "if_less": "{} < {} ? {} : {}",
    "if_nan": "{0} != {0} ? {1} : {2}",
    "exponent": "__uint_as_float(__float_as_uint({}) << 23)",
}
# Unsigned, so that they wrap.
_INTEGERS = {
    "add": "(u64){} + {}",
    "sub": "(u64){} - {}",
    "mul": "(u64){} * {}",
    "div": "{1} == -1 ? 0 - (u64){0} : {1} ? {0} / ({1} ? {1} : 1) : 0",
    "min": "min({}, {})",
    "max": "max({}, {})",
    "abs": "{0} < 0 ? 0 - (u64){0} : {0}",
    "if_less": "{} < {} ? {} : {}",
    "shift_left": "(u64){} << ({} & 63)",
    "shift_right": "{} >> ({} & 63)",
    "bit_and": "{} & {}",
    "bit_or": "{} | {}",
    "bit_xor": "{} ^ {}",
}
_DIALECT = Dialect(_FLOATS, _INTEGERS, c_float, "{}ll".format)


@dataclass(frozen=True)
class Statements:
    lines: tuple[str, ...]
    value: str
    slots: tuple[Slot, ...] = ()  # that they read
    primitives: frozenset[str] = frozenset()  # of floats. Some call a function, which the kernel must define


@dataclass
class _Block:
    kind: str
    read: Callable[[Step], str]
    lines: list[str]
    primitives: set[str]

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        return self.read(step)

    def declare(self, index: int, step: Step, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {self.kind} {name} = {expression};")
        self.primitives.add(step.primitive)
        return name


def statements(program: Program, slots: Sequence[Slot], read: Callable[[Step], str]) -> Statements:
    """`read` renders each step that has no arguments and is no constant."""
    block = _Block("i64" if program.is_integer else "float", read, [], set())
    shorter = program if program.is_integer else rewritten(_with_exact_divisors(program), _shorter_quantize)
    [value] = render_program(shorter, _DIALECT, block)
    by_name, primitives = {slot.name: slot for slot in slots}, () if program.is_integer else block.primitives
    return Statements(tuple(block.lines), value, tuple(by_name[name] for name in program.loads), frozenset(primitives))


def _with_exact_divisors(program: Program) -> Program:
    """An extreme on which a divisor depends keeps the sign of a zero."""
    steps = list(program.steps)
    divisors = {at for step in steps if step.primitive in ("div", "quantize") for at in step.arguments[1:2]}
    for index, step in reversed(list(enumerate(steps))):
        if index in divisors:
            divisors.update(step.arguments)
            steps[index] = (
                replace(step, primitive=f"exact_{step.primitive}") if step.primitive in ("min", "max") else step
            )
    return replace(program, steps=tuple(steps))


def _shorter_quantize(step: Step, arguments: Sequence[Value]) -> Value | None:
    if not (quantize := Quantize.of(step, arguments)):
        return None
    to, value = quantize.to, quantize.value
    # Where short codes round to the nearest, a quotient that is tiny or huge needs no last bit.
    if quantize.scale and to.dtype.size < 4 and (to.dtype.is_fp8 or to.rounding.startswith("half")):
        quotient = value.builder.apply("divide_to_grid", value, quantize.scale)
    else:
        quotient = quantize.quotient()
    if to.fills_a_byte:  # the store saturates, and rounding keeps values in order
        return quantize.rounded(quantize.shifted(quotient.if_nan(0, quotient)))
    return quantize.codes(quotient)
