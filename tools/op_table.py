"""Rewrites docs/op-table.md: which target has kernels for which op and type, as the specs and the emitters have it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kgen.emitters.target import target_named
from kgen.emitters.tpc.target import CHIP
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.ops.library import load_op, op_for_format
from kgen.spec.dtypes import DType
from kgen.spec.format import read_format

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "op-table.md"
COLUMNS = {
    "C": ("c", "portable"),
    "CUDA sm_80": ("cuda", "sm_80"),
    "CUDA sm_90a": ("cuda", "sm_90a"),
    "Gaudi": ("tpc", CHIP),
}
_SOME_FORMAT = "q4_0"
_HEAD = """\
# Ops by type and target

Every op that ships with kgen. A target's column has the types of the first input for which it has kernels, and a dash
if it has none. C means every instruction set. `F` stands for the name of any [format](formats.md). Your own
[specs](specs.md) may combine kinds, types and encodings freely.

`make samples` writes this page from `specs/ops/`.

"""


def shipped() -> Iterator[tuple[str, Op]]:
    for path in (ROOT / "specs" / "ops").glob("*.yaml"):
        is_family = "F" in path.stem.split("_")
        yield path.stem, op_for_format(path.stem, read_format(_SOME_FORMAT)) if is_family else load_op(path)


def types_on(op: Op, target: str, machine: str) -> str:
    def has_kernels(typed: Op) -> bool:
        try:
            return bool(target_named(target).sources(typed, machine))
        except TargetError:
            return False

    if op.x.format:
        return "F" if has_kernels(op) else "-"
    return ", ".join(dtype.name for dtype in op.x.choices or [op.x.dtype] if has_kernels(_only(op, dtype))) or "-"


def _only(op: Op, dtype: DType) -> Op:
    op = op.with_x_dtype(dtype)
    return replace(op, inputs=(replace(op.x, choices=()), *op.inputs[1:]))


def page() -> str:
    rows = [["Op", "Kind", "Other inputs", "Output", *COLUMNS]]
    for name, op in sorted(shipped(), key=lambda pair: (pair[1].yaml_kind or pair[1].kind, pair[0])):
        types = [
            "F" if t.format else "as the first" if t.follows_x else " or ".join(map(str, t.choices or [t.dtype]))
            for t in (*op.inputs[1:], op.output)
        ]
        targets = (types_on(op, *where) for where in COLUMNS.values())
        rows.append([f"`{name}`", op.yaml_kind or op.kind, ", ".join(dict.fromkeys(types[:-1])), types[-1], *targets])
    rows.insert(1, ["---"] * len(rows[0]))
    return _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
