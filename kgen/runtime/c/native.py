"""Loads compiled kernels into this process, and binds jobs to them."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Literal

import numpy as np

from kgen.emitters.c.records import Job, set_function
from kgen.emitters.c.unit import runtime_source
from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.runtime.c.processor import thread_count
from kgen.toolchain.binaries import binary

# A constant, or an array that each call gives.
Binding = np.ndarray | Literal["argument"]
Run = Callable[..., Any]
Binder = Callable[[Job, Mapping[str, Source], Sequence[Binding]], Run]

_PYTHON_FUNCTIONS = (
    *("PyObject_GetBuffer", "PyBuffer_Release", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyBytes_AsString", "PyLong_FromLong"),
)
_libraries: dict[Source, ctypes.CDLL] = {}


def bind(job: Job, sources: Mapping[str, Source], slots: Sequence[Binding]) -> Run:
    """A function of the workspace and the arguments. The caller keeps the constants alive."""
    load(sources.values())
    for role, source in sources.items():
        set_function(getattr(job, job.member), role, function(source))
    addresses = [slot.ctypes.data if isinstance(slot, np.ndarray) else 1 for slot in slots]
    return built_in("kgen_method", [len(slots), *addresses], bytes(job))


def built_in(method: str, words: Sequence[int], head: bytes = b"") -> Run:
    """One of the runtime's methods as a Python function, with `head` and `words` as its `self`."""
    address = ctypes.addressof(ctypes.c_char.in_dll(runtime(), method))
    return _function_maker()(address, head + struct.pack(f"{len(words)}Q", *words), None)


def runtime() -> ctypes.CDLL:
    load([])
    return _libraries[runtime_source()]


def borrow_threads(parallel: Any, thread: Any) -> None:
    """From now on, jobs run on the threads of an OpenMP runtime, whose functions these are."""
    table = (ctypes.c_void_p * 2).in_dll(runtime(), "kgen_openmp")
    table[1] = _address(thread)
    table[0] = _address(parallel)  # last, since it tells a running job that the other is there


def load(sources: Iterable[Source]) -> None:
    """With the runtime. Those that need it are compiled side by side."""
    missing = [source for source in dict.fromkeys([runtime_source(), *sources]) if source not in _libraries]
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
def function(source: Source) -> int:
    return _address(_libraries[source][source.name])


@cache
def _function_maker() -> Callable[[int, bytes, None], Run]:
    table = (ctypes.c_void_p * len(_PYTHON_FUNCTIONS)).in_dll(runtime(), "kgen_python")
    table[:] = [_address(ctypes.pythonapi[name]) for name in _PYTHON_FUNCTIONS]
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))
