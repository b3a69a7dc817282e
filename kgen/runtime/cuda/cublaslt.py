"""cuBLASLt's algorithms for one problem, and calls of them.

The library is column-major, so it is asked for the transposed product: w is its A, and x its B.
"""

import ctypes
import json
import threading
import warnings
import weakref
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from kgen.emitters.cuda.schedule.launches import LIBRARY_WORKSPACE, GemmProblem
from kgen.errors import KgenWarning, TargetError
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import Refused
from kgen.toolchain import cache as files

CACHE_VERSION = 1
_WANTED = 4
_ALIGNMENT = 16
_DATA_TYPES = {"f32": 0, "f16": 2, "i8": 3, "i32": 10, "bf16": 14, "e4m3": 28, "e5m2": 29}  # cudaDataType
_COMPUTE_32F, _COMPUTE_32I = 68, 72
_TRANSPOSED = 1
_NO_CANDIDATE = (7, 8, 15)  # INVALID_VALUE and ARCH_MISMATCH, which some types and attributes give, and NOT_SUPPORTED
_FIRST_WITH_VECTOR_SCALES = 120900  # an earlier library may take the mode's number without knowing it


@dataclass(frozen=True)
class Algorithm:
    opaque: bytes
    workspace_bytes: int


@cache
def _library() -> Any:
    """None if it is not installed."""
    try:
        from nvmath.bindings import cublasLt

        cublasLt.get_version()
    except (ImportError, RuntimeError):
        return None
    return cublasLt


def version() -> int | None:
    return _library().get_version() if _library() else None


@cache
def _handle(device: Device) -> int:
    with device.setting_up():
        return _library().create()


