"""Joins the stand-in libraries' C symbols to the Python functions that implement them."""

import ctypes
import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from .codes import Status
from .errors import CallError, require
from .state import state

# A parameter annotated `int` is a pointer or a 64-bit integer.
Int = Annotated[int, ctypes.c_int32]
Unsigned = Annotated[int, ctypes.c_uint32]

Implementation = TypeVar("Implementation", bound=Callable[..., int | None])
_CALLS: dict[str, tuple[Callable[..., int | None], list[Any]]] = {}
_LOCK = threading.RLock()


def call(*names: str) -> Callable[[Implementation], Implementation]:
    """Registers a function as these C calls. It succeeds by returning None, and fails by raising CallError."""

    def register(function: Implementation) -> Implementation:
        parameters = inspect.signature(function).parameters.values()
        types = [getattr(parameter.annotation, "__metadata__", [ctypes.c_uint64])[0] for parameter in parameters]
        _CALLS.update(dict.fromkeys(names, (function, types)))
        return function

    return register


def read(kind: Any, address: int) -> Any:
    require(address, Status.INVALID_VALUE, "an argument is a null pointer")
    return kind.from_address(address)


def write(kind: Any, address: int, value: float) -> None:
    read(kind, address).value = value


def header() -> str:
    """The text of calls.h. A C caller's header turns many driver names into their _v2 forms, so both are exported."""
    library = {name: name for name in _CALLS if name.startswith("cublasLt")}
    driver = {name: name for name in _CALLS if name not in library}
    driver = {f"{name}_v2": name for name in driver if not name.endswith("_v2")} | driver
    return "".join(
        f"#define {macro}(X) " + " ".join(f"X({symbol}, {name})" for symbol, name in sorted(calls.items())) + "\n"
        for macro, calls in (("DRIVER_CALLS", driver), ("CUBLASLT_CALLS", library))
    )


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def handler(symbol: bytes, arguments: Any) -> int:
    name = symbol.decode()
    function, types = _CALLS[name]
    with _LOCK:
        state.counters.calls[name] += 1
        was_collecting = gc.isenabled()
        gc.disable()  # a caller's finalizer could free memory in the middle of this call
        try:
            return function(*(kind(arguments[i]).value for i, kind in enumerate(types))) or 0
        except CallError as error:
            state.last_error = (error.status, f"{name}: {error}")
            return error.status
        except BaseException as error:  # ctypes would swallow it and return an arbitrary status
            traceback.print_exc(file=sys.stderr)
            state.last_error = (Status.UNKNOWN, f"{name}: the model itself failed with {error!r}")
            return Status.UNKNOWN
        finally:
            if was_collecting:
                gc.enable()
