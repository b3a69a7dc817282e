"""The epilogue of a GEMM in vector C, with each step in the outermost loop that it can stand in.

A program is one long chain of dependent steps. So the innermost loop takes a *gang* of rows through it in step, which
keeps the processor's pipelines full. A dense GEMM and an implicit one differ only in how they find a slot's strides.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kgen.emitters.c import printing
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.unit import kernel_unit, shared_name
from kgen.emitters.offsets import Folding
from kgen.emitters.source import Source
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.printer import render_program
from kgen.ir.program import ROUNDER, Step, Value, rewritten
from kgen.ir.quantize import Quantize
from kgen.spec.dtypes import F32, I32, DType

# Arrays that `prepare` folds. No slot of a spec can have such a name.
OFFSET, COLUMN_SUMS, W_ZERO_POINT = (Slot(f"folded {name}", I32, ("N",)) for name in ("offset", "sums", "zero"))


def extra_slots(op: Op, folding: Folding | None, is_folded: bool = True) -> tuple[Slot, ...]:
    """What the epilogue reads. `folding` is None unless the sums are integers; `is_folded` says that `prepare` made
    the offsets. The op's layouts are in M and N."""
    plan = epilogue(op)
    names = list(plan.program.loads if plan.program else ())
    folded = []
    if folding:
        folded = [OFFSET, *[COLUMN_SUMS] * folding.x_zero_point, *[W_ZERO_POINT] * folding.row_sums] * is_folded
        if folding.x_zero_point and op.x.zero_point:
            names.append(op.x.zero_point.name)
        if folding.wide_bias and plan.bias:
            names.append(plan.bias.name)
    return (*folded, *(slot for slot in op.input_slots if slot.name in names and slot != op.x.slot))


class Addressing(NamedTuple):
    """How the slots of a fused GEMM differ from dense matrices and vectors. Each is by name."""

    is_indexed: bool = False  # the rows of a tile are those of one expert, from anywhere in the output
    by_token: frozenset[str] = frozenset()
    by_expert: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()  # sums that lie in the task's scratch, in this order


_DENSE = Addressing()


def dense_epilogue(op: Op, isa: Isa, folding: Folding | None, addressing: Addressing = _DENSE) -> Source:
    code = _EpilogueLines(op, extra_slots(op, folding), is_dense=True, is_long=False, addressing=addressing)
    if folding:
        code.correct(folding, x_shift=0)
    return code.unit(isa, folding, gang=6 if isa.registers == 32 else 4)


def strided_epilogue(op: Op, isa: Isa, folding: Folding, is_folded: bool, x_shift: int | None, is_long: bool) -> Source:
    """`x_shift` is None if the zero points were taken off before the products. With `is_long`, sums have 64 bits."""
    code = _EpilogueLines(op, extra_slots(op, folding, is_folded), is_dense=False, is_long=is_long)
    if x_shift is not None:
        code.correct(folding, 0 if is_folded else x_shift)
    return code.unit(isa, folding, gang=2 if code.is_integer else 4)


