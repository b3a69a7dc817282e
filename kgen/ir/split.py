"""The general family: rewrites any valid op as primitive ops, which the kernels of every target run.

A primitive op has one output, and its scales lie where a kernel can read them. It has a format only if it is a decode,
or a GEMM of dense matrices by constant weights. Everything else is decoded into a temporary first, or encoded from one
afterwards. A fused contraction is primitive for a target that `fuses` it, and so is one with `compute` in floats or
with weights that are scaled in blocks. No stage rounds otherwise than the whole op
is defined to.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from kgen.ir import compute_formulas, fused
from kgen.ir.attention import kernel_slots
from kgen.ir.axes import is_side_by_side, matrix_form, reaches_over, rebuilt, roles, single_outputs
from kgen.ir.compute import INT8, ROW
from kgen.ir.fused import Fuses, fused_form, fuses_nothing
from kgen.ir.op import ACC, REST, Encoding, Grid, Kind, Layout, Op, Tensor, block_axis
from kgen.ir.plan import OpStage
from kgen.ir.rows import encoder, has_tensor_factor, unscattered, update_layout
from kgen.spec.dtypes import F32, FLOATS, I8, I16, I32, I64, U8, DType
from kgen.spec.expr import Expr, Name, substituted, walk
from kgen.spec.parse import parse_expression

TEMPORARY = "@"
_CODE_LIMIT = INT8.code_type.largest


@lru_cache(maxsize=1024)
def split(op: Op, constants: frozenset[str], fuses: Fuses = fuses_nothing) -> tuple[OpStage, ...]:
    """`constants` names the slots, and the tensors in a format, that are given to `prepare`."""
    if op.kind == "attention":
        return (OpStage(op, {slot.name: slot.name for slot in kernel_slots(op)}),)
    splitter = _Splitter(op, constants, fuses)
    splitter.add(op, "")
    return tuple(splitter.stages)


def objection(op: Op, constants: frozenset[str]) -> str:
    """Why no kernel runs this op whole; "" if it is primitive."""
    if op.is_fused:
        if not (form := fused_form(op)):
            return "its tensors are not laid out as a GEMM of dense matrices reads them"
        if not constants >= {slot.name for w in op.weights for slot in (w.slot, *w.grid_slots)}:
            return "the weights are not constant"
        return objection(form.prologue, constants) if form.prologue else ""
    if op.kind == "attention":
        return ""
    if len(op.outputs) > 1:
        return "the op has several outputs"
    is_packed = op.w.format and op.w.name in constants
    if (op.is_decode and not op.x.places) or (is_packed and matrix_form(op)):
        return ""
    if op.x.compute_block:
        return f"{op.x.name} is quantized in blocks"
    return next(filter(None, (_tensor_objection(op, tensor) for tensor in op.tensors)), "")


def _tensor_objection(op: Op, tensor: Tensor) -> str:
    name, grid = tensor.name, tensor.grid
    if tensor.format:
        return f"{name} is in a format"
    if op.is_gemm and tensor in (op.x, op.w):
        return f"the scales of {name} cannot follow the sum" if op.decodes_first(tensor) and grid else ""
    if not all(reaches_over(op, slot) for slot in (tensor.slot, *tensor.grid_slots)):
        return f"{name} or its scales lack some of {', '.join(op.over)}, or have them apart"
    if grid is None:
        return ""
    if grid.dynamic:
        kept = tuple(axis for axis in tensor.layout if axis not in op.over)
        is_by_row = op.kind == "reduce" and kept != tensor.layout and grid.axes == kept and not grid.block
        return "" if is_by_row else f"the scales of {name} are computed"
    if grid.block:
        lengths = {axis: length for other in op.tensors for axis, length in other.blocks.items()}
        fits = all(axis in op.output.layout and lengths[axis] == length for axis, length in grid.blocks.items())
        return "" if op.kind == "map" and fits and not op.is_scatter else f"{name} is scaled in blocks"
    if op.is_gemm and len(grid.axes) > 1 and roles(op).n in grid.axes:
        return f"the scales of {name} vary along {roles(op).n} and other axes"
    if op.kind == "pool" and tensor == op.x and set(grid.axes) & set(op.over):
        return f"the scales of {name} vary along the window"
    return ""


def _formula(text: str, **terms: Tensor) -> Expr:
    return substituted(parse_expression(text, compares=True), {key: Name(t.name) for key, t in terms.items()})


def _summed_last(op: Op, layout: Layout) -> Layout:
    """The layout in which a dense tensor's summed or reduced axes make one loop."""
    summed = roles(op).summed
    return layout if is_side_by_side(layout, summed) else (*(axis for axis in layout if axis not in summed), *summed)


