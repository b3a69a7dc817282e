"""The epilogue of a contraction or a convolution: a matmul's, over slots that have strides."""

from dataclasses import dataclass, field, replace

from kgen.emitters.c import printing
from kgen.emitters.c.epilogue import COLUMN_SUMS, OFFSET, W_ZERO_POINT, CEpilogue, extra_slots
from kgen.emitters.c.igemm_method import IgemmArithmetic
from kgen.ir.axes import as_matmul
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import ROUNDER, Builder, Program, Step, Value
from kgen.packing.offsets import Folding
from kgen.spec.dtypes import F32, I32, DType

_FIRST_EXTRA = 6  # after x, the weights, y, the loops and the two zero points


def finish_slots(op: Op, folding: Folding, is_folded: bool) -> tuple[Slot, ...]:
    """What the epilogue reads, with the layouts of `as_matmul`. `is_folded` says that `prepare` made the offsets."""
    slots = extra_slots(as_matmul(op), folding)
    return tuple(slot for slot in slots if is_folded or slot not in (OFFSET, COLUMN_SUMS, W_ZERO_POINT))


@dataclass
class StridedCode(CEpilogue):
    plain: list[str] = field(default_factory=list)  # what must hold for whole vectors to be read where they lie
    sizes: set[int] = field(default_factory=set)  # of the elements that are gathered

    def _address(self, slot: Slot) -> tuple[str, str]:
        """Of the vector or the element, and the bytes between its columns."""
        index = str(_FIRST_EXTRA + self.slots.index(slot)) if slot in self.slots else "SLOT_Y"
        name, steps = f"slot{index}" if index.isdigit() else "y", f"piece->steps[{index}]"
        lines = [f"uint8_t *const {name} = (uint8_t *)slots[{index}]; {printing.remark(slot.name)}"]
        address, column = name, f"{name}_column"
        if "M" in slot.layout:
            lines.append(f"const int64_t {name}_row = {steps}.row;")
            address += f" + (m + g) * {name}_row"
        if "N" in slot.layout:
            known = f"is_plain ? {slot.dtype.size} : " * ("M" in slot.layout)
            lines.append(f"const int64_t {column} = {known}{steps}.lane;")
            address += f" + n * {column}"
            self.sizes.add(slot.dtype.size)
        if lines[0] not in self.pointers:
            self.pointers += lines
            self.plain += [f"{steps}.lane == {slot.dtype.size}"] * (len(slot.layout) == 2)
        return address, column

    def _vector(self, slot: Slot) -> str:
        address, column = self._address(slot)
        return f"gathered{slot.dtype.size}(spare, {address}, {column}, count)"

    def scalar(self, slot: Slot) -> str:
        return printing.element(slot.dtype, f"({self._address(slot)[0]})", "0")

    def read(self, slot: Slot) -> str:
        if "N" not in slot.layout:
            return printing.splat(self.scalar(slot), self.is_integer)
        return printing.read(slot.dtype, self._vector(slot), "0", "LANES", self.is_integer)

    def integers(self, name: str, slot: Slot) -> str:
        return self.columns(name, f"load({self._vector(slot)})")

    def columns(self, name: str, expression: str) -> str:
        self.each_column.append(f"const vu {name} = {expression};")
        return name

    def write(self, op: Op, value: str, dtype: DType) -> None:
        grid = op.output.grid
        self.store(op, printing.write(dtype, "to", "0", "LANES", value, self.is_integer, not grid or grid.saturate))

    def store(self, op: Op, line: str) -> None:
        """`line` writes a whole vector at `to`."""
        (address, column), size = self._address(op.output.slot), op.output.dtype.size
        self.each_element += [
            "EACH {",
            f"    uint8_t *const at = {address}, *const to = {column} == {size} && count == LANES ? at : spare;",
            f"    {line}",
            f"    if ({column} != {size} || count != LANES) copy_apart{size}(at, {column}, spare, {size}, count);",
            "}",
        ]


