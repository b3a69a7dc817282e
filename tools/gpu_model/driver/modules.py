"""Modules and their functions. A cubin gives a kernel's resources; the PTX beside it gives its behaviour."""

import ctypes
import math
import os
from ctypes import c_int, c_uint64
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..abi import Int, call, write
from ..codes import Status
from ..errors import CallError, UnsupportedPtx, require
from ..ptx.kernel import decode_kernel, lay_out, round_up
from ..ptx.module import Entry, PtxModule, parse_module
from ..state import report_fault, state
from .cubin import Resources, read_resources
from .devices import DEFAULT_SHARED_LIMIT, MAX_BLOCK, REGISTERS_PER_SM, current_device
from .memory import heap

_MAX_DYNAMIC_SHARED, _CARVEOUT, _NON_PORTABLE_CLUSTERS = 8, 9, 14  # function attributes that can be set


@dataclass
class Module:
    path: Path
    device: int
    ptx: PtxModule
    resources: dict[str, Resources]
    from_ptx: bool
    addresses: dict[str, int] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)
    loaded: bool = True


class Function:
    def __init__(self, module: Module, entry: Entry) -> None:
        kernel = decode_kernel(module.ptx, entry)
        self.module, self.entry = module, entry
        self.resources = module.resources[entry.name]
        self.code = np.array(kernel.code, np.int32)
        self.operands = np.array(kernel.operands, np.int32)
        self.constants, self.slots = kernel.constants, kernel.slots
        self.static_shared, self.local_bytes = kernel.static_shared, kernel.local_bytes
        self.parameter_offsets, self.parameter_bytes = lay_out(entry.parameters)
        self.attributes = {
            _MAX_DYNAMIC_SHARED: max(0, DEFAULT_SHARED_LIMIT - self.static_shared),
            _CARVEOUT: -1,
            _NON_PORTABLE_CLUSTERS: 0,
        }

    @property
    def registers(self) -> int:
        """For each thread, as they are allocated."""
        return round_up(max(1, self.resources.registers), 8)

    @property
    def warps_per_sm(self) -> int:
        """As far as registers allow. Each quarter of a multiprocessor has its own."""
        return REGISTERS_PER_SM // 4 // (32 * self.registers) * 4

    @property
    def max_threads(self) -> int:
        return min(MAX_BLOCK[0], 32 * self.warps_per_sm, math.prod(self.entry.directives.get("maxntid", MAX_BLOCK)))

    @property
    def max_dynamic_shared(self) -> int:
        return self.attributes[_MAX_DYNAMIC_SHARED]

    @property
    def max_cluster_size(self) -> int:
        portable = 16 if self.attributes[_NON_PORTABLE_CLUSTERS] else 8
        return min([portable, *self.entry.directives.get("maxclusterrank", ())])


def require_runnable(ptx: PtxModule, from_ptx: bool) -> None:
    message = f"{'PTX' if from_ptx else 'a cubin'} for {ptx.target} cannot run on {state.settings.arch}"
    require(state.settings.architecture.runs(ptx.target, from_ptx), Status.NO_BINARY_FOR_GPU, message)


@call("cuModuleLoad")
def load_module(out: int, name: int) -> None:
    device = current_device()
    named = Path(os.fsdecode(ctypes.string_at(name)))
    from_ptx, path = named.suffix == ".ptx", named.with_suffix(".ptx")
    cubin = named.with_suffix(".cubin") if from_ptx else named
    require(cubin.is_file(), Status.FILE_NOT_FOUND, f"there is no file {cubin}")
    resources = read_resources(cubin.read_bytes())
    require(path.is_file(), Status.FILE_NOT_FOUND, f"the model needs the PTX of the same compile at {path}")
    try:
        ptx = parse_module(path.read_text().rstrip("\0"))
        contents = {v: v.contents() for v in ptx.variables if v.space in ("global", "const")}
    except UnsupportedPtx as reason:
        report_fault(Status.INVALID_PTX, f"{path}: {reason}")
    require_runnable(ptx, from_ptx)
    require(ptx.entries.keys() <= resources.keys(), Status.INVALID_IMAGE, f"{path} has kernels that the cubin lacks")
    module = Module(path, device, ptx, resources, from_ptx)
    for variable, data in contents.items():
        allocation = heap.allocate(len(data), device, read_only=variable.space == "const", counted=False)
        allocation.data[:] = np.frombuffer(data, np.uint8)
        module.addresses[variable.name] = allocation.base
    write(c_uint64, out, state.add(module))


@call("cuModuleLoadData", "cuModuleLoadDataEx")
def load_module_data() -> None:
    raise CallError(Status.NOT_SUPPORTED, "the model finds a cubin's PTX by its path; use cuModuleLoad")


@call("cuModuleUnload")
def unload_module(handle: int) -> None:
    module = state.remove(handle, Module)
    module.loaded = False
    for function in module.functions.values():
        state.remove(function, Function)
    for address in module.addresses.values():
        heap.free(address)


@call("cuModuleGetFunction")
def get_function(out: int, handle: int, name_pointer: int) -> None:
    module, name = state.get(handle, Module), ctypes.string_at(name_pointer).decode()
    require(name in module.ptx.entries, Status.NOT_FOUND, f"{module.path} has no kernel {name}")
    if name not in module.functions:
        try:
            module.functions[name] = state.add(Function(module, module.ptx.entries[name]))
        except UnsupportedPtx as reason:
            report_fault(Status.INVALID_PTX, f"kernel {name} in {module.path}, {reason}")
    write(c_uint64, out, module.functions[name])


@call("cuModuleGetGlobal")
def get_global(out: int, size_out: int, handle: int, name_pointer: int) -> None:
    module, name = state.get(handle, Module), ctypes.string_at(name_pointer).decode()
    require(name in module.addresses, Status.NOT_FOUND, f"{module.path} has no variable {name}")
    write(c_uint64, out, module.addresses[name])
    if size_out:
        write(c_uint64, size_out, next(variable.size for variable in module.ptx.variables if variable.name == name))


@call("cuFuncGetAttribute")
def function_attribute(out: int, attribute: Int, handle: int) -> None:
    function = state.get(handle, Function)
    version = int(function.module.ptx.target.removeprefix("sm_").rstrip("af"))
    values = function.attributes | {
        0: function.max_threads,  # MAX_THREADS_PER_BLOCK
        1: function.static_shared,  # SHARED_SIZE_BYTES
        3: function.resources.frame_bytes,  # LOCAL_SIZE_BYTES
        4: function.resources.registers,  # NUM_REGS
        5: version,  # PTX_VERSION
        6: version,  # BINARY_VERSION
    }
    require(attribute in values, Status.INVALID_VALUE, f"function attribute {attribute} is not modelled")
    write(c_int, out, values[attribute])


@call("cuFuncSetAttribute")
def set_function_attribute(handle: int, attribute: Int, value: Int) -> None:
    function = state.get(handle, Function)
    ranges = {
        _MAX_DYNAMIC_SHARED: (0, state.settings.architecture.shared_per_block - function.static_shared),
        _CARVEOUT: (-1, 100),
        _NON_PORTABLE_CLUSTERS: (0, 1),
    }
    require(attribute in ranges, Status.INVALID_VALUE, f"setting function attribute {attribute} is not modelled")
    least, most = ranges[attribute]
    require(least <= value <= most, Status.INVALID_VALUE, f"attribute {attribute} is {value}, not {least} to {most}")
    function.attributes[attribute] = value
