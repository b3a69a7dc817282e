"""An op's epilogue as lines of CUDA, and the arrays that those lines read."""

from dataclasses import dataclass

from kgen.emitters.cuda.printing import Statements, statements
from kgen.emitters.cuda.schedule.steps import epilogue_slots
from kgen.emitters.offsets import Folding
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.spec.dtypes import DType


@dataclass(frozen=True)
class EpilogueCode:
    run: int
    is_integer: bool  # the sums are
    result: Statements | None  # None: the output is the sum itself
    dynamic: tuple[Statements, ...]  # of a dynamic output: an element's size, and the scale for the `largest` of a row
    bias: str | None
    read_types: tuple[DType, ...]
    row_slots: tuple[Slot, ...]
    computed_slots: tuple[Slot, ...]
    element_slots: tuple[Slot, ...]
    column_arrays: tuple[tuple[str, str, int], ...]  # member of Columns, field of Args, bytes of an element
    primitives: frozenset[str]


def epilogue_code(op: Op, folding: Folding, run: int) -> EpilogueCode:
    lowered, slots = epilogue(op, is_matrix=True), epilogue_slots(op, folding)
    is_integer = op.is_gemm and op.x.dtype.is_integer
    result = _statements(op, lowered.program) if lowered.program else None
    dynamic = tuple(_statements(op, program) for program in (*(s.program for s in lowered.stages), *lowered.grid))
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
        dynamic=dynamic,
        bias=lowered.bias.name if lowered.bias else None,
        read_types=tuple(dict.fromkeys(slot.dtype for slot in slots)),
        row_slots=tuple(slot for slot in slots if "N" not in slot.layout),
        computed_slots=op.output_slots[1:],
        element_slots=tuple(slot for slot in slots if len(slot.layout) == 2),
        column_arrays=tuple(columns),
        primitives=frozenset(name for some in (result, *dynamic) if some for name in some.primitives),
    )


def _statements(op: Op, program: Program) -> Statements:
    slots = {slot.name: slot for slot in (*op.input_slots, *op.output_slots)}

    def read(step: Step) -> str:
        return {"sum": "(float)sum", "reduced": "largest"}.get(step.primitive) or _load(slots[str(step.detail)])

    return statements(program, list(slots.values()), read)


def _load(slot: Slot) -> str:
    if "N" not in slot.layout:
        return f"row.{slot.name}_value"
    return f"from_{slot.dtype}({'' if 'M' in slot.layout else 'columns.'}{slot.name}_items[i])"
