"""The units of a map, a reduce or a pool: the iterator that all share, and the op's own kernel for a tile."""

from dataclasses import dataclass, field
from functools import cache, lru_cache

from kgen.emitters.c import iterator_record as iterator
from kgen.emitters.c import printing
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.unit import kernel_unit
from kgen.emitters.source import Source
from kgen.ir.op import Op, Slot
from kgen.ir.passes import Pass, Reduction, as_nest, as_pool, operand_slots, passes_of
from kgen.ir.problem import MAX_AXES
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.spec.dtypes import I8, I64, U8

_LONG_PROGRAM = 160  # steps. A gang of such a program would only spill, and take long to compile
_AHEAD_BYTES = 2048  # a program fills the processor's window, which then sees too few loads to hide their wait
_SUMMARIES = {"map": "A tile of a map.", "reduce": "Some rows of a reduce.", "pool": "Part of a line of a pool."}


def iterated_sources(op: Op, isa: Isa, is_pooled: bool = False) -> dict[str, Source]:
    """By the job's name for each function. With `is_pooled` the op is from `as_pool`, and sums in a reduce's order."""
    return {"run": _iterator(isa)} | ({"kernel": _kernel(op, isa, is_pooled)} if passes_of(op).passes else {})


def every_iterated_source(op: Op, isa: Isa) -> list[Source]:
    """They serve every shape and all strides."""
    nests = [as_nest(op.with_x_dtype(dtype)) for dtype in op.x.choices or [op.x.dtype]]
    jobs = [iterated_sources(nest, isa) for nest in nests]
    jobs += [iterated_sources(pool, isa, True) for pool in map(as_pool, nests) if pool]
    return list(dict.fromkeys(source for job in jobs for source in job.values()))


@cache
def _iterator(isa: Isa) -> Source:
    heading = ["Iterates over the tiles of a map, a reduce or a pool."]
    return kernel_unit(["iterator"], heading, isa, "iterator", iterator=iterator, axes=MAX_AXES)


@lru_cache(maxsize=1024)
def _kernel(op: Op, isa: Isa, is_pooled: bool) -> Source:
    passes = passes_of(op)
    context = {
        "passes": [_PassRenderer(op, one, isa).loops for one in passes.passes],
        "gang": 1 if op.is_integer or len(passes.graph) > _LONG_PROGRAM else iterator.GANG,
        "vector": printing.vector_type(op.is_integer),
        "number": "int64_t" if op.is_integer else "float",
        "long": "long_" * op.is_integer,
        "has_parts": passes.has_parts,
        "is_pooled": is_pooled,
        "sizes": (op.x.dtype.size, op.output.dtype.size * (op.output.name in passes.streamed)),
        "streams": [(i, slot.dtype.size) for i, slot in enumerate(operand_slots(op)) if _is_stream(op, slot)],
        "ahead_bytes": _AHEAD_BYTES,
        "partial_sums": PARTIAL_SUMS,
        "iterator": iterator,
    }
    layouts = (f"{slot.name}: {slot.dtype}[{', '.join(slot.layout)}]" for slot in operand_slots(op))
    words = [*dict.fromkeys([op.kind, op.name]), op.x.dtype, op.output.dtype]
    return kernel_unit(words, [_SUMMARIES[op.kind], *layouts], isa, f"{op.kind}_tile", **context)


def _is_stream(op: Op, slot: Slot) -> bool:
    """Whether it is likely to be as large as the output."""
    return slot.name in passes_of(op).streamed and len(slot.layout) >= len(op.output.layout)


@dataclass
class Total:
    """A reduction, as a template sees it."""

    number: int
    value: str
    start: str
    combine: str  # a function of the total and a value
    is_ordered: bool


@dataclass
class PassLines:
    """The statements of one pass, by loop. They may read the row `r`, the column `n` and the gang's member `g`."""

    once: list[str] = field(default_factory=list)
    each_row: list[str] = field(default_factory=list)
    each_element: list[str] = field(default_factory=list)
    each_tap: list[str] = field(default_factory=list)  # of a pool: what follows from x, which is at `tap`
    totals: list[Total] = field(default_factory=list)
    byte_flip: str = ""  # of a pool: the bits to flip in bytes so that the largest is the one that the extreme is of
    packed: list[str] = field(default_factory=list)  # a shorter `each_element` that only a whole gang can take

    def elements(self, is_gang: bool) -> list[str]:
        return self.packed if is_gang and self.packed else self.each_element


