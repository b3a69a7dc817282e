"""The header and the sources of the library that a C program links. Its kernels are those that Python runs."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

import kgen
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.library.call import MOST_AXES
from kgen.emitters.c.library.interface import STATUSES, X_TYPES, interface
from kgen.emitters.c.library.records import op_records, tag
from kgen.emitters.c.unit import render, unit
from kgen.emitters.source import Source
from kgen.errors import TensorError
from kgen.ir.op import Op
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.ir.shapes import MAX_SIZE

__all__ = ["core_source", "header_text", "library_records", "named_kernels", "ops_source", "tag"]

_KERNEL = re.compile(
    r"\.(?P<kind>\w+)\.variants\[\d+\]\.(?P<role>[\w.\[\]]+) = (?P<symbol>kernel_(?P<tag>[0-9a-f]{16}))\b"
)
_COMMON = {
    "statuses": STATUSES,
    "most_axes": MOST_AXES,
    "x_types": [dtype.name for dtype in X_TYPES],
    "all_isas": list(ISAS.values()),
}


def library_records(op: Op, isa: str, is_complete: bool) -> tuple[str, list[Source]]:
    """The op's part of `ops_source`, and the kernels that it needs. It has none if it needs too many loops."""
    try:
        return op_records(op, ISAS[isa], is_complete)
    except TensorError:
        return "", []


def named_kernels(text: str) -> dict[str, str]:
    """The symbol of each kernel that some records name, by its tag."""
    return {found["tag"]: found["symbol"] for found in _KERNEL.finditer(text)}


@cache
def core_source() -> Source:
    """The same for every build."""
    limits = {"max_size": MAX_SIZE, "partial_sums": PARTIAL_SUMS}
    summary = "Checks, plans and runs the calls of a C program."
    return unit("library_core", summary, ISAS["portable"], "library/core", **_COMMON, **limits)


def ops_source(records: Mapping[Op, Sequence[str]], isas: Sequence[str]) -> Source:
    ops = [(interface(op, False), texts) for op, texts in records.items()]
    named = _KERNEL.finditer("".join(text for texts in records.values() for text in texts))
    symbols = {found["symbol"]: found.group("symbol", "kind", "role") for found in named}.values()
    summary = "The functions of each op, and what they know of it."
    return unit("library_ops", summary, ISAS["portable"], "library/ops", **_COMMON, ops=ops, isas=isas, symbols=symbols)


def header_text(ops: Sequence[Op], others: Sequence[Op], isas: Sequence[str], is_complete: bool) -> str:
    interfaces, left_out = [interface(op, is_complete) for op in ops], [op.name for op in others]
    return render("library/header", **_COMMON, version=kgen.__version__, isas=isas, ops=interfaces, left_out=left_out)
