"""A strided op's programs as lines of CUDA, and the slots that those lines read."""

from dataclasses import dataclass

from kgen.emitters.cuda.printing import Statements, statements
from kgen.ir.axes import roles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.ir.reductions import Stage, levels_of
from kgen.spec.dtypes import I8, U8, DType
from kgen.spec.expr import Call, Name, walk

_INFINITY = "__uint_as_float(0x7f800000)"
_MOST = "0x7fffffffffffffffll"
# By `combine` and whether the arithmetic is integer: a struct's name, its starting value and its step.
_COMBINERS = {
    ("sum", False): ("Add", "0", "a + b"),
    ("max", False): ("Most", f"-{_INFINITY}", "max_or_nan(a, b)"),
    ("min", False): ("Least", _INFINITY, "min_or_nan(a, b)"),
    ("sum", True): ("Add", "0", "(u64)a + b"),
    ("max", True): ("Most", f"~{_MOST}", "max(a, b)"),
    ("min", True): ("Least", _MOST, "min(a, b)"),
}
_SKIPPING_NAN = {
    "max": ("MostNumber", f"-{_INFINITY}", "fmaxf(a, b)"),
    "min": ("LeastNumber", _INFINITY, "fminf(a, b)"),
}


@dataclass(frozen=True)
class StageCode:
    number: int
    combiner: str
    is_ordered: bool
    statements: Statements


@dataclass(frozen=True)
class StridedCode:
    result: Statements
    is_copy: bool
    pools_codes: bool
    is_whole: bool  # results are integers, whose low bits are stored
    saturates: bool
    bias: Slot | None
    passes: tuple[tuple[StageCode, ...], ...]  # the stages of a pass need nothing of each other
    row_outputs: tuple[tuple[Slot, Statements], ...]  # of a reduce: those with one value a row
    combiners: tuple[tuple[str, str, str], ...]
    slots: tuple[Slot, ...]  # the inputs, but for a GEMM's operands
    column_slots: tuple[Slot, ...]  # those that are the same for all rows of a GEMM's batch
    row_slots: tuple[Slot, ...]  # the others
    row_places: tuple[Slot, ...]  # those of them that have axes, and the output
    placed: tuple[Slot, ...]  # all that have axes
    read_types: tuple[DType, ...]
    whole_types: tuple[DType, ...]
    written_types: tuple[DType, ...]
    primitives: frozenset[str]


def strided_code(op: Op) -> StridedCode:
    lowered, inputs = epilogue(op), op.input_slots
    result = _statements(op, lowered.program) if lowered.program else _unchanged(op)
    levels = levels_of(lowered.stages)
    stages = {number: stage for number, stage in enumerate(lowered.stages) if isinstance(stage, Stage)}
    passes: list[list[StageCode]] = [[] for _ in set(levels)]
    for number, stage in stages.items():
        name, is_ordered = combiner(op, stage)[0], stage.combine == "sum" and not op.is_integer
        passes[levels[number]].append(StageCode(number, name, is_ordered, _statements(op, stage.program)))
    row_outputs = [(slot, _statements(op, grid)) for slot, grid in zip(op.output_slots[1:], lowered.grid, strict=True)]
    if op.collapses:
        row_outputs.append((op.output.slot, result))

    combiners = tuple(dict.fromkeys(combiner(op, stage) for stage in stages.values()))
    programs = [result, *(code for _, code in row_outputs), *(s.statements for own in passes for s in own)]
    primitives = {name for program in programs for name in program.primitives}
    primitives |= {stage.combine for stage in stages.values() if not (op.is_integer or stage.skips_nan)}
    slots = tuple(slot for slot in inputs if not (op.is_gemm and slot in (op.x.slot, op.w.slot)))
    column_slots = tuple(s for s in slots if op.is_gemm and (s in op.w.grid_slots or {roles(op).n} >= {*s.layout}))
    row_slots = tuple(slot for slot in slots if slot not in column_slots)
    types = tuple(dict.fromkeys(slot.dtype for slot in (*inputs, *op.destinations)))
    is_whole = op.is_integer or lowered.program is None
    return StridedCode(
        result=result,
        is_copy=op.kind == "map" and lowered.program is None,
        pools_codes=_pools_codes(op),
        is_whole=is_whole,
        saturates=not op.output.grid or op.output.grid.saturate,
        bias=next((slot for slot in inputs if lowered.bias and slot.name == lowered.bias.name), None),
        passes=tuple(map(tuple, passes)),
        row_outputs=tuple(row_outputs),
        combiners=combiners,
        slots=slots,
        column_slots=column_slots,
        row_slots=row_slots,
        row_places=tuple(slot for slot in (*row_slots, op.output.slot) if slot.layout),
        placed=tuple(slot for slot in (*inputs, *op.output_slots) if slot.layout),
        read_types=() if is_whole else types,
        whole_types=tuple(t for t in types if t.is_integer and (op.is_integer or op.is_gemm or op.index)),
        written_types=tuple(dict.fromkeys(slot.dtype for slot in op.output_slots)),
        primitives=frozenset(primitives),
    )


def combiner(op: Op, stage: Stage) -> tuple[str, str, str]:
    return _SKIPPING_NAN[stage.combine] if stage.skips_nan else _COMBINERS[stage.combine, op.is_integer]


def _pools_codes(op: Op) -> bool:
    """Whether a pool takes the extreme of bytes that it only decodes, all on one grid."""
    x = op.x
    if op.kind != "pool" or op.is_integer or x.dtype not in (U8, I8) or (x.grid and x.grid.axes):
        return False
    return any(Call(name, (Name(x.name),)) in list(walk(op.fusion)) for name in ("amax", "amin"))


def _unchanged(op: Op) -> Statements:
    if op.kind == "map":
        return Statements((), f"{op.x.name}_items[i]", (op.x.slot,))
    return Statements((), "max(min((i64)sum, 2147483647ll), -2147483648ll)" if op.output.dtype.size == 4 else "sum", ())


def _statements(op: Op, program: Program) -> Statements:
    slots = {slot.name: slot for slot in (*op.input_slots, *op.destinations)}

    def source(step: Step) -> str:
        if step.primitive == "load":
            return f"{'whole' if op.is_integer else 'from'}_{slots[str(step.detail)].dtype}({step.detail}_items[i])"
        if step.primitive == "reduced":
            return f"reduced{step.detail}"
        return {"sum": "sum", "count": "count", "position": "n + i * SPREAD"}[step.primitive]

    return statements(program, list(slots.values()), source)
