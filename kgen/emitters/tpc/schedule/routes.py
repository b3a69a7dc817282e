"""The ways to run an op on Gaudi2. Each is a small graph of TPC kernels and, for many rows, the matrix engine."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from kgen.emitters.tpc.packing import WORDS, TpcPacking, packing_of
from kgen.emitters.tpc.schedule.kernel import MOST_TENSORS, Extent, TpcAxis, TpcKernel, TpcOperand, parameter, parts_of
from kgen.errors import TargetError
from kgen.ir.axes import matrix_form
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.program import Program, Step
from kgen.spec.dtypes import BF16, F32, U8, DType

ANY_ROWS = 2**31 - 1
_TILE = 4 * WORDS  # the columns of a member: whole vectors of every type
_ROWS = 4  # that share each decoded weight, with their sums in registers
FEW_ROWS = 8  # past two passes over the packed weights, decoding them once for the matrix engine is less work
_DTYPES = {"u8", "i8", "u16", "i16", "i32", "e4m3", "e5m2", "f16", "bf16", "f32"}
_SUM = Program((Step("sum", axes="MN"),), results=(0,))
_ONE = TpcAxis("1")


@dataclass(frozen=True)
class TpcValue:
    """A tensor of a graph. An inner one lives in the workspace."""

    name: str
    dtype: DType
    extents: tuple[Extent, Extent]
    role: Literal["input", "weights", "output", "inner"]


@dataclass(frozen=True)
class TpcNode:
    kernel: TpcKernel | None  # None is the matrix engine
    inputs: tuple[TpcValue, ...]
    outputs: tuple[TpcValue, ...]


@dataclass(frozen=True)
class Route:
    name: str
    most_rows: int  # up to which it is preferred to the routes after it
    nodes: tuple[TpcNode, ...]


@lru_cache(maxsize=1024)
def routes(op: Op) -> tuple[Route, ...]:
    """For one type of x. Raises TargetError, with the reason, if Gaudi2 has no kernel for the op."""
    if not (form := matrix_form(op)):
        raise TargetError(f"kgen has no Gaudi kernel for this {op.kind}: it runs only ops of dense matrices")
    if op.x.computes_floats or op.w.blocks:
        what = f"`compute: {op.x.compute.codes}`" if op.x.computes_floats else f"{op.w.name}'s scales in blocks"
        raise TargetError(f"kgen has no Gaudi kernel for {what}")
    op = form
    if unknown := sorted({tensor.dtype.name for tensor in (*op.inputs, op.output)} - _DTYPES):
        raise TargetError(f"kgen has no Gaudi kernel for {' or '.join(unknown)}")
    if op.is_decode:
        found: tuple[Route, ...] = (Route("dequantize", ANY_ROWS, (_dequantize(op),)),)
    elif not op.is_gemm:
        found = (Route("elementwise", ANY_ROWS, (_elementwise(op),)),)
    else:
        fused = _integer if op.x.dtype.is_integer else _fused
        found = (Route("one_row", 1, fused(op, 1)), Route("few_rows", FEW_ROWS, fused(op, _ROWS)))
        if op.x.dtype.is_integer:  # which the matrix engine does not take
            found = (found[0], replace(found[1], name="many_rows", most_rows=ANY_ROWS))
        else:
            found += (Route("matrix_engine", ANY_ROWS, _on_matrix_engine(op)),)
    most = max(len(node.inputs + node.outputs) for route in found for node in route.nodes)
    if most > MOST_TENSORS:
        raise TargetError(f"it has {most} tensors, counting scales and zero points; a TPC kernel takes {MOST_TENSORS}")
    return found


def kernels(found: Iterable[Route]) -> list[TpcKernel]:
    return list({node.kernel.guid: node.kernel for route in found for node in route.nodes if node.kernel}.values())


def tensors(found: Iterable[Route]) -> list[TpcValue]:
    return list(dict.fromkeys(value for route in found for node in route.nodes for value in node.inputs + node.outputs))


def variants(op: Op) -> list[Op]:
    """The op for each type that its x may have."""
    return [op.with_x_dtype(dtype) for dtype in op.x.choices] or [op]


def engine_dtype(op: Op) -> DType:
    """What the matrix engine multiplies in. FP8 is exact in bf16, and the card's own E4M3 stops at 240."""
    return BF16 if op.x.dtype.is_fp8 or (op.x.dtype == BF16 and not op.x.compute_block) else F32