class _PassRenderer:
    def __init__(self, op: Op, one: Pass, isa: Isa) -> None:
        self.op, self.one, self.passes, self.loops = op, one, passes_of(op), PassLines()
        self.is_integer, self.slots = op.is_integer, operand_slots(op)
        self.kept = [step for earlier in self.passes.passes for step in earlier.stored]
        self.names: dict[int, str] = {}
        self.tapped: set[int] = set()
        for index in one.steps:
            self.define(index)
        for index in one.stored:
            self.loops.each_element.append(f"EACH {self.keep(index, self.names[index])}")
        self.loops.totals = [self.total(reduction) for reduction in one.reductions]
        if not one.reductions:
            for slot, result in zip(op.output_slots, self.passes.results, strict=True):
                self.write(slot, self.names[result])
            if isa.architecture:
                self.pack_codes()
        elif op.kind == "pool":
            self.loops.byte_flip = self.byte_flip(one.reductions[0])

    def declare(self, lines: list[str], line: str) -> None:
        if line not in lines:
            lines.append(line)

    def pointer(self, slot: Slot) -> str:
        """To the slot's row."""
        place = self.slots.index(slot)
        self.declare(
            self.loops.once, f"uint8_t *const slot{place} = operands[{place}].at; {printing.remark(slot.name)}"
        )
        if not slot.layout and slot not in self.op.output_slots:
            return f"slot{place}"
        self.declare(self.loops.once, f"const int64_t pitch{place} = operands[{place}].pitch;")
        self.declare(self.loops.each_row, f"uint8_t *const row{place} = slot{place} + r * pitch{place};")
        return f"row{place}"

    def load(self, slot: Slot) -> str:
        if slot.name not in self.passes.streamed:
            return printing.splat(printing.element(slot.dtype, self.pointer(slot), "0"), self.is_integer)
        return printing.read(slot.dtype, *self.place(slot), "LANES", self.is_integer)

    def place(self, slot: Slot) -> tuple[str, str]:
        """The array and the index of a vector."""
        if self.op.kind == "pool" and slot == self.op.x.slot:
            return "tap", "g * LANES"
        pointer, place, at = self.pointer(slot), self.slots.index(slot), "n"
        if slot != self.op.x.slot:
            self.declare(self.loops.once, f"const int64_t moves{place} = operands[{place}].moves;")
            at = f"(n & moves{place})"
        return pointer, f"{at} + g * LANES"

    def centred(self, index: int) -> Slot | None:
        """The codes that this step takes their own zero point off, if that is the same along a row."""
        step = self.passes.graph[index]
        if step.primitive != "sub" or self.is_integer or index in self.one.fetched:
            return None
        codes, zero_point = (self.passes.graph[argument] for argument in step.arguments)
        for tensor in self.op.inputs:
            is_own = tensor.zero_point and (codes.detail, zero_point.detail) == (tensor.name, tensor.zero_point.name)
            if is_own and tensor.dtype.size < 4 and "N" in codes.axes and "N" not in zero_point.axes:
                return tensor.slot
        return None

    def pack_codes(self) -> None:
        """Saturating instructions do all that follows the division, for the usual grid of bytes."""
        output, grid, graph = self.op.output, self.op.output.grid, self.passes.graph
        if not grid or output.dtype not in (U8, I8) or self.is_integer or output.name not in self.passes.streamed:
            return
        is_usual = grid.rounding == "half_even" and not grid.zero_point_first
        if not is_usual or (grid.low, grid.high) != (output.dtype.low, output.dtype.high):
            return
        # The program ends in `clamped + ROUNDER + (zero_point - ROUNDER)`, or with none in `- ROUNDER`.
        rounded, shift = graph[self.passes.results[0]].arguments
        zero_point = graph[shift].arguments[0] if output.zero_point else None
        value = rounded
        while graph[value].primitive != "if_nan":
            value = graph[value].arguments[graph[value].primitive != "add"]
        name = self.names.get(graph[value].arguments[0], "")
        if not name.endswith("[g]") or (zero_point is not None and "N" in graph[zero_point].axes):
            return
        lines, zero = self.loops.each_element, "splat(0.0f)" if zero_point is None else self.names[zero_point]
        end = next(place for place, line in enumerate(lines) if line.startswith(f"vf t{value}["))
        packing = f"quantize_{output.dtype}({self.pointer(output.slot)} + n, {name[:-3]}, {zero});"
        self.loops.packed = [*lines[:end], packing]

    def keep(self, index: int, value: str = "") -> str:
        """Stores a value for a later pass, or fetches it."""
        place, long = self.kept.index(index), "long_" * self.is_integer
        row = f"(r * {len(self.kept)} + {place}) * kept_pitch + LANES"
        self.declare(self.loops.once, "const int64_t kept_pitch = args->kept_pitch;")
        self.declare(self.loops.once, f"uint8_t *const kept = args->scratch + {iterator.PARTIAL_BYTES};")
        self.declare(self.loops.each_row, f"const int64_t kept{place} = {row};")
        arguments, kind = f"kept, kept{place} + n + g * LANES, LANES", "i64" if self.is_integer else "f32"
        return f"{long}write_{kind}({arguments}, {value});" if value else f"{long}read_{kind}({arguments})"

    def expression(self, index: int) -> str:
        step, is_pool = self.passes.graph[index], self.op.kind == "pool"
        if index in self.one.fetched:
            return self.keep(index)
        if codes := self.centred(index):
            return f"centred_{codes.dtype}({', '.join(self.place(codes))}, {self.names[step.arguments[1]]})"
        match step.primitive:
            case "constant":
                return printing.constant(step, self.is_integer)
            case "load":
                return self.load(next(slot for slot in self.slots if slot.name == step.detail))
            case "reduced":
                return "total[g]" if is_pool else printing.splat(f"reduced{step.detail}[r]", self.is_integer)
            case "count":
                return printing.splat("pool_rows[r].count" if is_pool else "columns", self.is_integer)
            case "position":
                return f"{'to_long' if self.is_integer else 'to_float'}(counted_from(n + g * LANES))"
        return printing.applied(step.primitive, [self.names[argument] for argument in step.arguments], self.is_integer)

    def define(self, index: int) -> None:
        step, loops, kind = self.passes.graph[index], self.loops, printing.vector_type(self.is_integer)
        expression, name = self.expression(index), f"t{index}"
        if "N" not in step.axes:
            self.names[index] = name
            (loops.each_row if step.axes else loops.once).append(f"const {kind} {name} = {expression};")
            return
        is_x = self.op.kind == "pool" and step.primitive == "load" and step.detail == self.op.x.name
        if is_x or self.tapped.intersection(step.arguments):
            self.tapped.add(index)
        self.names[index] = f"{name}[g]"
        readers = [other for other in self.one.steps if index in self.passes.graph[other].arguments]
        is_root = index in (*self.passes.results, *(reduction.value for reduction in self.one.reductions))
        if step.primitive == "load" and not is_root and all(map(self.centred, readers)):
            return
        lines = loops.each_tap if index in self.tapped else loops.each_element
        lines.append(f"{kind} {name}[GANG]; EACH {name}[g] = {expression};")

    def total(self, reduction: Reduction) -> Total:
        combine = reduction.combine
        far = (I64.low, I64.high) if self.is_integer else (float("-inf"), float("inf"))
        start = printing.number({"sum": 0, "max": far[0], "min": far[1]}[combine], self.is_integer)
        function = {"sum": "added", "max": "highest", "min": "lowest"}[combine]
        if self.is_integer:
            function = "long_" + combine.replace("sum", "add")
        elif combine != "sum" and (reduction.skips_nan or self.is_never_nan(reduction.value)):
            function += "_number"
        return Total(reduction.number, self.names[reduction.value], start, function, function == "added")

    def is_never_nan(self, index: int) -> bool:
        step = self.passes.graph[index]
        if step.primitive == "if_nan":
            return step.arguments[0] == step.arguments[2] and self.is_never_nan(step.arguments[1])
        return self.is_never_nan(step.arguments[0]) if step.primitive == "abs" else step.primitive == "constant"

    def byte_flip(self, reduction: Reduction) -> str:
        """Decoding keeps the order of codes, or with a negative scale turns it round."""
        x, graph = self.op.x, self.passes.graph
        if x.dtype not in (U8, I8) or reduction.combine == "sum" or (x.grid and x.grid.layout):
            return ""
        step, flip = graph[reduction.value], f"{0x80 * (x.dtype == I8) ^ 0xFF * (reduction.combine == 'min'):#x}"
        for primitive, slot in (("mul", x.scale), ("sub", x.zero_point)):
            if slot:
                if step.primitive != primitive or graph[step.arguments[1]].detail != slot.name:
                    return ""
                if slot.role == "scale":
                    flip += f" ^ ({self.names[step.arguments[1]]}[0] < 0 ? 0xff : 0)"
                step = graph[step.arguments[0]]
        return flip if (step.primitive, step.detail) == ("load", x.name) else ""

    def write(self, slot: Slot, value: str) -> None:
        grid, pointer = self.op.output.grid, self.pointer(slot)
        saturates = not grid or grid.saturate
        if slot.name in self.passes.streamed:
            line = printing.write(slot.dtype, pointer, "n + g * LANES", "LANES", value, self.is_integer, saturates)
            self.loops.each_element.append(f"EACH {line}")
        else:
            line = printing.write(slot.dtype, pointer, "0", "1", value, self.is_integer, saturates)
            self.loops.each_row.append(f"if (!args->column) {line}")
