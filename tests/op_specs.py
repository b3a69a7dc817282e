"""Ops for tests, from a few lines of spec."""

import tempfile
from pathlib import Path

from kgen.ops.library import load_op


def op_from(text):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "op.yaml")
        path.write_text(text, encoding="utf-8")
        return load_op(path)


def spec_text(kind, y, fusion=None, **inputs):
    """Each tensor is given as the inside of its braces."""
    lines = ["op: test", f"kind: {kind}", "inputs:", *(f"  {name}: {{{keys}}}" for name, keys in inputs.items())]
    return "\n".join([*lines, "output:", f"  y: {{{y}}}", *([f"fusion: {fusion}"] if fusion else []), ""])


def elementwise(y="dtype: f32", fusion=None, x="dtype: f32", **extras):
    return op_from(spec_text("elementwise", f"{y}, layout: [M, N]", fusion, x=f"{x}, layout: [M, N]", **extras))


def matmul(x, w, y="dtype: i32", fusion=None, **extras):
    operands = {"x": f"{x}, layout: [M, K]", "w": f"{w}, layout: [N, K]"}
    return op_from(spec_text("matmul", f"{y}, layout: [M, N]", fusion, **operands, **extras))
