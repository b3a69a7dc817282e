"""The modelled card, through the same C calls that drive a real one."""

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from kgen.errors import TargetError
from kgen.runtime.tpc.libraries import OpLibrary, TpcBuffer, base

# A layer may be collected, and so released, by a thread that holds the lock.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def call(function: str, *arguments: Any) -> None:
    model = base()
    if getattr(model, f"kgen_gaudi_{function}")(*arguments):
        raise TargetError(f"tpc:model: {(model.kgen_model_take_fault() or model.kgen_gaudi_error()).decode()}")


def buffers(arrays: Mapping[str, np.ndarray]) -> tuple[ctypes.Array, int]:
    """The arrays must be contiguous, and outlive the call."""
    entries = [TpcBuffer(name.encode(), array.ctypes.data, 0, array.nbytes) for name, array in arrays.items()]
    return (TpcBuffer * len(entries))(*entries), len(entries)


class _Card:
    """Open for as long as it has layers."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        self.users = 0

    def take(self) -> None:
        self.users += 1
        if self.users == 1:
            try:
                call("open", byref(self.handle))
            except BaseException:
                self.users = 0
                raise

    def give_back(self, layer: c_void_p) -> None:
        with LOCK:
            base().kgen_gaudi_release(layer)
            self.users -= 1
            if not self.users:
                base().kgen_gaudi_close(self.handle)


CARD = _Card()


class TpcLayer:
    def __init__(self, library: OpLibrary, n: int, k: int, constants: Mapping[str, np.ndarray], batch: int = 1) -> None:
        self._library, self.handle = library, c_void_p()
        with LOCK:
            CARD.take()
            weakref.finalize(self, CARD.give_back, self.handle).atexit = False
            call("prepare", CARD.handle, library.op, batch, n, k, *buffers(constants), byref(self.handle))

    def run(self, m: int, route: str, tensors: Mapping[str, np.ndarray]) -> int:
        """Returns how many vector instructions the TPC kernels took."""
        model = base()
        with LOCK:
            model.kgen_model_use(self._library.glue)
            model.kgen_model_take_instructions()
            call("run", self.handle, m, route.encode(), *buffers(tensors))
            return model.kgen_model_take_instructions()