def _value(slot: Slot, role: Literal["input", "output"] = "input") -> TpcValue:
    columns: Extent = "K" if "K" in slot.layout else "N" if "N" in slot.layout else "1"
    rows: Extent = "N" if slot.layout == ("N", "K") else "M" if "M" in slot.layout else "1"
    return TpcValue(slot.name, slot.dtype, (columns, rows), role)


def _weights(op: Op) -> TpcValue:
    return TpcValue(op.w.name, U8, ("PANEL_BYTES", "PANELS"), "weights")


def _inner(name: str, dtype: DType, *extents: Extent) -> TpcValue:
    return TpcValue(f"kgen.{name}.{dtype}", dtype, (extents[0], extents[1]), "inner")


def _weights_title(op: Op) -> str:
    return op.format.name if op.format else op.w.dtype.name


def _tiled(name: str, value: TpcValue, columns: int, rows: int) -> TpcOperand:
    """As members of `columns` by `rows` touch it; with no `columns`, whole rows. A load is never under one vector."""
    across, down = value.extents
    reach = max(columns, WORDS * parts_of(value.dtype))
    first = TpcAxis(across, 0, columns, reach) if columns and across != "1" else TpcAxis(across)
    return TpcOperand(name, value.dtype, (first, _ONE if down == "1" else TpcAxis(down, 1, rows, rows)))


def _panels(space_dim: int, count: int) -> TpcOperand:
    return TpcOperand("w", U8, (TpcAxis("PANEL_BYTES"), TpcAxis("PANELS", space_dim, count, count)))


def _loaded(op: Op, program: Program | None, also: Iterable[str | None] = ()) -> tuple[TpcValue, ...]:
    names = {*also, *(program.loads if program else ())}
    return tuple(_value(slot) for slot in op.input_slots if slot.name in names)


def _operands(values: Iterable[TpcValue], columns: int, rows: int) -> tuple[TpcOperand, ...]:
    return tuple(_tiled(parameter(value.name), value, columns, rows) for value in values)


def _dequantize(op: Op) -> TpcNode:
    y, depth = _value(op.output.slot, "output"), 2 * _TILE
    title = f"dequantize_{_weights_title(op)}_{y.dtype}"
    outputs = (_tiled("y", y, depth, WORDS),)
    kernel = TpcKernel("dequantize", title, (("K", depth), ("N", WORDS)), (_panels(1, 1),), outputs, packing_of(op))
    return TpcNode(kernel, (_weights(op),), (y,))


def _pointwise(
    title: str, program: Program, first: dict[str, TpcValue], rest: tuple[TpcValue, ...], y: TpcValue
) -> TpcNode:
    inputs = (*(_tiled(name, value, _TILE, 1) for name, value in first.items()), *_operands(rest, _TILE, 1))
    outputs = (_tiled("y", y, _TILE, 1),)
    kernel = TpcKernel("elementwise", title, ((y.extents[0], _TILE), ("M", 1)), inputs, outputs, program=program)
    return TpcNode(kernel, (*first.values(), *rest), (y,))


def _elementwise(op: Op) -> TpcNode:
    plan, title = epilogue(op, is_matrix=True), f"{op.name}_{op.x.dtype}"
    assert plan.program is not None
    inputs = _loaded(op, plan.program)
    y, *scales = (_value(slot, "output") for slot in op.output_slots)
    if not op.is_dynamic:
        return _pointwise(title, plan.program, {}, inputs, y)
    outputs = (_tiled("y", y, 0, 1), *_operands(scales, 0, 1))
    kernel = TpcKernel("dynamic", title, (("1", 1), ("M", 1)), _operands(inputs, 0, 1), outputs, program=plan.program)
    return TpcNode(replace(kernel, dynamic=(plan.stages[0].program, *plan.grid)), inputs, (y, *scales))


