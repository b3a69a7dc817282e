"""An op's epilogue as lines of CUDA, and the arrays that those lines read."""

from collections.abc import Callable
from dataclasses import dataclass

from kgen.emitters.cuda.literals import c_float
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.packing.offsets import Folding
from kgen.schedule.cuda.steps import epilogue_slots
from kgen.spec.dtypes import I8, U8, DType

_RENDERINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "__fmul_rn({}, {})",  # which no compiler flag fuses with an addition
    "div": "{} / {}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs": "fabsf({})",
    "sqrt": "__fsqrt_rn({})",
    "if_less": "{} < {} ? {} : {}",
    "if_nan": "{0} != {0} ? {1} : {2}",
    "exponent": "__uint_as_float(__float_as_uint({}) << 23)",
}
# Unsigned, so that they wrap.
_WHOLE_RENDERINGS = {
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
}


@dataclass(frozen=True)
class Statements:
    lines: tuple[str, ...]
    value: str


@dataclass(frozen=True)
class EpilogueCode:
    run: int
    is_integer: bool  # the sums are
    result: Statements | None  # None: the output is the sum itself
    peak: Statements | None
    bias: str | None
    read_types: tuple[DType, ...]
    row_slots: tuple[Slot, ...]
    computed_slots: tuple[Slot, ...]
    element_slots: tuple[Slot, ...]
    column_arrays: tuple[tuple[str, str, int], ...]  # member of Columns, field of Args, bytes of an element
    extremes: tuple[str, ...]  # which of min_or_nan and max_or_nan are called
    divides_to_grid: bool


def epilogue_code(op: Op, folding: Folding, run: int) -> EpilogueCode:
    lowered, slots = epilogue(op), epilogue_slots(op, folding)
    is_integer = op.is_gemm and op.x.dtype.is_integer
    result, peak = (_statements(op, program) if program else None for program in (lowered.program, lowered.peak))
    text = "".join(line for statements in (result, peak) if statements for line in statements.lines)
    columns = [(f"{slot.name}_items", f"{slot.name}_data", slot.dtype.size) for slot in slots if slot.layout == ("N",)]
    if is_integer:
        columns.append(("offsets", "offsets", 4))
    if folding.x_zero_point:
        columns.append(("sums", "column_sums", 4))
    if folding.row_sums:
        columns.append(("weight_zeros", "weight_zeros", 4))
    return EpilogueCode(
        run=run,
        is_integer=is_integer,
        result=result,
        peak=peak,
        bias=lowered.bias.name if lowered.bias else None,
        read_types=tuple(dict.fromkeys(slot.dtype for slot in slots)),
        row_slots=tuple(slot for slot in slots if "N" not in slot.layout),
        computed_slots=op.output_slots[1:],
        element_slots=tuple(slot for slot in slots if len(slot.layout) == 2),
        column_arrays=tuple(columns),
        extremes=tuple(name for name in ("min", "max") if f"{name}_or_nan(" in text),
        divides_to_grid="divide_to_grid(" in text,
    )


def _statements(op: Op, program: Program) -> Statements:
    slots = {slot.name: slot for slot in (*op.input_slots, *op.output_slots)}

    def source(step: Step) -> str:
        return _load(slots[str(step.detail)]) if step.primitive == "load" else "(float)sum"

    return Statements(*program_lines(op, program, source, program is epilogue(op).program))


def program_lines(
    op: Op, program: Program, source: Callable[[Step], str], is_result: bool = False
) -> tuple[tuple[str, ...], str]:
    """And the name of the last value. `source` renders each step that has no arguments and is no constant."""
    divisors = _divisors(program)
    # A nest computes a dynamic scale in the result's own program, whose last division is by that scale.
    divisions = [step.arguments[1] for step in program.steps if step.primitive == "div"]
    computed_scale = divisions[-1] if is_result and op.is_dynamic else None
    clamps = _clamps_that_saturation_does(op, program) if is_result else ()
    names: list[str] = []
    lines: list[str] = []
    for index, step in enumerate(program.steps):
        if step.primitive == "constant":
            assert isinstance(step.detail, float | int)
            names.append(f"{step.detail}ll" if program.is_integer else c_float(step.detail))
            continue
        if index in clamps:
            names.append(names[step.arguments[1]])
            continue
        if not step.arguments:
            rendering = source(step)
        elif program.is_integer:
            rendering = _WHOLE_RENDERINGS[step.primitive]
        elif step.primitive in ("min", "max") and index not in divisors:
            # One instruction, which differs only in the sign of a zero. Nothing but a division can tell.
            rendering = f"{step.primitive}_or_nan({{}}, {{}})"
        elif step.primitive == "div" and _rounds_to_nearest_code(op, program, step.arguments[1], computed_scale):
            rendering = "divide_to_grid({}, {})"
        else:
            rendering = _RENDERINGS[step.primitive]
        names.append(f"v{len(lines)}")
        value = rendering.format(*(names[a] for a in step.arguments))
        lines.append(f"const {'i64' if program.is_integer else 'float'} {names[-1]} = {value};")
    return tuple(lines), names[-1]


def _load(slot: Slot) -> str:
    if "N" not in slot.layout:
        return f"row.{slot.name}_value"
    return f"from_{slot.dtype}({'' if 'M' in slot.layout else 'columns.'}{slot.name}_items[i])"


def _clamps_that_saturation_does(op: Op, program: Program) -> tuple[int, ...]:
    """The steps that keep a code within a byte's whole range, if all that follows them keeps values in order."""
    dtype, grid = op.output.dtype, op.output.grid
    if program.is_integer or dtype not in (U8, I8):
        return ()
    if grid and (grid.low, grid.high, grid.rounding) != (dtype.low, dtype.high, "half_even"):
        return ()
    upper = max(index for index, step in enumerate(program.steps) if step.primitive == "min")
    return program.steps[upper].arguments[1], upper


def _divisors(program: Program) -> set[int]:
    """The steps on which some divisor depends."""
    found = {step.arguments[1] for step in program.steps if step.primitive == "div"}
    for index in reversed(range(len(program.steps))):
        if index in found:
            found.update(program.steps[index].arguments)
    return found


def _rounds_to_nearest_code(op: Op, program: Program, divisor: int, computed_scale: int | None) -> bool:
    """Whether this is the division by the output's scale, and a quotient that is tiny or huge needs no last bit."""
    output, step = op.output, program.steps[divisor]
    if not (output.scale and output.grid and output.dtype.size < 4):
        return False
    if divisor != computed_scale and (step.primitive, step.detail) != ("load", output.scale.name):
        return False
    return output.dtype.is_fp8 or (output.dtype.is_integer and output.grid.rounding.startswith("half"))
