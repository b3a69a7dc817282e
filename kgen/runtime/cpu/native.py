"""Loads compiled kernels into this process, and binds jobs to them."""

import ctypes
import dataclasses
import struct
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Literal

import numpy as np

from kgen.emitters.c.kernels import runtime_source
from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.runtime.cpu.processor import thread_count
from kgen.schedule.cpu.job import FUNCTIONS, Job
from kgen.toolchain.binaries import binary

# A constant, nothing, or an array that each call gives.
Binding = np.ndarray | None | Literal["argument"]
Run = Callable[..., object]
Binder = Callable[[Job, Mapping[str, Source], Sequence[Binding]], Run]

_PYTHON_FUNCTIONS = (
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyBytes_AsString", "PyLong_FromLong"),
)
_libraries: dict[Source, ctypes.CDLL] = {}


def bind(job: Job, sources: Mapping[str, Source], slots: Sequence[Binding]) -> Run:
    """A function of the workspace and the arguments. The caller keeps the constants alive."""
    _load([runtime_source(), *sources.values()])
    functions = [_address(_libraries[sources[name]][f"kgen_{name}"]) if name in sources else 0 for name in FUNCTIONS]
    addresses = [slot.ctypes.data if isinstance(slot, np.ndarray) else int(slot is not None) for slot in slots]
    words = [*functions, *dataclasses.astuple(job), len(slots), *addresses]
    return _built_in()(struct.pack(f"{len(words)}Q", *words))


def borrow_threads(parallel: Any, thread: Any) -> None:
    """From now on, jobs run on the threads of an OpenMP runtime, whose functions these are."""
    _load([runtime_source()])
    table = (ctypes.c_void_p * 2).in_dll(_libraries[runtime_source()], "kgen_openmp")
    table[1] = _address(thread)
    table[0] = _address(parallel)  # last, since it tells a running job that the other is there


def _load(sources: Iterable[Source]) -> None:
    missing = [source for source in dict.fromkeys(sources) if source not in _libraries]
    if not missing:
        return
    if threading.main_thread().is_alive():
        with ThreadPoolExecutor(thread_count()) as compilers:
            paths = list(compilers.map(binary, missing))
    else:  # Python starts no executor once the main thread has ended
        paths = list(map(binary, missing))
    for source, path in zip(missing, paths, strict=True):
        try:
            _libraries.setdefault(source, ctypes.CDLL(str(path)))
        except OSError as error:
            raise TargetError(f"cannot load a compiled kernel: {error}. Name another folder in KGEN_CACHE") from error


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _built_in() -> Callable[[bytes], Run]:
    """What makes a Python function of a bound job."""
    runtime = _libraries[runtime_source()]
    table = (ctypes.c_void_p * len(_PYTHON_FUNCTIONS)).in_dll(runtime, "kgen_python")
    table[:] = [_address(ctypes.pythonapi[name]) for name in _PYTHON_FUNCTIONS]
    method = ctypes.addressof(ctypes.c_char.in_dll(runtime, "kgen_method"))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda bound: create(method, bound, None)