def _correct(code: StridedCode, op: Op, arithmetic: IgemmArithmetic, folding: Folding, is_folded: bool) -> None:
    """The terms of `kgen.packing.offsets`, which come from `prepare` or else from packing the RHS block."""
    zero = [f"(uint32_t){code.scalar(op.x.zero_point)}"] if folding.x_zero_point and op.x.zero_point else []
    if is_folded:
        code.each_row.append(f"EACH sum[g] += {code.integers('offset', OFFSET)};")
    elif shift := arithmetic.x_shift(op.x.dtype):
        zero.append(f"(uint32_t){shift}")
    if zero:
        sums = "column_sums"
        _ = code.integers(sums, COLUMN_SUMS) if is_folded else code.columns(sums, "load(piece->column_sums + n)")
        code.each_row.append(f"EACH sum[g] -= {sums} * ({' + '.join(zero)});")
    if folding.row_sums:
        name = "w_zero_point"
        _ = code.integers(name, W_ZERO_POINT) if is_folded else code.columns(name, "load(piece->w_zero + n)")
        code.pointers.append("const uint32_t *const row_sums = piece->row_sums;")
        code.each_row.append(f"EACH sum[g] -= {name} * row_sums[m + g];")


def _before_rounding(op: Op, program: Program) -> Program | None:
    """For short codes that round half to even: the program up to where it has added ROUNDER.

    The low bits of that float are the code less its zero point. Those of a NaN that arithmetic made are 0, which is
    right too. So NaN is not tested for, unless one could come in with bits of its own. A grid that adds its
    zero point before rounding leaves the whole code in those bits, and so always needs the test.
    """
    output, grid = op.output, op.output.grid
    if not (grid and output.dtype.is_integer and output.dtype.size < 4 and not program.is_integer):
        return None
    if grid.rounding != "half_even" or not (output.zero_point or grid.low <= 0 <= grid.high):
        return None
    rounded = program.steps[-1].arguments[0]
    assert program.steps[program.steps[rounded].arguments[1]].detail == ROUNDER
    has_floats = op.sum_type == F32 or any(not tensor.dtype.is_integer for tensor in op.extras)
    is_tested = has_floats or grid.zero_point_first
    test = max(index for index, step in enumerate(program.steps) if step.primitive == "if_nan")
    builder, values = Builder(), list[Value]()
    for index, step in enumerate(program.steps):
        moved: Step = replace(step, arguments=tuple(values[argument].index for argument in step.arguments))
        values.append(values[step.arguments[0]] if index == test and not is_tested else builder.step(moved))
    return builder.finish(values[rounded])


def finish_code(nest: Op, arithmetic: IgemmArithmetic, folding: Folding, is_folded: bool) -> StridedCode:
    op, plan, is_long = as_matmul(nest), epilogue(nest), arithmetic.kind == "longs"
    is_integer = plan.program.is_integer if plan.program else is_long or op.output.dtype != I32
    code = StridedCode(finish_slots(nest, folding, is_folded), "M", is_integer)
    if not arithmetic.is_centred:
        _correct(code, op, arithmetic, folding, is_folded)
    bias = code.integers("bias", plan.bias.slot) if folding.wide_bias and plan.bias else None
    if is_integer or is_long:
        total = "sum[g]" if is_long else "to_long(sum[g])"
        total = f"long_add({total}, to_long({bias}))" if bias else total
        total = total if is_integer else f"long_to_float({total})"
    elif plan.program is None:
        code.write(op, f"(vf)saturated_sum(sum[g], {bias})" if bias else "(vf)sum[g]", F32)  # moves bits as they are
        return code
    else:
        total = f"wide_sum(sum[g], {bias})" if bias else "(vf)sum[g]" if op.sum_type == F32 else "to_float(sum[g])"
    if plan.program and (shorter := _before_rounding(op, plan.program)):
        bits = f"(vu){code.run(op, shorter, total)}"
        if (zero := op.output.zero_point) and op.output.grid and not op.output.grid.zero_point_first:
            bits += f" + to_integer({code.define('y_zero_point', ''.join(zero.layout), code.read(zero))})"
        code.store(op, f"narrow{8 * op.output.dtype.size}(to, {bits});")
        return code
    if plan.program:
        total = code.run(op, plan.program, total)
    elif op.output.dtype == I32:
        total = f"long_min(long_max({total}, long_splat(INT32_MIN)), long_splat(INT32_MAX))"
    code.write(op, total, op.output.dtype)
    return code
