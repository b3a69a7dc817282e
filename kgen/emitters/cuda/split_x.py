"""The activations that `split_x` reads, as lines of CUDA: x itself, or what a prologue makes of it."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from kgen.emitters.cuda.printing import Statements, statements
from kgen.emitters.cuda.schedule.format_tiles import SplitTiles
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.ir.reductions import Stage
from kgen.spec.dtypes import MATRIX_TYPES, DType

_COMBINES = {"sum": (0.0, "a + b"), "max": (-inf, "max_or_nan(a, b)"), "min": (inf, "min_or_nan(a, b)")}


class Reduction(NamedTuple):
    start: float
    combined: str  # of `a` and `b`
    statements: Statements


@dataclass(frozen=True)
class PrologueCode:
    reductions: tuple[Reduction, ...]
    result: Statements
    read_types: tuple[DType, ...]
    primitives: frozenset[str]


def can_stage(prologue: Op) -> bool:
    """Whether each element needs only its own inputs, and reductions of the row."""
    lowered = epilogue(prologue)
    if not all(isinstance(stage, Stage) for stage in lowered.stages):
        return False
    programs = filter(None, (lowered.program, *(stage.program for stage in lowered.stages)))
    has_places = any(step.primitive == "position" for program in programs for step in program.steps)
    return not has_places and all(slot.dtype in MATRIX_TYPES for slot in prologue.input_slots)


def prologue_code(tiles: SplitTiles) -> PrologueCode:
    slots = {slot.name: slot for slot in tiles.slots}

    def read(step: Step) -> str:
        if step.primitive == "load":
            return _load(slots[str(step.detail)])
        return f"row.reduced{step.detail}" if step.primitive == "reduced" else "(float)args.k"

    def lines(program: Program | None) -> Statements:
        return (
            statements(program, tiles.slots, read)
            if program
            else Statements((), _load(tiles.slots[0]), tiles.slots[:1])
        )

    lowered = epilogue(tiles.prologue) if tiles.prologue else None
    stages = [stage for stage in lowered.stages if isinstance(stage, Stage)] if lowered else []
    result = lines(lowered.program if lowered else None)
    reductions = tuple(Reduction(*_COMBINES[stage.combine], lines(stage.program)) for stage in stages)
    primitives = result.primitives.union(
        *(each.statements.primitives for each in reductions), (s.combine for s in stages)
    )
    return PrologueCode(reductions, result, tuple(dict.fromkeys(slot.dtype for slot in tiles.slots)), primitives)


def _load(slot: Slot) -> str:
    return f"from_{slot.dtype}({slot.name}_items[i])" if "K" in slot.layout else f"row.{slot.name}_value"
