"""The passes of a kernel that holds whole rows, as lines of CUDA."""

from dataclasses import dataclass

from kgen.emitters.block_encoder import BlockEncoder
from kgen.emitters.cuda.printing import Statements, statements
from kgen.emitters.cuda.strided import combiner
from kgen.ir.op import Op, Slot
from kgen.ir.passes import Pass, RowCall, passes_of
from kgen.ir.program import Builder, Step


@dataclass(frozen=True)
class RowPassCode:
    """Its statements read the column `n` of `columns`."""

    is_selected: bool
    totals: list[tuple[int, str, Statements]]  # the number of each stage, and its combiner
    stored: list[tuple[int, Statements]]  # by place
    outputs: list[tuple[Slot, Statements]]  # with a value for each column
    row_outputs: list[tuple[Slot, Statements]]
    row_calls: tuple[RowCall, ...]

    @property
    def statements(self) -> list[Statements]:
        written = [code for _, code in (*self.outputs, *self.row_outputs)]
        return [*(code for _, _, code in self.totals), *(code for _, code in self.stored), *written]


@dataclass(frozen=True)
class WholeRowsCode:
    passes: list[RowPassCode]
    kept: int  # rows
    functions: frozenset[str]
    encoder: BlockEncoder | None

    @property
    def primitives(self) -> frozenset[str]:
        return frozenset(name for one in self.passes for code in one.statements for name in code.primitives)


def whole_rows_code(op: Op) -> WholeRowsCode:
    passes = passes_of(op)
    functions = frozenset(call.stage.function for call in passes.row_calls)
    return WholeRowsCode(
        [_pass(op, one) for one in passes.passes], passes.kept, functions, op.encodes and BlockEncoder(op.encodes)
    )


def _pass(op: Op, one: Pass) -> RowPassCode:
    slots, builder = {slot.name: slot for slot in (*op.input_slots, *op.destinations)}, Builder(op.is_integer)

    def source(step: Step) -> str:
        if step.primitive != "load":
            names = {"reduced": f"reduced{step.detail}", "kept": f"kept[{step.detail} * args.pitch + n]"}
            return (names | {"count": "columns", "position": "n"})[step.primitive]
        name, dtype = step.detail, slots[str(step.detail)].dtype
        column = f" + n * args.{name}_across" * ("N" in step.axes)
        bits = f"load_one<{dtype.size}>(args.{name}_data, place.{name}_at{column})"
        if not slots[str(name)].layout:
            bits = f"args.{name}_data ? load_one<{dtype.size}>(args.{name}_data, 0) : args.{name}_bits"
        return f"{'whole' if op.is_integer else 'from'}_{dtype}({bits})"

    results = [statements(builder.finish(value), list(slots.values()), source) for value in builder.add(one.program)]
    totals = [
        (number, combiner(op, stage)[0], code) for (number, stage), code in zip(one.stages, results, strict=False)
    ]
    stored = list(zip(one.stored, results[len(results) - len(one.stored) :], strict=True))
    written = [] if one.stages or one.row_calls else list(zip(op.output_slots, results, strict=True))
    count = not op.collapses
    return RowPassCode(one.is_selected, totals, stored, written[:count], written[count:], one.row_calls)