def _activations(op: Op, *dtypes: DType) -> tuple[tuple[TpcNode, ...], TpcValue]:
    """The values that x stands for, in one of `dtypes`, and the node that makes them if one must."""
    x = _value(op.x.slot)
    if x.dtype in dtypes and not op.x.compute_block:
        return (), x
    staged = _inner("x", dtypes[0], "K", "M")
    if not (block := op.x.compute_block):
        return (_pointwise(f"widen_{x.dtype}_{staged.dtype}", _SUM, {"sums": x}, (), staged),), staged
    last_load = (block - 1) // WORDS * WORDS + WORDS * parts_of(x.dtype)
    read = TpcOperand("x", x.dtype, (TpcAxis("K", 0, block, last_load), TpcAxis("M", 1, 1, 1)))
    written = TpcOperand("y", F32, (TpcAxis("K", 0, block, block), TpcAxis("M", 1, 1, 1)))
    kernel = TpcKernel("round_blocks", f"round_{x.dtype}_blocks{block}", (("K", block), ("M", 1)), (read,), (written,))
    return (TpcNode(kernel, (x,), (staged,)),), staged


def _fused(op: Op, rows: int) -> tuple[TpcNode, ...]:
    before, x = _activations(op, F32, BF16)
    y, program = _value(op.output.slot, "output"), epilogue(op).program
    extras, parts = _loaded(op, program), parts_of(y.dtype)
    columns = parts * WORDS
    inputs = (_tiled("x", x, 0, rows), _panels(0, parts), *_operands(extras, columns, rows))
    title = f"rows{rows}_{_weights_title(op)}_{x.dtype}_{y.dtype}"
    outputs = (_tiled("y", y, columns, rows),)
    kernel = TpcKernel("rows", title, (("N", columns), ("M", rows)), inputs, outputs, packing_of(op), program)
    return (*before, TpcNode(kernel, (x, _weights(op), *extras), (y,)))


def _decode(op: Op, packing: TpcPacking, dtype: DType) -> TpcNode:
    decoded, parts = _inner("w", dtype, "N", "K"), parts_of(dtype)
    columns = parts * WORDS
    title, outputs = f"decode_{_weights_title(op)}_{dtype}", (_tiled("y", decoded, columns, _TILE),)
    kernel = TpcKernel("decode", title, (("N", columns), ("K", _TILE)), (_panels(0, parts),), outputs, packing)
    return TpcNode(kernel, (_weights(op),), (decoded,))


def _on_matrix_engine(op: Op) -> tuple[TpcNode, ...]:
    dtype, program = engine_dtype(op), epilogue(op).program
    assert program is not None
    before, x = _activations(op, dtype)
    decode, y = _decode(op, packing_of(op), dtype), _value(op.output.slot, "output")
    if program == _SUM and y.dtype == dtype:
        return (*before, decode, TpcNode(None, (x, *decode.outputs), (y,)))
    sums = _inner("sums", F32, "N", "M")
    finish = _pointwise(f"finish_{y.dtype}", program, {"sums": sums}, _loaded(op, program), y)
    return (*before, decode, TpcNode(None, (x, *decode.outputs), (sums,)), finish)


def _integer(op: Op, rows: int) -> tuple[TpcNode, ...]:
    """The bias and x's zero point are read when it runs, so one kernel serves whatever `prepare` was given."""
    plan, x, y = epilogue(op), _value(op.x.slot), _value(op.output.slot, "output")
    zero_point, bias = (slot.name if slot else None for slot in (op.x.zero_point, plan.bias))
    extras = _loaded(op, plan.program, also=(zero_point, bias))
    kernel = TpcKernel(
        "integer",
        f"rows{rows}_{op.name}",
        (("N", _TILE), ("M", rows)),
        (_tiled("x", x, 0, rows), _panels(0, 1), *_operands(extras, _TILE, rows)),
        (_tiled("y", y, _TILE, rows),),
        packing_of(op),
        plan.program,
        x_zero_point=zero_point and parameter(zero_point),
        bias=bias and parameter(bias),
        row_sums=op.w.zero_point is not None or op.w.dtype == U8,
    )
    return (TpcNode(kernel, (x, _weights(op), *extras), (y,)),)
