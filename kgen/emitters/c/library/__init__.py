"""The header and the sources of the library that a C program links. Its kernels are those that Python runs."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import kgen
from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.library.interface import STATUSES, X_TYPES, interface, why_left_out
from kgen.emitters.c.library.records import op_records, tag
from kgen.emitters.c.unit import render, unit
from kgen.emitters.source import Source
from kgen.ir.op import Op
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.ir.shapes import MAX_SIZE

__all__ = ["core_source", "header_text", "library_records", "named_kernels", "ops_source", "tag"]

_COMMON = {"statuses": STATUSES, "x_types": [dtype.name for dtype in X_TYPES], "all_isas": list(ISAS.values())}


def library_records(op: Op, isa: str, is_complete: bool) -> tuple[str, list[Source]]:
    """The op's part of `ops_source`, which is empty if it has none, and the kernels that it needs."""
    return ("", []) if why_left_out(op) else op_records(op, ISAS[isa], is_complete)


def named_kernels(text: str) -> dict[str, str]:
    """The symbol of each kernel that some records name, by its tag."""
    return {found[1]: found[0] for found in re.finditer(r"(?<== )kernel_[a-z_]+_([0-9a-f]{16})\b", text)}


@cache
def core_source() -> Source:
    """The same for every build."""
    limits = {"max_size": MAX_SIZE, "partial_sums": PARTIAL_SUMS}
    summary = "Checks, plans and runs the calls of a C program."
    return unit("library_core", summary, ISAS["portable"], "library/core", **_COMMON, **limits)


def ops_source(records: Mapping[Op, Sequence[str]], isas: Sequence[str]) -> Source:
    ops = [(interface(op, False), texts) for op, texts in records.items()]
    symbols = named_kernels("".join(text for texts in records.values() for text in texts)).values()
    summary = "The functions of each op, and what they know of it."
    return unit("library_ops", summary, ISAS["portable"], "library/ops", **_COMMON, ops=ops, isas=isas, symbols=symbols)


def header_text(ops: Sequence[Op], others: Sequence[Op], isas: Sequence[str], is_complete: bool) -> str:
    left_out = defaultdict(list)
    for op in others:
        left_out[why_left_out(op)].append(op.name)
    interfaces = [interface(op, is_complete) for op in ops]
    return render("library/header", **_COMMON, version=kgen.__version__, isas=isas, ops=interfaces, left_out=left_out)
