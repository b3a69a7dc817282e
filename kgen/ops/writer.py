"""Writes an Op as the text of a spec that reads back as the same record."""

from typing import Any

import yaml

from kgen.ir.op import Grid, Op, Tensor
from kgen.ops.compute import written_compute
from kgen.spec.document import VERSION
from kgen.spec.expr import Name


def op_text(op: Op, *format_files: str | None) -> str:
    """`format_files` are the paths by which the text names the formats of `op.tensors`. A built-in one needs none."""
    files = dict(zip((tensor.name for tensor in op.tensors if tensor.format), format_files, strict=False))
    data: dict[str, Any] = {
        "version": VERSION,
        "op": op.name,
        "kind": op.yaml_kind or op.kind,
        "inputs": {tensor.name: _tensor(op, tensor, files.get(tensor.name)) for tensor in op.inputs},
        "output": {tensor.name: _tensor(op, tensor, files.get(tensor.name)) for tensor in op.outputs},
    }
    if op.over and not op.yaml_kind:
        data["over"] = list(op.over)
    if op.transposed:
        data["transposed"] = True
    if op.is_integer:
        data["arithmetic"] = "integer"
    # The default is left out, since the name of x may be a reserved word.
    fusions = {
        y.name: str(fusion) for y, fusion in zip(op.outputs, op.fusions, strict=True) if fusion != Name(op.x.name)
    }
    if fusions:
        data["fusion"] = fusions if len(op.outputs) > 1 else fusions[op.output.name]
    for target, setting, values in op.launch:
        data.setdefault("launch", {}).setdefault(target, {})[setting] = list(values)
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=120)


def _tensor(op: Op, tensor: Tensor, format_file: str | None) -> dict[str, Any]:
    layout = list(tensor.layout)
    prologue = {"prologue": str(op.prologue)} if op.prologue and tensor == op.x else {}
    if tensor.format:
        arguments = ", ".join(f"{name}={value}" for name, value in tensor.format.arguments)
        written = (format_file or tensor.format.path.stem) + (f"({arguments})" if arguments else "")
        return {"format": written, "layout": layout, **prologue}
    dtype = op.x.name if tensor.follows_x else [str(choice) for choice in tensor.choices] or str(tensor.dtype)
    data: dict[str, Any] = {"dtype": dtype, "layout": layout, **prologue}
    if tensor.grid:
        data["grid"] = "accumulator" if tensor.grid.accumulator else _grid(tensor, tensor.grid)
    if tensor.indexes:
        data["indexes"] = tensor.indexes
    if tensor.compute_block:
        data["compute"] = written_compute(tensor)
    return data


def _grid(tensor: Tensor, grid: Grid) -> dict[str, Any]:
    data: dict[str, Any] = {
        "per": list(grid.axes) or "tensor",
        "symmetric": grid.symmetric,
        "dynamic": grid.dynamic,
        "rounding": f"fixed_{grid.fixed_point}" if grid.fixed_point else grid.rounding,
        "zero_point": "before_rounding" if grid.zero_point_first else "after_rounding",
    }
    if grid.block:
        data["block"] = list(grid.block)
    if grid.snapped:
        data["snap"] = True
    if not grid.saturate:
        data["saturate"] = False
    if (grid.low, grid.high) != (tensor.dtype.low, tensor.dtype.high):
        data["range"] = [int(grid.low), int(grid.high)]
    return data