def _may_sum_apart(op: Op) -> bool:
    """Whether a temporary can hold `acc` for all outputs. It cannot where they use an integer sum as it is."""
    if not op.is_gemm or any(tensor.grid and tensor.grid.accumulator for tensor in op.tensors):
        return False
    return op.sum_type == F32 or not any(y.dtype in (I32, I64) and not y.grid for y in op.outputs)


class _Splitter:
    """A temporary's name starts with an underscore, as no name in a spec does."""

    def __init__(self, whole: Op, constants: frozenset[str], fuses: Fuses) -> None:
        self.whole, self.constants, self.fuses = whole, constants, fuses
        self.stages: list[OpStage] = []
        self.temporaries = 0

    def add(self, op: Op, reason: str) -> None:
        """Takes one step toward primitive ops, and adds what that makes."""
        if op.x.computes_floats and not (op.prologue or op.x.format or self.is_fused(op)):
            self.add(self.with_quantized_floats(op), reason)
            return
        if op.is_fused:
            self.unfuse(op, reason)
            return
        if len(op.outputs) > 1:
            for single in single_outputs(self.summed_apart(op, reason) if _may_sum_apart(op) else op):
                self.add(single, f"computes {single.output.name}")
            return
        op = self.with_constant_weights(op)
        if not (why := objection(op, self.constants)) or (op.is_gemm and op.w.blocks and self.is_fused(op)):
            self.emit(op, reason)
        elif self.suits_format_gemm(op):
            self.around_format_gemm(op, reason)
        elif op.x.compute_block and not op.x.format:
            self.add(self.replaced(op, op.x, self.quantized(op, why)), reason)
        elif tensor := next((t for t in (*op.formatted, *op.inputs) if _tensor_objection(op, t)), None):
            self.decode(op, tensor, reason)
        elif op.output.format:
            self.encode_format(op, reason, why)
        elif op.is_dynamic and op.kind == "map":
            self.fit_and_encode(op, reason)
        else:
            self.encode_apart(op, reason, why)

    def is_fused(self, op: Op) -> bool:
        """Whether the target runs it whole, though not every target need."""
        if op.w.blocks and matrix_form(op):
            return self.constants >= {slot.name for slot in (op.w.slot, *op.w.grid_slots)} and self.fuses(op)
        return not objection(op, self.constants) and self.fuses(op)

    def with_quantized_floats(self, op: Op) -> Op:
        """Adds the reduces that give the values which `compute` makes of x, and returns the op of those."""
        x, compute, axis = op.x.uncomputed, op.x.compute, roles(op).summed[-1]
        why, inputs, row = f"{x.name} is quantized to {compute.codes}", [x], parse_expression("1")
        if compute.row_scale:
            inputs.append(self.reduced(x, axis, 0, compute_formulas.row_scale(compute, Name(x.name)), why))
            row = Name(inputs[-1].name)
        values = self.temporary(x, _summed_last(op, x.layout))
        if x.layout == (axis,):  # a kernel takes a tensor with no other axis to be the same in every row
            inputs = [replace(tensor, layout=(REST, *tensor.layout)) for tensor in inputs]
        result = replace(values, layout=(REST, axis)) if x.layout == (axis,) else values
        fusion = compute_formulas.quantized_value(compute, Name(x.name), row)
        block = op.x.compute_block % ROW
        self.emit(self.made("reduce", inputs, result, fusion, over=(axis,), over_block=block), why)
        others, outputs = (tuple(replace(t, follows_x=False) for t in each) for each in (op.inputs[1:], op.outputs))
        return replace(op, inputs=(values, *others), outputs=outputs, yaml_kind="")

    def unfuse(self, op: Op, reason: str) -> None:
        """Takes one thing off a contraction that the target has no kernel for."""
        if self.is_fused(op):
            self.emit(op, reason)
        elif len(op.outputs) == 1 and (slots := fused.summed_slots(op, op.output)):
            terms, total = fused.slot_sum(op, self.temporary(op.output, ()).name)
            self.add(terms, reason)
            self.add(total, f"sums over {', '.join(slots)}")
        elif op.prologue:
            name = self.temporary(op.x, ()).name
            self.add(fused.prologue_op(op, name), f"the prologue of {op.x.name}")
            self.add(fused.without_prologue(op, name), reason)
        elif op.x.dtype not in FLOATS and any(map(op.decodes_first, (op.x, *op.weights))):
            values = self.moved(op.x, self.temporary(op.x, op.x.layout), f"{op.x.name} is multiplied as floats")
            self.add(replace(op, inputs=(values, *op.inputs[1:]), yaml_kind=""), reason)
        elif len(op.outputs) > 1 and (
            not fused.shares_weights(op) or any(fused.summed_slots(op, y) for y in op.outputs)
        ):
            for single in single_outputs(op):
                self.add(single, f"computes {single.output.name}")
        else:
            is_bare = op.fusions == (ACC,) and op.output == Tensor(op.output.name, F32, op.output.layout)
            sums = {w: fused.sums_op(op, w, self.temporary(w, ()).name, is_indexed=not is_bare) for w in op.weights}
            for w, own in sums.items():
                self.add(own, f"the sums of {'every expert of ' * is_bare}{w.name}")
            self.add(fused.fusion_op(op, {w: own.output for w, own in sums.items()}), reason)

    def emit(self, op: Op, reason: str, aliases: Mapping[str, str] | None = None) -> None:
        names = [slot.name for slot in (*op.input_slots, *op.output_slots)]
        for tensor in op.formatted:
            names += [tensor.name] if tensor.name in self.constants else [part.name for part in tensor.parts]
        outer = {name: (aliases or {}).get(name, name) for name in names}
        self.stages.append(OpStage(op, {own: TEMPORARY * (n[0] == "_") + n for own, n in outer.items()}, reason))

    def temporary(self, like: Tensor, layout: Layout, dtype: DType | None = None, encoding: Encoding = None) -> Tensor:
        self.temporaries += 1
        name = f"_{like.name.strip('_0123456789')}_{self.temporaries}"
        return Tensor(name, dtype or (I64 if self.whole.is_integer else F32), layout, encoding)

    def made(self, kind: Kind, inputs: list[Tensor], output: Tensor, fusion: Expr | None = None, **more: object) -> Op:
        """By default it moves its first input."""
        blank = Op(self.whole.name, kind, (), (), (), self.whole.launch, is_integer=self.whole.is_integer)
        return rebuilt(replace(blank, **more), inputs, output, fusion or Name(inputs[0].name))  # type: ignore[arg-type]

    def moved(self, source: Tensor, target: Tensor, reason: str) -> Tensor:
        self.add(self.made("map", [source.uncomputed], target), reason)
        return target

    def replaced(self, op: Op, old: Tensor, new: Tensor) -> Op:
        inputs = [new if tensor == old else tensor for tensor in op.inputs]
        return rebuilt(op, inputs, op.output, substituted(op.fusion, {old.name: Name(new.name)}))

    def with_constant_weights(self, op: Op) -> Op:
        """If only x of a contraction is constant, it is the better one to pack."""
        x, w = op.x, op.w
        if op.kind != "contraction" or w.name in self.constants or x.choices or x.compute_block or op.formatted:
            return op
        has_bias = any(tensor.grid and tensor.grid.accumulator for tensor in op.extras)  # which runs along w's axis
        is_constant = self.constants >= {slot.name for slot in (x.slot, *x.grid_slots)}
        is_in_order = roles(op).summed == tuple(axis for axis in w.layout if axis in roles(op).summed)
        swaps = is_constant and is_in_order and not has_bias
        return rebuilt(op, [w, x, *op.extras], op.output, op.fusion) if swaps else op

    def suits_format_gemm(self, op: Op) -> bool:
        is_packed = op.kind == "contraction" and op.w.format is not None and op.w.name in self.constants
        return is_packed and len(op.w.layout) == 2 and op.w.layout == (roles(op).n, *roles(op).summed)

    def around_format_gemm(self, op: Op, reason: str) -> None:
        """The weights stay packed. Maps bring x to the GEMM, and its sums to the output."""
        x, (n, k) = op.x, op.w.layout
        rows = tuple(axis for axis in op.output.layout if axis != n)
        if x.dtype not in FLOATS or x.layout != (*rows, k):
            values = self.moved(x, self.temporary(x, (*rows, k)), f"{op.w.name} is multiplied by rows of floats")
            self.add(self.replaced(op, x, replace(values, compute_block=x.compute_block, compute=x.compute)), reason)
            return
        self.add(self.summed_apart(op, reason, (*rows, n)), "the GEMM for formats has no such epilogue")

    def summed_apart(self, op: Op, reason: str, layout: Layout | None = None) -> Op:
        """Adds the GEMM alone, and returns the map from its sums to the outputs."""
        acc = Name("acc")
        sums = self.temporary(Tensor(acc.name, F32, ()), layout or op.output.layout)
        self.add(rebuilt(op, [op.x, op.w], sums, acc), reason or "computes the sums")
        extras, outputs = (tuple(replace(t, follows_x=False) for t in tensors) for tensors in (op.extras, op.outputs))
        fusions = tuple(substituted(fusion, {acc.name: Name(sums.name)}) for fusion in op.fusions)
        return Op(op.name, "map", (sums, *extras), outputs, fusions, op.launch, is_integer=op.is_integer)

    def quantized(self, op: Op, reason: str) -> Tensor:
        """x as `compute: i8` makes it. Infinity times 0 gives the NaN scale of a block that is not finite."""
        x, axis = op.x.uncomputed, roles(op).summed[-1]
        block = tuple(op.x.compute_block if name == axis else 1 for name in x.layout)
        codes = self.temporary(x, x.layout, I8, Grid(-_CODE_LIMIT, _CODE_LIMIT, x.layout, block, symmetric=True))
        assert codes.scale is not None
        fusion = _formula(f"amax(abs(x)) / {_CODE_LIMIT} + amax(abs(x)) * 0", x=x)
        self.reduced(x, axis, op.x.compute_block, fusion, reason, codes.scale.name)
        return self.moved(x, codes, reason)

    def reduced(self, x: Tensor, axis: str, block: int, fusion: Expr, reason: str, name: str = "") -> Tensor:
        """Over one axis, or over each of its blocks."""
        if block and x.layout == (axis,):  # a kernel takes a tensor with no other axis to be the same in every row
            x = replace(x, layout=(REST, axis))
        layout = tuple(block_axis(own) if own == axis else own for own in x.layout if block or own != axis)
        result = Tensor(name, F32, layout) if name else self.temporary(x, layout)
        self.emit(self.made("reduce", [x], result, fusion, over=(axis,), over_block=block), reason)
        return result

    def decode(self, op: Op, tensor: Tensor, reason: str) -> None:
        """Puts the values of an input in its place."""
        why, layout = _tensor_objection(op, tensor), _summed_last(op, tensor.layout)
        if tensor.format:
            self.decode_format(op, tensor, reason, why)
            return
        if op.kind == "reduce" and tensor != op.x and not set(op.over) <= set(tensor.layout) and not tensor.grid:
            values = self.temporary(tensor, _summed_last(op, op.x.layout))
            spread = _formula("where(1, extra, x)", extra=tensor, x=op.x)  # x only lends its axes
            self.add(self.made("map", [op.x, tensor], values, spread), why)
        else:
            narrowest = {1: I16, 2: I32}.get(tensor.dtype.size) if op.is_integer else None
            has_all = set(roles(op).summed) <= set(tensor.layout)
            values = self.moved(tensor, self.temporary(tensor, layout if has_all else tensor.layout, narrowest), why)
        self.add(self.replaced(op, tensor, values), reason)

    def decode_format(self, op: Op, tensor: Tensor, reason: str, why: str) -> None:
        blocks, index, last = tensor, op.index, tensor.layout[-1]
        if index and index.indexes in tensor.layout[:-1] and last not in index.layout:
            blocks = self.gathered(op, tensor, index)
            if not any(index.indexes in other.layout for other in op.inputs if other != tensor):
                inputs = [replace(t, indexes=None) for t in op.inputs if t != index or Name(t.name) in walk(op.fusion)]
                op = rebuilt(op, inputs, op.output, op.fusion)
        is_all = self.replaced(op, tensor, blocks).is_decode
        values = op.output if is_all else self.temporary(tensor, blocks.layout)
        if tensor.places and blocks.name not in self.constants:
            ordered = self.temporary(tensor, (*blocks.layout[:-1], "sorted columns"), values.dtype)
            self.emit(self.made("map", [replace(blocks, layout=ordered.layout)], ordered), why)
            places = Tensor("_places", I32, (last,), indexes=ordered.layout[-1])
            why = f"the columns of {tensor.name} were sorted by group"
            self.emit(self.made("map", [ordered, places], values), why, {places.name: tensor.places.name})
        else:
            self.emit(self.made("map", [blocks], values), why)
        if is_all:
            return
        is_operand = (op.kind == "reduce" and tensor == op.x) or (op.is_gemm and tensor not in op.extras)
        if is_operand and (layout := _summed_last(op, values.layout)) != values.layout:
            values = self.moved(values, self.temporary(tensor, layout), "the summed axes must be side by side")
        self.add(self.replaced(op, tensor, values), reason)

    def gathered(self, op: Op, table: Tensor, index: Tensor) -> Tensor:
        """The rows that are picked, still in their format."""
        leading = tuple(axis for axis in op.output.layout if axis in (*table.layout[:-1], *index.layout))
        rows = self.temporary(table, (*leading, table.layout[-1]), U8, table.format)
        for source, target in zip(table.parts, rows.parts, strict=True):
            x, y = Tensor("_table", U8, source.layout), Tensor("_rows", U8, target.layout)
            reason = f"only the rows of {table.name} that are picked are decoded"
            self.emit(self.made("map", [x, index], y), reason, {x.name: source.name, y.name: target.name})
        return rows

    def encode_apart(self, op: Op, reason: str, why: str) -> None:
        layout = _summed_last(op, op.output.layout) if op.kind == "reduce" else op.output.layout
        values = self.temporary(op.output, layout)
        self.add(rebuilt(op, list(op.inputs), values, op.fusion), reason)
        self.moved(values, op.output, why)

    def encode_format(self, op: Op, reason: str, why: str) -> None:
        """A kernel writes one array of a format, from whole rows. Those of a map or a reduce need no temporary."""
        y, last = op.output, op.output.layout[-1:]
        has_rows = op.kind in ("map", "reduce") and op.over in ((), last) and (op.is_scatter or not op.index)
        has_rows &= set(op.x.layout) == set(update_layout(op, y)) and not any(t.blocks for t in op.inputs)
        is_read_again = len(y.parts) > 1 or has_tensor_factor(op)
        if not has_rows or (is_read_again and not op.is_move):
            values = self.temporary(y, update_layout(op, y))
            self.add(unscattered(op, values), reason)
            op, reason = self.made("map", [values, op.index] if op.is_scatter and op.index else [values], y), why
        peak, size = None, "where(abs(x) < inf, abs(x), 0)"
        for axis in reversed(op.x.layout) if has_tensor_factor(op) else ():
            source, text = (peak, "amax(x)") if peak else (op.x, f"amax({size})")
            peak = self.reduced(source, axis, 0, _formula(text, x=source), f"{y.name} has a scale for the whole tensor")
        for number, part in enumerate(y.parts):
            self.emit(
                encoder(op, number, peak), f"writes {part.name}" if len(y.parts) > 1 else reason, {y.name: part.name}
            )

    def fit_and_encode(self, op: Op, reason: str) -> None:
        """A map to a dynamic grid. The formulas are those of a reduce's own, in `kgen.ir.epilogue`."""
        x, y, grid = op.x, op.output, op.output.grid
        assert grid is not None and y.scale is not None
        whole = tuple(axis for axis in y.layout if axis not in grid.axes)
        as_reduce, why = replace(op, kind="reduce", over=whole), f"the scales of {y.name} are computed"
        is_by_row = len(whole) == 1 and whole != (REST,) and set(x.layout) == set(y.layout) and not op.index
        if is_by_row and not objection(as_reduce, self.constants):
            self.emit(as_reduce, reason)
            return
        if not (op.is_move and x.name[0] == "_" and x == Tensor(x.name, F32, y.layout)):
            self.encode_apart(op, reason, why)
            return

        def extreme(function: str, of: str) -> Tensor:
            result, text = x, of
            for axis, block in {**dict.fromkeys(whole, 0), **grid.blocks}.items():
                result, text = self.reduced(result, axis, block, _formula(f"{function}({text})", x=result), why), "x"
            if result == x:
                result = self.temporary(x, x.layout)
                self.emit(self.made("map", [x], result, _formula(of, x=x)), why)
            return result

        number = "where(isnan(x), 0, x)"
        if grid.symmetric:
            ends, step = {"high": extreme("amax", f"abs({number})")}, f"min(high, {F32.high}) / {grid.high}"
        else:
            ends = {"low": extreme("amin", number), "high": extreme("amax", number)}
            least = f"max(min(low, 0), {F32.low / 2})"
            step = f"(min(max(high, 0), {F32.high / 2}) - {least}) / {grid.high - grid.low}"
        scale = Tensor(y.scale.name, F32, ends["high"].layout)
        self.emit(self.made("map", [*ends.values()], scale, _formula(f"where({step} > 0, {step}, 1)", **ends)), why)
        if y.zero_point:
            fusion = _formula(f"min({grid.low} - {least} / scale, {grid.high})", scale=scale, **ends)
            self.emit(
                self.made("map", [ends["low"], scale], replace(scale, name=y.zero_point.name, dtype=y.dtype), fusion),
                why,
            )
        self.moved(x, replace(y, encoding=replace(grid, dynamic=False)), reason)
