"""A CPU model of an NVIDIA GPU, behind the CUDA driver and cuBLASLt interfaces. See docs/internals/gpu-model.md."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Iterator
from typing import Any

from . import abi, build
from . import cublaslt as cublaslt
from . import driver as driver
from .settings import ARCHITECTURES, Settings, inherited_settings
from .state import state

__all__ = ["ARCHITECTURES", "configure", "configured", "counters", "faults", "install", "last_error", "settings"]

counters = state.counters
faults = state.faults  # a message for each kernel that has faulted, oldest first


def install(arch: str | None = None, **changes: Any) -> None:
    """Makes the model this process's CUDA driver. Call it before the first driver call; later calls only configure."""
    if state.interpreter is None:
        state.settings = inherited_settings()
        folder = build.library_folder()
        library = ctypes.CDLL(str(folder / build.CUBLASLT))
        ours = ctypes.CDLL(str(folder / build.DRIVER))
        if ctypes.CDLL(build.DRIVER)._handle != ours._handle:
            raise RuntimeError("another CUDA driver is already loaded; install the model before the first driver call")
        state.interpreter = ctypes.CDLL(str(folder / build.INTERPRETER))
        ctypes.c_void_p.in_dll(library, "gpu_model_handler").value = ctypes.cast(abi.handler, ctypes.c_void_p).value
    configure(**changes, **({"arch": arch} if arch else {}))


def settings() -> Settings:
    return state.settings


def configure(**changes: Any) -> None:
    """Changes any of arch, order, delivery, devices, sm_count and memory, from the next call on."""
    state.settings = dataclasses.replace(state.settings, **changes)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    """`configure` for the length of a `with` block."""
    before = state.settings
    configure(**changes)
    try:
        yield
    finally:
        state.settings = before


def last_error() -> str:
    """Why the latest failed call failed."""
    return state.last_error[1]
