"""Renders an op's epilogue in vector C, each step in the outermost loop that it can stand in.

A program is one long chain of dependent steps. So the innermost loop takes a *gang* of vectors through it in step,
which keeps the processor's pipelines full.
"""

from dataclasses import dataclass, field

from kgen.emitters.c import printing
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.packing.offsets import Folding
from kgen.spec.dtypes import F32, I32, I64, DType

# Arrays that `prepare` folds. No slot of a spec can have such a name.
OFFSET, COLUMN_SUMS, W_ZERO_POINT = (Slot(f"folded {name}", I32, ("N",)) for name in ("offset", "sums", "zero"))

_FIRST_EXTRA = 3


def extra_slots(op: Op, folding: Folding | None) -> tuple[Slot, ...]:
    """The slots after y. `folding` is None unless the op is a matmul of integers."""
    plan = epilogue(op)
    names = list(plan.program.loads if plan.program else ())
    folded = []
    if folding:
        folded = [OFFSET, *[COLUMN_SUMS] * folding.x_zero_point, *[W_ZERO_POINT] * folding.row_sums]
        if folding.x_zero_point and op.x.zero_point:
            names.append(op.x.zero_point.name)
        if folding.wide_bias and plan.bias:
            names.append(plan.bias.name)
    slots = (slot for slot in (*op.input_slots, *op.output_slots[1:]) if slot.name in names and slot != op.x.slot)
    return (*folded, *slots)


@dataclass
class CEpilogue:
    """Statements by loop. They may read `m`, `n`, `count` and `width`, and a matmul's `sum[g]`."""

    slots: tuple[Slot, ...]
    gang_axis: str  # along which the vectors of a gang, counted by `g`, follow one another
    is_integer: bool = False  # the values are of 64 bits
    pointers: list[str] = field(default_factory=list)
    once: list[str] = field(default_factory=list)
    each_column: list[str] = field(default_factory=list)
    each_row: list[str] = field(default_factory=list)
    each_element: list[str] = field(default_factory=list)

    def level(self, axes: str) -> list[str]:
        return {"": self.once, "N": self.each_column, "M": self.each_row, "MN": self.each_element}[axes]

    def define(self, name: str, axes: str, expression: str) -> str:
        kind = printing.vector_type(self.is_integer)
        if self.gang_axis not in axes:
            self.level(axes).append(f"const {kind} {name} = {expression};")
            return name
        self.level(axes).append(f"{kind} {name}[GANG]; EACH {name}[g] = {expression};")
        return f"{name}[g]"

    def index(self, layout: tuple[str, ...]) -> str:
        m, n = ("(m + g)", "n") if self.gang_axis == "M" else ("m", "n + g * LANES")
        return {"": "0", "M": m, "N": n, "MN": f"{m} * width + {n}"}["".join(layout)]

    def pointer(self, slot: Slot, fixed: str = "") -> str:
        index = fixed or (str(_FIRST_EXTRA + self.slots.index(slot)) if slot in self.slots else "SLOT_X")
        name = f"slot{index}" if index.isdigit() else index[-1].lower()
        line = f"void *const {name} = slots[{index}]; {printing.remark(slot.name)}"
        if line not in self.pointers:
            self.pointers.append(line)
        return name

    def scalar(self, slot: Slot) -> str:
        return printing.element(slot.dtype, self.pointer(slot), self.index(slot.layout))

    def read(self, slot: Slot) -> str:
        if "N" not in slot.layout:
            return printing.splat(self.scalar(slot), self.is_integer)
        return printing.read(slot.dtype, self.pointer(slot), self.index(slot.layout), "count", self.is_integer)

    def integers(self, name: str, slot: Slot) -> str:
        self.each_column.append(f"const vu {name} = (vu)read_f32({self.pointer(slot)}, n, count);")
        return name

    def run(self, op: Op, program: Program, total: str = "") -> str:
        """Adds the program's steps, and returns the name of its result."""
        by_name = {slot.name: slot for slot in (*op.input_slots, *op.output_slots[1:])}

        names: list[str] = []

        def rendered(step: Step) -> str:
            if step.primitive == "constant":
                return printing.constant(step, self.is_integer)
            if step.primitive == "load":
                return self.read(by_name[str(step.detail)])
            if step.primitive == "sum":
                return total
            return printing.applied(step.primitive, [names[argument] for argument in step.arguments], self.is_integer)

        for index, step in enumerate(program.steps):
            names.append(self.define(f"t{index}", step.axes, rendered(step)))
        return names[-1]

    def write(self, op: Op, value: str, dtype: DType) -> None:
        y, at, grid = self.pointer(op.output.slot, "SLOT_Y"), self.index(("M", "N")), op.output.grid
        line = printing.write(dtype, y, at, "count", value, self.is_integer, not grid or grid.saturate)
        self.each_element.append(f"EACH {line}")


def matmul_code(op: Op, folding: Folding | None) -> CEpilogue:
    plan = epilogue(op)
    is_integer = plan.program.is_integer if plan.program else op.output.dtype == I64
    code = CEpilogue(extra_slots(op, folding), "M", is_integer)
    bias = None
    if folding:
        code.each_row.append(f"EACH sum[g] += {code.integers('offset', OFFSET)};")
        if folding.x_zero_point and op.x.zero_point:
            sums = code.integers("column_sums", COLUMN_SUMS)
            code.each_row.append(f"EACH sum[g] -= {sums} * (uint32_t){code.scalar(op.x.zero_point)};")
        if folding.row_sums:
            zero = code.integers("w_zero_point", W_ZERO_POINT)
            code.each_row.append(f"EACH sum[g] -= {zero} * splat_word(step->x + (r + g + 1) * step->x_bytes - 4);")
        if folding.wide_bias and plan.bias:
            bias = code.integers("bias", plan.bias.slot)
    if is_integer:
        total = f"long_add(to_long(sum[g]), to_long({bias}))" if bias else "to_long(sum[g])"
        code.write(op, code.run(op, plan.program, total) if plan.program else total, op.output.dtype)
    elif plan.program is None:
        exact = f"saturated_sum(sum[g], {bias})" if bias else "sum[g]"
        code.write(op, f"(vf){exact}", F32)  # which moves bits as they are
    else:
        total = f"wide_sum(sum[g], {bias})" if bias else "to_float(sum[g])" if folding else "(vf)sum[g]"
        code.write(op, code.run(op, plan.program, total), op.output.dtype)
    return code
