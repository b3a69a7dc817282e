"""The iterator family: maps, gathers, scatters, reduces and pools. All share one iterator; each has a tile kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

from kgen.emitters.block_encoder import BlockEncoder
from kgen.emitters.c import printing, records
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels, PackerRunner, Variant, isa_of
from kgen.emitters.c.planner_records import IteratorKind, IteratorSet, IteratorVariant
from kgen.emitters.c.unit import kernel_unit, runtime_source
from kgen.emitters.source import Source
from kgen.emitters.target import Constants, PackedLayer, Packing
from kgen.ir.op import Op, Slot
from kgen.ir.passes import Pass, RowCall, as_pool, operand_slots, passes_of
from kgen.ir.printer import render_program
from kgen.ir.problem import MAX_AXES
from kgen.ir.program import Builder, Step, Value
from kgen.ir.quantize import Quantize
from kgen.ir.reductions import PARTIAL_SUMS, Stage
from kgen.ir.rows import own_widths, reads_output
from kgen.spec.dtypes import I8, I64, U8

_LOOKUP_STEPS = 4  # results that are wider than a byte are looked up one at a time, each as slowly as this many steps
_AHEAD_BYTES = 2048  # a program fills the processor's window, which then sees too few loads to hide their wait
_SUMMARIES = {"map": "A tile of a map.", "reduce": "Some rows of a reduce.", "pool": "Part of a line of a pool."}


class IteratorFamily:
    name = "iterator"
    is_dense = False

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        return op.kind in ("map", "reduce", "pool")

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        """They serve every shape and all strides."""
        sets = [iterator_kernels(op.with_x_dtype(dtype), ISAS[machine]) for dtype in op.x.choices or [op.x.dtype]]
        variants = (variant for kernels in sets for variant in kernels.variants)
        return [runtime_source(), *(source for variant in variants for source in variant().values())]

    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        return {}, {}

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        return iterator_kernels(op, isa_of(packed))


@lru_cache(maxsize=1024)
def iterator_kernels(op: Op, isa: Isa) -> LayerKernels:
    slots, passes = operand_slots(op), passes_of(op)
    variants = [_variant(op, isa, IteratorKind[op.kind.upper()] if passes.passes else IteratorKind.COPY)]
    if pool := as_pool(op):
        variants.append(_variant(pool, isa, IteratorKind.POOLED_REDUCE))
    maps_bytes = op.kind == "map" and bool(passes.passes and op.x.layout) and op.x.dtype.size == 1
    may_use_table = maps_bytes and (op.output.dtype.size == 1 or passes.steps > _LOOKUP_STEPS * isa.lanes)
    index, sized = slots.index(op.index.slot) if op.index else 0, _mask(slots, own_widths(op))
    iterator = IteratorSet(index, may_use_table and not op.is_scatter, op.is_scatter, reads_output(op), sized)
    return LayerKernels(op, isa, slots, variants, iterator=iterator)


def _variant(op: Op, isa: Isa, kind: IteratorKind) -> Variant:
    passes, value_bytes = passes_of(op), 8 if op.is_integer else 4
    streamed = _mask(slots := operand_slots(op), [slot for slot in slots if slot.name in passes.streamed])
    record = IteratorVariant(kind, passes.steps, passes.tap_steps, passes.kept, value_bytes, passes.has_parts, streamed)
    return record, partial(_sources, op, isa, kind == IteratorKind.POOLED_REDUCE)


def _mask(slots: Sequence[Slot], chosen: Collection[Slot]) -> int:
    return sum(1 << number for number, slot in enumerate(slots) if slot in chosen)


def _sources(op: Op, isa: Isa, is_pooled: bool = False) -> dict[str, Source]:
    """By the job's name for each function. With `is_pooled` the op is from `as_pool`, and sums in a reduce's order."""
    return {"run": _iterator(isa)} | ({"kernel": _kernel(op, isa, is_pooled)} if passes_of(op).passes else {})


@cache
def _iterator(isa: Isa) -> Source:
    heading = ["Iterates over the tiles of a map, a reduce or a pool."]
    return kernel_unit(["iterator"], heading, isa, "iterator", axes=MAX_AXES)


@lru_cache(maxsize=1024)
def _kernel(op: Op, isa: Isa, is_pooled: bool) -> Source:
    passes = passes_of(op)
    gang = printing.gang_for((one.program for one in passes.passes), 1 if op.is_integer else records.GANG)
    context = {
        "passes": [_PassRenderer(op, one, isa).loops for one in passes.passes],
        "gang": gang,
        "vector": "vl" if op.is_integer else "vf",
        "number": "int64_t" if op.is_integer else "float",
        "long": "long_" * op.is_integer,
        "has_parts": passes.has_parts,
        "is_pooled": is_pooled,
        "sizes": (op.x.dtype.size, op.output.dtype.size * (op.output.name in passes.streamed)),
        "streams": [(i, slot.dtype.size) for i, slot in enumerate(operand_slots(op)) if _is_stream(op, slot)],
        "ahead_bytes": _AHEAD_BYTES,
        "partial_sums": PARTIAL_SUMS,
        "row_calls": passes.row_calls,
        "rotations": dict.fromkeys(_rotation(op, call) for call in passes.row_calls if call.stage.tables),
        "encoder": op.encodes and BlockEncoder(op.encodes),
    }
    layouts = (f"{slot.name}: {slot.dtype}[{', '.join(slot.layout)}]" for slot in operand_slots(op))
    words = [*dict.fromkeys([op.kind, op.name]), op.x.dtype, op.encodes.format.name if op.encodes else op.output.dtype]
    return kernel_unit(words, [_SUMMARIES[op.kind], *layouts], isa, f"{op.kind}_tile", **context)


def _rotation(op: Op, call: RowCall) -> tuple[str, ...]:
    """Its function, and the types of its tables."""
    dtypes = {slot.name: slot.dtype.name for slot in op.input_slots}
    return call.stage.function, *map(dtypes.__getitem__, call.stage.tables)


def _is_stream(op: Op, slot: Slot) -> bool:
    """Whether it is likely to be as large as the output."""
    is_as_large = len(slot.layout) >= len(op.output.layout) and slot not in op.destinations
    return is_as_large and slot.name in passes_of(op).streamed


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
    row_calls: list[str] = field(default_factory=list)  # each for the row `r`, once the pass has gone over all rows
    packed: list[str] = field(default_factory=list)  # a shorter `each_element` that only a whole gang can take

    def elements(self, is_gang: bool) -> list[str]:
        return self.packed if is_gang and self.packed else self.each_element


class _PassRenderer:
    def __init__(self, op: Op, one: Pass, isa: Isa) -> None:
        self.op, self.passes, self.loops = op, passes_of(op), PassLines()
        self.is_integer, self.slots = op.is_integer, operand_slots(op)
        self.prefix = "tap" if op.kind == "pool" and one.stages else "t"  # a pool's two passes share a scope
        self.tapped: set[int] = set()
        self.lines_up_to: dict[str, int] = {}  # in `each_element`, by the name of a value
        is_last = not (one.stages or one.row_calls)
        if one.is_selected:
            self.loops.once.append("const int64_t columns = operands[OPERAND_Y].width;")
        builder = Builder(op.is_integer)
        results = builder.add(one.program, self.centred)
        packed = self.packed_operands(results[0]) if isa.architecture and is_last else ()
        names = render_program(builder.finish(*results, *packed), printing.DIALECT, self)
        for place, name in zip(one.stored, names[len(results) - len(one.stored) :], strict=False):
            self.loops.each_element.append(f"EACH {self.keep(place, name)}")
        self.loops.totals = [self.total(*stage, name) for stage, name in zip(one.stages, names, strict=False)]
        if packed:
            quotient, zero_point = names[len(results) :]
            call = f"{self.pointer(op.output.slot)} + n, {quotient.removesuffix('[g]')}, {zero_point}"
            lines = self.loops.each_element[: self.lines_up_to[quotient]]
            self.loops.packed = [*lines, f"quantize_{op.output.dtype}({call});"]
        self.loops.row_calls = list(map(self.row_call, one.row_calls))
        if is_last:
            for slot, name in zip(op.output_slots, names, strict=False):
                self.write(slot, name)
        elif op.kind == "pool":
            self.loops.byte_flip = self.byte_flip(one.stages[0][1])

    def add(self, lines: list[str], line: str) -> None:
        if line not in lines:
            lines.append(line)

    def number_of(self, slot: Slot, is_read: bool) -> int:
        return len(self.slots) - 1 if is_read and slot == self.op.output.slot else self.slots.index(slot)

    def pointer(self, slot: Slot, is_read: bool = False) -> str:
        """To the slot's row."""
        place = self.number_of(slot, is_read)
        self.add(self.loops.once, f"uint8_t *const slot{place} = operands[{place}].at; {printing.remark(slot.name)}")
        if not slot.layout and slot not in self.op.output_slots:
            return f"slot{place}"
        self.add(self.loops.once, f"const int64_t pitch{place} = operands[{place}].pitch;")
        self.add(self.loops.each_row, f"uint8_t *const row{place} = slot{place} + r * pitch{place};")
        return f"row{place}"

    def load(self, slot: Slot) -> str:
        if slot.name not in self.passes.streamed:
            return printing.splat(printing.element(slot.dtype, self.pointer(slot, True), "0"), self.is_integer)
        return printing.read(slot.dtype, *self.place(slot), "LANES", self.is_integer)

    def place(self, slot: Slot) -> tuple[str, str]:
        """The array and the index of a vector."""
        if self.op.kind == "pool" and slot == self.op.x.slot:
            return "tap", "g * LANES"
        pointer, place, at = self.pointer(slot, True), self.number_of(slot, True), "n"
        if slot != self.op.x.slot:
            self.add(self.loops.once, f"const int64_t moves{place} = operands[{place}].moves;")
            at = f"(n & moves{place})"
        return pointer, f"{at} + g * LANES"

    def centred(self, step: Step, arguments: Sequence[Value]) -> Value | None:
        """Short codes less their own zero point are one step, if that is the same along a row."""
        if step.primitive != "sub" or self.is_integer:
            return None
        codes, zero_point = arguments
        for tensor in self.op.inputs:
            is_own = tensor.zero_point and (codes.step.detail, zero_point.step.detail) == (
                tensor.name,
                tensor.zero_point.name,
            )
            if is_own and tensor.dtype.size < 4 and "N" in codes.step.axes and "N" not in zero_point.step.axes:
                return codes.builder.step(Step("centred", (zero_point.index,), tensor.name, step.axes))
        return None

    def packed_operands(self, result: Value) -> tuple[Value, ...]:
        """The quotient and the zero point, if saturating instructions can do all the rest of a `quantize`."""
        quantize = Quantize.of(result.step, result.builder.arguments(result))
        if not quantize or not quantize.to.fills_a_byte or quantize.to.zero_point_first:
            return ()
        quotient, zero_point = quantize.quotient(), quantize.zero_point or result.builder.value(0)
        is_streamed = self.op.output.name in self.passes.streamed and "N" in quotient.step.axes
        return (quotient, zero_point) if is_streamed and "N" not in zero_point.step.axes else ()

    def kept_row(self, place: object) -> str:
        return f"(r * {self.passes.kept} + {place}) * kept_pitch + LANES"

    def operand(self, name: str) -> str:
        return f"operands[{[slot.name for slot in self.slots].index(name)}]"

    def row_call(self, call: RowCall) -> str:
        function, number = call.stage.function, "int64_t" if self.is_integer else "float"
        row, results = (f"({number} *)kept + {self.kept_row(place)}" for place in (call.source, call.result))
        if function == "hadamard":
            return f"hadamard_row({row}, columns, {call.stage.block or 'columns'});"
        if call.stage.tables:
            cos, sin = map(self.operand, call.stage.tables)
            tables = f"{cos}.at + r * {cos}.pitch, {sin}.at + r * {sin}.pitch, {cos}.width"
            return f"{'_'.join(_rotation(self.op, call))}_row({row}, {tables});"
        if function == "encode" and self.op.encodes:
            peak = f"*(const float *){self.operand(self.op.encodes.peak)}.at" if self.op.encodes.peak else "0"
            return f"encode_row({row}, columns, {peak}, operands[OPERAND_Y].at + r * operands[OPERAND_Y].pitch);"
        return f"{function}_row({row}, columns, {results}, operands[OPERAND_Y].width);"

    def keep(self, place: object, value: str = "") -> str:
        """Stores a value for a later pass, or fetches it."""
        long, row = "long_" * self.is_integer, self.kept_row(place)
        self.add(self.loops.once, "const int64_t kept_pitch = args->kept_pitch;")
        self.add(self.loops.once, f"uint8_t *const kept = args->scratch + {records.PARTIAL_BYTES};")
        self.add(self.loops.each_row, f"const int64_t kept{place} = {row};")
        arguments, kind = f"kept, kept{place} + n + g * LANES, LANES", "i64" if self.is_integer else "f32"
        return f"{long}write_{kind}({arguments}, {value});" if value else f"{long}read_{kind}({arguments})"

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        is_pool = self.op.kind == "pool"
        match step.primitive:
            case "kept":
                return self.keep(step.detail)
            case "reduced":
                return "total[g]" if is_pool else printing.splat(f"reduced{step.detail}[r]", self.is_integer)
            case "count":
                return printing.splat("pool_rows[r].count" if is_pool else "columns", self.is_integer)
            case "position":
                return f"{'to_long' if self.is_integer else 'to_float'}(counted_from(n + g * LANES))"
        slot = next(slot for slot in self.slots if slot.name == step.detail)
        if step.primitive == "centred":
            return f"centred_{slot.dtype}({', '.join([*self.place(slot), *arguments])})"
        return self.load(slot)

    def declare(self, index: int, step: Step, expression: str) -> str:
        loops = self.loops
        line, name = printing.declaration(f"{self.prefix}{index}", expression, self.is_integer, "N" in step.axes)
        if "N" not in step.axes:
            (loops.each_row if step.axes else loops.once).append(line)
        elif (self.op.kind == "pool" and step.detail == self.op.x.name) or self.tapped.intersection(step.arguments):
            self.tapped.add(index)
            loops.each_tap.append(line)
        else:
            loops.each_element.append(line)
            self.lines_up_to[name] = len(loops.each_element)
        return name

    def total(self, number: int, stage: Stage, value: str) -> Total:
        combine = stage.combine
        far = (I64.low, I64.high) if self.is_integer else (float("-inf"), float("inf"))
        start = printing.DIALECT.constant({"sum": 0, "max": far[0], "min": far[1]}[combine], self.is_integer)
        function = {"sum": "added", "max": "highest", "min": "lowest"}[combine] + "_number" * stage.skips_nan
        if self.is_integer:
            function = "long_" + combine.replace("sum", "add")
        return Total(number, value, start, function, function == "added")

    def byte_flip(self, stage: Stage) -> str:
        """Decoding keeps the order of codes, or with a negative scale turns it round."""
        x, steps = self.op.x, stage.program.steps
        if x.dtype not in (U8, I8) or stage.combine == "sum" or (x.grid and x.grid.axes):
            return ""
        step, flip = steps[-1], f"{0x80 * (x.dtype == I8) ^ 0xFF * (stage.combine == 'min'):#x}"
        for primitive, slot in (("mul", x.scale), ("sub", x.zero_point)):
            if slot:
                if step.primitive != primitive or steps[step.arguments[1]].detail != slot.name:
                    return ""
                if slot.role == "scale":
                    flip += f" ^ ({printing.element(slot.dtype, self.pointer(slot), '0')} < 0 ? 0xff : 0)"
                step = steps[step.arguments[0]]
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
