"""Writes what stands around the kernels: the glue library, the host library, their tables, and a Makefile."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import NamedTuple

from kgen.emitters.source import templates
from kgen.emitters.tpc.kernels import PACKAGE
from kgen.emitters.tpc.packing import TpcPacking
from kgen.emitters.tpc.schedule.routes import Route, TpcValue, kernels, routes, tensors, variants
from kgen.ir.op import Op

TPC_FLAGS = ("-Wall", "-Werror", "-march=gaudi2", "-O2")


class _Entry(NamedTuple):
    name: str
    x_type: str
    packing: TpcPacking | None
    tensors: list[TpcValue]
    routes: tuple[Route, ...]


def library_files(ops: Sequence[Op]) -> dict[str, str]:
    """By name, for a folder that has the ops' kernels under kernels/."""
    return fixed_files() | table_files([variant for op in ops for variant in variants(op)]) if ops else {}


def fixed_files() -> dict[str, str]:
    """Those that are the same for any ops."""
    paths = sorted((files(PACKAGE) / "host").iterdir(), key=lambda path: path.name)
    return {path.name: path.read_text(encoding="utf-8") for path in paths if path.name.endswith((".h", ".cpp"))}


def table_files(ops: Sequence[Op]) -> dict[str, str]:
    """Each op is for one type of x."""
    entries = [_entry(op) for op in ops]
    all_kernels = kernels(route for entry in entries for route in entry.routes)
    context = {"entries": entries, "kernels": all_kernels, "packings": _numbered(e.packing for e in entries)}
    names = {"kgen_kernel_table.cpp": "kernel_table.cpp", "kgen_op_table.cpp": "op_table.cpp", "Makefile": "Makefile"}
    load = templates(PACKAGE).get_template
    return {name: load(f"{template}.j2").render(context, flags=TPC_FLAGS) for name, template in names.items()}


def _entry(op: Op) -> _Entry:
    found = routes(op)
    packing = next((kernel.packing for kernel in kernels(found) if kernel.packing), None)
    x_type = op.output.dtype if op.is_decode else op.x.dtype
    return _Entry(op.name, x_type.name, packing, tensors(found), found)


def _numbered(packings: Iterable[TpcPacking | None]) -> dict[TpcPacking, int]:
    return {packing: number for number, packing in enumerate(dict.fromkeys(filter(None, packings)))}