class _EpilogueLines:
    """Statements by loop. They may read the row `m + g` of the tile, its column `n`, `count` and `sum[g]`."""

    def __init__(
        self, op: Op, slots: tuple[Slot, ...], is_dense: bool, is_long: bool, addressing: Addressing = _DENSE
    ) -> None:
        self.op, self.slots, self.is_dense, self.is_long, self.addressing = op, slots, is_dense, is_long, addressing
        program = epilogue(op).program
        self.is_integer = program.is_integer if program else is_long or op.output.dtype != I32
        self.sum_type, kind, load = ("uint64_t", "vl", "long_load") if is_long else ("uint32_t", "vu", "load")
        self.total = ""  # the sum with its bias, in the program's type
        self.pointers: list[str] = []
        self.once: list[str] = []
        self.each_column: list[str] = []
        self.each_row = [f"{kind} sum[GANG]; EACH sum[g] = {load}(sums + (m + g) * sums_pitch);"]
        self.each_element: list[str] = []
        self.plain: list[str] = []  # what must hold for whole vectors to be read where they lie
        self.sizes: set[int] = set()  # of the elements that are read or written as vectors

    def unit(self, isa: Isa, folding: Folding | None, gang: int) -> Source:
        self.finish(bool(folding and folding.wide_bias), "narrow8_rows" in isa.operations)
        op, kind = self.op, "epilogue" if self.is_dense else "igemm_epilogue"
        layouts = (f"{slot.name}: {slot.dtype}[{', '.join(slot.layout)}]" for slot in (op.output.slot, *self.slots))
        gang = printing.gang_for(filter(None, [epilogue(op).program]), gang)
        heading = ["Turns a tile of sums into outputs.", *layouts]
        return kernel_unit([kind, shared_name(op), op.output.dtype], heading, isa, "epilogue", code=self, gang=gang)

    def address(self, slot: Slot) -> tuple[str, str]:
        """Of the vector or the element, and the bytes between its columns."""
        size, first_extra = slot.dtype.size, 3 if self.is_dense else 5
        index = str(first_extra + self.slots.index(slot)) if slot in self.slots else "SLOT_Y"
        name, strides = f"slot{index}" if index.isdigit() else "y", f"args->strides[{index}]"
        has_rows, has_columns, start = "M" in slot.layout, "N" in slot.layout, ""
        base, at, (is_indexed, by_token, by_expert, kept) = (
            f"(uint8_t *)args->slots[{index}]",
            "(m + g)",
            self.addressing,
        )
        if slot.name in kept:
            base, row, column = (
                f"args->kept + {kept.index(slot.name)} * args->kept_width",
                "args->kept_pitch",
                str(size),
            )
        elif self.is_dense:
            row, column = f"{size} * args->width" if has_columns else str(size), str(size)
            start = f" + args->row * {name}_row" * (has_rows and not is_indexed)
            start += f" + args->expert * {row}" * (slot.name in by_expert)
            start += f" + args->column * {name}_column" * has_columns
            if is_indexed:
                at = "args->row_ids[m + g]" + " / args->slot_count" * (slot.name in by_token)
        else:
            row, column = f"{strides}.row", f"is_plain ? {size} : " * has_rows + f"{strides}.lane"
        line = f"uint8_t *const {name} = {base}{start}; {printing.remark(slot.name)}"
        if line not in self.pointers:
            self.pointers += [f"const int64_t {name}_row = {row};"] * has_rows
            self.pointers += [*[f"const int64_t {name}_column = {column};"] * has_columns, line]
            self.plain += [f"{strides}.lane == {size}"] * (has_rows and has_columns)
            self.sizes |= {size} if has_columns else set()
        return name + f" + {at} * {name}_row" * has_rows + f" + n * {name}_column" * has_columns, f"{name}_column"

    def vector(self, slot: Slot) -> str:
        address, column = self.address(slot)
        return f"gathered{slot.dtype.size}(spare, {address}, {column}, count)"

    def scalar(self, slot: Slot) -> str:
        return printing.element(slot.dtype, f"({self.address(slot)[0]})", "0")

    def read(self, slot: Slot) -> str:
        if "N" not in slot.layout:
            return printing.splat(self.scalar(slot), self.is_integer)
        return printing.read(slot.dtype, self.vector(slot), "0", "LANES", self.is_integer)

    def integers(self, name: str, slot: Slot, otherwise: str = "") -> str:
        """One for each column: from the slot, or if that was not folded, from what pack_rhs left."""
        self.each_column.append(f"const vu {name} = load({self.vector(slot) if slot in self.slots else otherwise});")
        return name

    def correct(self, folding: Folding, x_shift: int) -> None:
        """Takes the zero points off the sums, by the terms that `fold_offsets` describes."""
        zero_point = self.op.x.zero_point if folding.x_zero_point else None
        zero = [f"(uint32_t){term}" for term in (zero_point and self.scalar(zero_point), x_shift) if term]
        if OFFSET in self.slots:
            self.each_row.append(f"EACH sum[g] += {self.integers('offset', OFFSET)};")
        if zero:
            sums = self.integers("column_sums", COLUMN_SUMS, "args->column_sums + n")
            self.each_row.append(f"EACH sum[g] -= {sums} * ({' + '.join(zero)});")
        if folding.row_sums:
            w_zero = self.integers("w_zero_point", W_ZERO_POINT, "args->w_zero + n")
            self.pointers.append("const uint8_t *const row_sums = args->row_sums;")
            self.pointers.append("const int64_t row_sums_pitch = args->row_sums_pitch;")
            self.each_row.append(f"EACH sum[g] -= {w_zero} * splat_word(row_sums + (m + g) * row_sums_pitch);")

    def finish(self, has_wide_bias: bool, narrows_rows: bool) -> None:
        op, plan = self.op, epilogue(self.op)
        bias = self.integers("bias", plan.bias.slot) if has_wide_bias and plan.bias else None
        if self.is_integer or self.is_long:
            total = "sum[g]" if self.is_long else "to_long(sum[g])"
            total = f"long_add({total}, to_long({bias}))" if bias else total
            total = total if self.is_integer else f"long_to_float({total})"
        elif plan.program is None:
            self.write(f"(vf)saturated_sum(sum[g], {bias})" if bias else "(vf)sum[g]", F32)  # moves bits as they are
            return
        else:
            total = f"wide_sum(sum[g], {bias})" if bias else "(vf)sum[g]" if op.sum_type == F32 else "to_float(sum[g])"
        self.total = total
        if plan.program is None:
            limited = f"long_min(long_max({total}, long_splat(INT32_MIN)), long_splat(INT32_MAX))"
            self.write(limited if op.output.dtype == I32 else total, op.output.dtype)
            return
        shorter = rewritten(plan.program, self.code_in_low_bits)
        [result] = render_program(shorter, printing.DIALECT, self)
        if shorter == plan.program:
            self.write(result, op.output.dtype)
        else:
            if narrows_rows and op.output.dtype.size == 1:
                address, column = self.address(op.output.slot)
                self.each_element += [
                    f"if (gang == 4 && {column} == 1 && count == LANES) {{",
                    f"    uint8_t *to[4]; vu codes[4]; EACH to[g] = {address}, codes[g] = (vu){result};",
                    "    narrow8_rows(to, codes);",
                    "    continue;",
                    "}",
                ]
            self.store(f"narrow{8 * op.output.dtype.size}(to, (vu){result});")

    def code_in_low_bits(self, step: Step, arguments: Sequence[Value]) -> Value | None:
        """For short codes that round half to even, adding ROUNDER leaves the code less its zero point in the low bits.

        Those of a NaN that arithmetic made are 0, which is right too. So NaN is not tested for, unless one could come
        in with bits of its own, or the zero point is added first.
        """
        quantize = Quantize.of(step, arguments)
        if not quantize or not (to := quantize.to).dtype.is_integer or to.dtype.size > 2 or to.rounding != "half_even":
            return None
        if not (quantize.zero_point or to.low <= 0 <= to.high):
            return None
        value = quantize.quotient()
        if to.zero_point_first or self.op.sum_type == F32 or not all(t.dtype.is_integer for t in self.op.extras):
            value = value.if_nan(0, value)
        bits = quantize.clamped(value) + ROUNDER
        if quantize.zero_point and not to.zero_point_first:
            return bits.builder.apply("add_to_bits", bits, quantize.zero_point)
        return bits

    def source(self, step: Step, arguments: Sequence[str]) -> str:
        return (
            self.total if step.primitive == "sum" else self.read(next(s for s in self.slots if s.name == step.detail))
        )

    def declare(self, index: int, step: Step, expression: str) -> str:
        line, name = printing.declaration(f"t{index}", expression, self.is_integer, "M" in step.axes)
        {"": self.once, "N": self.each_column, "M": self.each_row, "MN": self.each_element}[step.axes].append(line)
        return name

    def write(self, value: str, dtype: DType) -> None:
        grid = self.op.output.grid
        self.store(printing.write(dtype, "to", "0", "LANES", value, self.is_integer, not grid or grid.saturate))

    def store(self, line: str) -> None:
        """`line` writes a whole vector at `to`."""
        (address, column), size = self.address(self.op.output.slot), self.op.output.dtype.size
        self.each_element += [
            "EACH {",
            f"    uint8_t *const at = {address}, *const to = {column} == {size} && count == LANES ? at : spare;",
            f"    {line}",
            f"    if ({column} != {size} || count != LANES) copy_apart{size}(at, {column}, spare, {size}, count);",
            "}",
        ]