def _set(setter: Any, target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class _Descriptors:
    def __init__(self, problem: GemmProblem) -> None:
        lt, is_integer = _library(), problem.x_type.is_integer
        types = (_COMPUTE_32I, _DATA_TYPES["i32"]) if is_integer else (_COMPUTE_32F, _DATA_TYPES["f32"])
        self.operation = lt.matmul_desc_create(*types)
        weakref.finalize(self, lt.matmul_desc_destroy, self.operation).atexit = False  # type: ignore[misc]
        self.set("TRANSA", ctypes.c_int32(_TRANSPOSED))
        if problem.vector_scales:
            for name in ("A_SCALE_MODE", "B_SCALE_MODE"):
                self.set(name, ctypes.c_int32(lt.MatmulMatrixScale.OUTER_VEC_32F))
            self.set_scales(_ALIGNMENT, _ALIGNMENT)  # the heuristic looks at the addresses, but not behind them
        m, n, k = problem.m, problem.n, problem.k
        self.w, self.x, self.out = layouts = [
            lt.matrix_layout_create(_DATA_TYPES[dtype.name], rows, columns, rows)
            for dtype, rows, columns in ((problem.w_type, k, n), (problem.x_type, k, m), (problem.out_type, n, m))
        ]
        for layout in layouts:
            weakref.finalize(self, lt.matrix_layout_destroy, layout).atexit = False  # type: ignore[misc]
        self.all = (self.operation, self.w, self.x, self.out, self.out)

    def set(self, name: str, value: Any) -> None:
        _set(_library().matmul_desc_set_attribute, self.operation, _library().MatmulDescAttribute[name], value)

    def set_scales(self, x_scale: int, w_scale: int) -> None:
        self.set("A_SCALE_POINTER", ctypes.c_void_p(w_scale))
        self.set("B_SCALE_POINTER", ctypes.c_void_p(x_scale))


@lru_cache(maxsize=4096)
def algorithms(device: Device, problem: GemmProblem) -> tuple[Algorithm, ...]:
    """The heuristic's answers, best first. They are kept on disk, by device and library version."""
    if not (release := version()) or release // 10000 > device.driver_version // 1000:
        return ()
    if problem.vector_scales and release < _FIRST_WITH_VECTOR_SCALES:
        return ()
    key = f"{device.identity} cuBLASLt {release} {problem}"
    path = files.cache_folder() / "cublaslt" / f"{files.checksum(key.encode())[:32]}.json"
    try:
        with device.setting_up():
            descriptors = _Descriptors(problem)
            if (stored := _reloaded(device, descriptors, path, key)) is not None:
                return stored
            found = _ask_heuristic(device, descriptors)
    except _library().cuBLASLtError as error:
        if error.status not in _NO_CANDIDATE:
            warnings.warn(f"cuBLASLt is passed over, since it failed: {error}", KgenWarning, stacklevel=1)
        return ()
    record = {"version": CACHE_VERSION, "key": key, "algorithms": [algorithm.opaque.hex() for algorithm in found]}
    files.write_if_possible(path, json.dumps(record, indent=1).encode())
    return found


def _reloaded(device: Device, descriptors: _Descriptors, path: Any, key: str) -> tuple[Algorithm, ...] | None:
    """None if there is no record, or the library no longer accepts it."""
    lt, result = _library(), np.zeros(1, _library().matmul_heuristic_result_dtype)
    try:
        record = json.loads(path.read_bytes())
        if (record["version"], record["key"]) != (CACHE_VERSION, key):
            return None
        found = []
        for opaque in map(bytes.fromhex, record["algorithms"]):
            words = np.frombuffer(opaque, np.uint64).reshape(8).copy()
            lt.matmul_algo_check(_handle(device), *descriptors.all, words.ctypes.data, result.ctypes.data)
            found.append(Algorithm(opaque, int(result["workspace_size"][0])))
    except (OSError, ValueError, LookupError, TypeError, lt.cuBLASLtError):
        return None
    return tuple(found)


def _ask_heuristic(device: Device, descriptors: _Descriptors) -> tuple[Algorithm, ...]:
    lt = _library()
    wishes: dict[str, Any] = {f"MIN_ALIGNMENT_{matrix}_BYTES": ctypes.c_uint32(_ALIGNMENT) for matrix in "ABCD"}
    wishes["MAX_WORKSPACE_BYTES"] = ctypes.c_uint64(LIBRARY_WORKSPACE)
    # The other ways to add up parts of K round them to the output's type first.
    wishes["REDUCTION_SCHEME_MASK"] = ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE)
    results, count = np.zeros(_WANTED, lt.matmul_heuristic_result_dtype), ctypes.c_int32(0)
    preference = lt.matmul_preference_create()
    try:
        for name, value in wishes.items():
            _set(lt.matmul_preference_set_attribute, preference, lt.MatmulPreferenceAttribute[name], value)
        answers = (_WANTED, results.ctypes.data, ctypes.addressof(count))
        lt.matmul_algo_get_heuristic(_handle(device), *descriptors.all, preference, *answers)
    finally:
        lt.matmul_preference_destroy(preference)
    usable = (result for result in results[: count.value] if not result["state"])
    return tuple(Algorithm(result["algo"].tobytes(), int(result["workspace_size"])) for result in usable)


class Matmul:
    def __init__(self, device: Device, problem: GemmProblem, algorithm: Algorithm) -> None:
        self.workspace_bytes = algorithm.workspace_bytes
        self._handle, self._descriptors = _handle(device), _Descriptors(problem)
        self._algorithm = np.frombuffer(algorithm.opaque, np.uint64).copy()
        self._alpha = (ctypes.c_int32 if problem.x_type.is_integer else ctypes.c_float)(1)
        self._beta = ctypes.c_int32(0)  # which is 0.0 too
        self._scales = (0, 0)
        self._lock = threading.Lock()  # the scales are part of the descriptor

    def launch(
        self, x: int, w: int, out: int, scales: tuple[int, int], alpha: float, workspace: int, stream: int
    ) -> None:
        """`scales` are the addresses of x's and w's, or 0. The device must be current."""
        lt, layouts = _library(), self._descriptors
        with self._lock:
            try:
                if scales != self._scales:
                    layouts.set_scales(*scales)
                    self._scales = scales
                self._alpha.value = alpha  # type: ignore[assignment]
                lt.matmul(
                    self._handle,
                    layouts.operation,
                    *(ctypes.addressof(self._alpha), w, layouts.w, x, layouts.x),
                    *(ctypes.addressof(self._beta), out, layouts.out, out, layouts.out),
                    *(self._algorithm.ctypes.data, workspace, self.workspace_bytes, stream),
                )
            except lt.cuBLASLtError as error:
                kind = Refused if error.status in _NO_CANDIDATE else TargetError
                raise kind(f"cublasLtMatmul failed: {error}") from error
