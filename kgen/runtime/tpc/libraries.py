"""Builds and loads the host model. It has two parts.

One is the same for all ops: kgen's host code, over stand-ins for Synapse and the card. The other is for one op: its
kernels, glue and tables, as `kgen build` writes them.
"""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from kgen.emitters.tpc.kernels import kernel_source
from kgen.emitters.tpc.libraries import fixed_files, table_files
from kgen.emitters.tpc.schedule.routes import kernels, routes
from kgen.ir.op import Op
from kgen.toolchain.tpc_model import shared_library


class TpcBuffer(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("host", c_void_p), ("device", c_uint64), ("bytes", c_uint64))


_SIZE, _BUFFERS = c_uint64, (POINTER(TpcBuffer), c_uint32)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "kgen_gaudi_error": (c_char_p,),
    "kgen_gaudi_open": (c_int, POINTER(c_void_p)),
    "kgen_gaudi_close": (c_int, c_void_p),
    "kgen_gaudi_prepare": (c_int, c_void_p, c_void_p, _SIZE, _SIZE, _SIZE, *_BUFFERS, POINTER(c_void_p)),
    "kgen_gaudi_release": (c_int, c_void_p),
    "kgen_gaudi_workspace_bytes": (c_int, c_void_p, _SIZE, c_char_p, POINTER(_SIZE)),
    "kgen_gaudi_run": (c_int, c_void_p, _SIZE, c_char_p, *_BUFFERS),
    "kgen_model_use": (None, c_void_p),
    "kgen_model_fail_after": (None, c_int64),
    "kgen_model_fuse_mac": (None, c_bool),
    "kgen_model_resources": (c_uint64,),
    "kgen_model_take_instructions": (c_uint64,),
    "kgen_model_take_calls": (c_char_p,),
    "kgen_model_take_fault": (c_char_p,),
}


@cache
def stand_in_files() -> dict[str, str]:
    paths = sorted((files("kgen.runtime.tpc") / "model").iterdir(), key=lambda path: path.name)
    return {path.name: path.read_text(encoding="utf-8") for path in paths if path.name.endswith((".h", ".cpp"))}


def _including(*names: str) -> str:
    return "".join(f'#include "{name}"\n' for name in names)


def base_path() -> Path:
    """Files are joined into two units, which compile in half the time."""
    host = ("kgen_recipe.cpp", "kgen_device.cpp", "kgen_layer.cpp", "nodes.cpp", "synapse.cpp", "synapse_graphs.cpp")
    joined = {"host.cpp": _including(*host), "intrinsics.cpp": _including("arithmetic.cpp", "memory.cpp")}
    units = {"host.cpp": ["-O0"], "intrinsics.cpp": ["-O2"]}
    return shared_library(fixed_files() | stand_in_files() | joined, units)


@cache
def base() -> ctypes.CDLL:
    library = ctypes.CDLL(str(base_path()))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def op_files(op: Op) -> dict[str, str]:
    """For one type of x."""
    texts, lines, entries = {**fixed_files(), **table_files([op])}, [_including("tpc_c.h", "library.h")], []
    for number, kernel in enumerate(kernels(routes(op))):
        path, tensors, scalars = f"kernels/{kernel.guid}", len(kernel.operands), 4 if kernel.packing else 3
        texts |= {f"{path}.c": kernel_source(kernel), f"{path}.inc": f"127, 'E', 'L', 'F', {number}\n"}
        arguments = ", ".join([*map(str, range(tensors)), *(f"int(scalars[{i}])" for i in range(scalars))])
        lines += [f"namespace tpc {{ namespace kernel{number} {{", _including(f"{path}.c")]
        lines += [f"void run(const uint32_t* scalars) {{ main({arguments}); }}", "}}"]
        entries.append(f"{{{tensors}, {scalars}, tpc::kernel{number}::run}}")
    lines.append(_including("kgen_glue.cpp", "kgen_kernel_table.cpp", "kgen_op_table.cpp"))
    lines.append(f"static const model::Entry entries[] = {{{', '.join(entries)}}};")
    lines.append(
        'extern "C" const model::Library kgen_model_library = {GetKernelGuids, InstantiateTpcKernel, entries};'
    )
    return texts | {"op.cpp": "\n".join([*lines, ""])}


class OpLibrary:
    def __init__(self, name: str, texts: Mapping[str, str]) -> None:
        base()
        # Unused names are errors to tpc-clang too.
        units = {"op.cpp": ["-O0", "-Wunused", "-Werror=unused"]}
        self.library = ctypes.CDLL(str(shared_library({**texts, **stand_in_files()}, units, base_path())))
        find = self.library.kgen_gaudi_find
        find.restype = c_void_p
        self.op = find(name.encode(), None)
        self.glue = ctypes.addressof(ctypes.c_char.in_dll(self.library, "kgen_model_library"))


@cache
def op_library(op: Op) -> OpLibrary:
    return OpLibrary(op.name, op_files(op))
