"""Writes an Op as the text of a spec that reads back as the same record."""

from typing import Any

import yaml

from kgen.ir.op import Grid, Op, Tensor
from kgen.spec.document import VERSION
from kgen.spec.expr import Name


def op_text(op: Op, format_file: str | None = None) -> str:
    """`format_file` is the path by which the text names the weights' format, unless that is built in."""
    data: dict[str, Any] = {
        "version": VERSION,
        "op": op.name,
        "kind": op.kind,
        "inputs": {tensor.name: _tensor(op, tensor, format_file) for tensor in op.inputs},
        "output": {op.output.name: _tensor(op, op.output, None)},
    }
    if op.over:
        data["over"] = list(op.over)
    if op.transposed:
        data["transposed"] = True
    if op.is_integer:
        data["arithmetic"] = "integer"
    if op.fusion and op.fusion != Name(op.x.name):  # the default, whose name may be a reserved word
        data["fusion"] = str(op.fusion)
    for target, setting, values in op.launch:
        data.setdefault("launch", {}).setdefault(target, {})[setting] = list(values)
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=120)


def _tensor(op: Op, tensor: Tensor, format_file: str | None) -> dict[str, Any]:
    layout = list(tensor.layout[::-1] if tensor.transposed else tensor.layout)
    if tensor.format:
        arguments = ", ".join(f"{name}={value}" for name, value in tensor.format.arguments)
        written = (format_file or tensor.format.path.stem) + (f"({arguments})" if arguments else "")
        return {"format": written, "layout": layout}
    dtype = op.x.name if tensor.follows_x else [str(choice) for choice in tensor.choices] or str(tensor.dtype)
    data: dict[str, Any] = {"dtype": dtype, "layout": layout}
    if tensor.grid:
        data["grid"] = "accumulator" if tensor.grid.accumulator else _grid(tensor, tensor.grid)
    if tensor.indexes:
        data["indexes"] = tensor.indexes
    if tensor.compute_block:
        data["compute"] = {"dtype": "i8", "block": tensor.compute_block}
    return data


def _grid(tensor: Tensor, grid: Grid) -> dict[str, Any]:
    data: dict[str, Any] = {
        "per": grid.block_axis or grid.axis or list(grid.axes) or "tensor",
        "symmetric": grid.symmetric,
        "dynamic": grid.dynamic,
        "rounding": f"fixed_{grid.fixed_point}" if grid.fixed_point else grid.rounding,
        "zero_point": "before_rounding" if grid.zero_point_first else "after_rounding",
    }
    if grid.block:
        data["block"] = grid.block
    if grid.snapped:
        data["snap"] = True
    if not grid.saturate:
        data["saturate"] = False
    if (grid.low, grid.high) != (tensor.dtype.low, tensor.dtype.high):
        data["range"] = [int(grid.low), int(grid.high)]
    return data
