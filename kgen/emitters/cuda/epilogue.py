"""An op's epilogue as lines of CUDA, and the arrays that those lines read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from kgen.emitters.cuda.printing import Statements, statements
from kgen.emitters.cuda.schedule.fused import FusedEpilogue
from kgen.emitters.cuda.schedule.steps import epilogue_slots
from kgen.emitters.offsets import Folding
from kgen.ir.epilogue import epilogue
from kgen.ir.fused import Reach
from kgen.ir.op import Layout, Op, Slot
from kgen.ir.program import Program, Step
from kgen.spec.dtypes import DType

_FOLDED = ("offsets", "column_sums", "weight_zeros")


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
    width: str  # the length of the output's rows
    partner: str  # the slot whose values are the sums before the op's own
    is_routed: bool
    reach: Mapping[str, Reach]  # by field of Args

    def row_of(self, field: str, layout: Layout) -> str:
        """The index of a slot's row, for the slot `m` of an `expert`."""
        reach = self.reach.get(field, Reach())
        return "expert" if reach.by_expert else "m / args.slots" if reach.by_token else "m" if "M" in layout else "0"

    def run_of(self, field: str, layout: Layout) -> str:
        row = self.row_of(field, layout)
        return {"0": "n", "m": "index"}.get(row, f"(i64)({row}) * {self.width} + n")


def epilogue_code(
    op: Op, folding: Folding, run: int, fused: FusedEpilogue | None = None, number: int = 0
) -> EpilogueCode:
    """With `fused`, for the output of that number."""
    partner, is_routed = (fused.outputs[number].partner, fused.is_routed) if fused else ("", False)
    lowered = epilogue(op, is_matrix=True)
    slots = [slot for slot in epilogue_slots(op, folding) if slot.name != partner]
    is_integer, lines = op.is_gemm and op.x.dtype.is_integer, partial(_statements, op, partner)
    result = lines(lowered.program) if lowered.program else None
    dynamic = tuple(map(lines, (*(stage.program for stage in lowered.stages), *lowered.grid)))
    columns = [(f"{slot.name}_items", f"{slot.name}_data", slot.dtype.size) for slot in slots if slot.layout == ("N",)]
    if is_integer:
        columns.append(("offsets", "offsets", 4))
    if folding.x_zero_point:
        columns.append(("sums", "column_sums", 4))
    if folding.row_sums:
        columns.append(("weight_zeros", "weight_zeros", 4))
    return EpilogueCode(
        run=run // 2 if partner else run,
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
        width=f"args.width{number}" if fused else "args.n",
        partner=partner,
        is_routed=is_routed,
        reach={f"{name}_data": own for name, own in (fused.reach if fused else ())}
        | dict.fromkeys(_FOLDED, Reach(by_expert=is_routed)),
    )


def _statements(op: Op, partner: str, program: Program) -> Statements:
    slots = {slot.name: slot for slot in (*op.input_slots, *op.output_slots)}

    def read(step: Step) -> str:
        if step.primitive == "load" and step.detail == partner:
            return partner
        return {"sum": "(float)sum", "reduced": "largest"}.get(step.primitive) or _load(slots[str(step.detail)])

    return statements(program, list(slots.values()), read)


def _load(slot: Slot) -> str:
    if "N" not in slot.layout:
        return f"row.{slot.name}_value"
    return f"from_{slot.dtype}({'' if 'M' in slot.layout else 'columns.'}{slot.name}_items[i])"
