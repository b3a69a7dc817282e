"""The heuristic and the matmul. The algorithms all give the same result, and differ in what they demand."""

import ctypes
import struct
from ctypes import c_float, c_int
from dataclasses import dataclass

from ..abi import Int, call, read, write
from ..driver.devices import current_device
from ..driver.memory import heap, note_use
from ..driver.ordering import Use
from ..driver.streams import Stream, find_stream, submit
from ..errors import CallError, require
from ..state import LaunchRecord, report_fault, state
from .compute import extent, multiply, vector
from .descriptors import Handle, LtStatus, Preference
from .problem import BIAS, DEVICE_POINTERS, DTYPES, OUTER_VECTOR, Problem, supported

_ALGORITHM = struct.Struct("<16s8sQ32x")  # a mark, the architecture it was chosen for, and its index
_RESULT = struct.Struct("<64sQif16x")  # cublasLtMatmulHeuristicResult_t
_MARK = b"model algorithm."
_SCALE_ALIGNMENT = 16


@dataclass(frozen=True)
class Algorithm:
    alignment: int  # of the matrices' addresses, beyond what the problem needs
    splits: int  # of K; each has its partial result in the workspace

    def workspace(self, problem: Problem) -> int:
        return 4 * self.splits * problem.d["rows"] * problem.d["columns"] if self.splits > 1 else 0

    def result(self, problem: Problem) -> bytes:
        encoded = _ALGORITHM.pack(_MARK, state.settings.arch.encode(), _ALGORITHMS.index(self))
        return _RESULT.pack(encoded, self.workspace(problem), LtStatus.SUCCESS, 1.0)


_ALGORITHMS = (Algorithm(16, 2), Algorithm(16, 1), Algorithm(1, 4), Algorithm(1, 1))


def _read_algorithm(pointer: int) -> Algorithm:
    require(pointer, LtStatus.INVALID_VALUE, "the algorithm is a null pointer")
    mark, arch, index = _ALGORITHM.unpack(ctypes.string_at(pointer, _ALGORITHM.size))
    known = mark == _MARK and arch.rstrip(b"\0") == state.settings.arch.encode() and index < len(_ALGORITHMS)
    supported(known, "the algorithm did not come from this library on this architecture")
    return _ALGORITHMS[index]


def _problem(handle: int, operation: int, *layouts: int) -> Problem:
    device = state.get(handle, Handle, LtStatus.NOT_INITIALIZED).device
    try:
        require(device == current_device(), LtStatus.INVALID_VALUE, f"the handle belongs to device {device}")
    except CallError as error:
        raise CallError(LtStatus.INVALID_VALUE, str(error)) from None
    return Problem.checked(operation, *layouts)


@call("cublasLtMatmulAlgoGetHeuristic")
def heuristic(
    handle: int, operation: int, a: int, b: int, c: int, d: int, wishes: int, wanted: Int, results: int, count: int
) -> None:
    problem, preference = _problem(handle, operation, a, b, c, d), Preference.snapshot(wishes)
    require(wanted > 0 and results and count, LtStatus.INVALID_VALUE, "there is no room for a result")
    fitting = [
        algorithm
        for algorithm in _ALGORITHMS
        if algorithm.workspace(problem) <= preference["max_workspace"]
        and (algorithm.splits == 1 or preference["reduction_schemes"])
        and all(
            preference[f"alignment_{name}"] >= max(algorithm.alignment, problem.alignment(layout))
            for name, layout in problem.layouts.items()
        )
    ][:wanted]
    write(c_int, count, len(fitting))
    supported(fitting, "no algorithm accepts these alignments")
    ctypes.memmove(results, b"".join(algorithm.result(problem) for algorithm in fitting), len(fitting) * _RESULT.size)


@call("cublasLtMatmulAlgoCheck")
def check_algorithm(handle: int, operation: int, a: int, b: int, c: int, d: int, algorithm: int, out: int) -> None:
    """As in the library, the result's own copy of the algorithm is left alone."""
    result = _read_algorithm(algorithm).result(_problem(handle, operation, a, b, c, d))[_ALGORITHM.size :]
    require(out, LtStatus.INVALID_VALUE, "there is no room for a result")
    ctypes.memmove(out + _ALGORITHM.size, result, len(result))


def _check_pointers(problem: Problem, algorithm: Algorithm, addresses: dict[str, int]) -> None:
    operation = problem.operation
    for name, address in addresses.items():
        alignment = max(algorithm.alignment, problem.alignment(problem.layouts[name]))
        require(address or name == "c", LtStatus.INVALID_VALUE, f"{name.upper()} is a null pointer")
        supported(address % alignment == 0, f"{name.upper()} is not aligned to {alignment} bytes")
    if operation["epilogue"] & BIAS:
        require(operation["bias"], LtStatus.INVALID_VALUE, "the epilogue needs a bias pointer")
        supported(operation["bias"] % DTYPES[problem.bias_type].itemsize == 0, "the bias is misaligned")
    for name in ("a_scale", "b_scale"):
        is_vector = operation[f"{name}_mode"] == OUTER_VECTOR
        require(operation[name] or not is_vector, LtStatus.INVALID_VALUE, f"{name} is a null pointer")
        supported(operation[name] % (_SCALE_ALIGNMENT if is_vector else 4) == 0, f"{name} is misaligned")


@call("cublasLtMatmul")
def matmul(
    handle: int,
    operation: int,
    alpha: int,
    a: int,
    a_layout: int,
    b: int,
    b_layout: int,
    beta: int,
    c: int,
    c_layout: int,
    d: int,
    d_layout: int,
    algorithm_pointer: int,
    workspace: int,
    workspace_bytes: int,
    stream: int,
) -> None:
    problem = _problem(handle, operation, a_layout, b_layout, c_layout, d_layout)
    algorithm = _read_algorithm(algorithm_pointer) if algorithm_pointer else _ALGORITHMS[-1]
    addresses, needed = {"a": a, "b": b, "c": c, "d": d}, algorithm.workspace(problem)
    _check_pointers(problem, algorithm, addresses)
    require(alpha and beta, LtStatus.INVALID_VALUE, "alpha or beta is a null pointer")
    require(workspace % 256 == 0, LtStatus.INVALID_VALUE, "the workspace is not aligned to 256 bytes")
    supported(workspace_bytes >= needed, f"the algorithm needs {needed} bytes of workspace, not {workspace_bytes}")
    factors = []
    if problem.operation["pointer_mode"] != DEVICE_POINTERS:
        factors = [read(c_int if problem.is_integer else c_float, pointer).value for pointer in (alpha, beta)]
        supported(not problem.is_integer or set(factors) <= {0, 1}, "with s32 output alpha and beta must be 0 or 1")

    def run(on: Stream) -> None:
        state.counters.launches.append(LaunchRecord("cublasLtMatmul", on.handle, on.device))
        try:
            heap.view(workspace, needed).fill(0xFF)
            on_device = (vector(pointer, problem.operation["scale_type"], 1).item() for pointer in (alpha, beta))
            multiply(problem, addresses, *(factors or on_device))
        except CallError as error:
            report_fault(error.status, f"cublasLtMatmul: {error}")
        uses = [Use(addresses[x], addresses[x] + extent(problem.layouts[x]), writes=x == "d") for x in "abd"]
        for use in uses + [Use(workspace, workspace + needed, writes=True)] * bool(needed):
            note_use(on, use, "cublasLtMatmul", is_kernel=True)

    try:
        submit(find_stream(stream), run)
    except CallError as error:
        raise CallError(LtStatus.EXECUTION_FAILED, str(error)) from None
