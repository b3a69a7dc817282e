"""The model's state in this process, and the table of handles that it has given out."""

import ctypes
import itertools
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from .codes import Status
from .errors import CallError
from .settings import Settings

Object = TypeVar("Object")


@dataclass(frozen=True)
class LaunchRecord:
    """A kernel, or a cuBLASLt matmul, that ran."""

    kernel: str
    stream: int
    device: int
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    cluster: tuple[int, ...] = ()
    shared_bytes: int = 0
    programmatic: bool = False


@dataclass
class Counters:
    allocations: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0
    synchronizations: int = 0
    launches: list[LaunchRecord] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        """Starts counting afresh. Memory that is still allocated stays counted."""
        self.allocations = self.synchronizations = 0
        self.peak_bytes = self.live_bytes
        self.launches.clear()
        self.calls.clear()


class State:
    def __init__(self) -> None:
        self.settings = Settings()
        self.counters = Counters()
        self.faults: list[str] = []
        self.last_error: tuple[int, str] = (Status.SUCCESS, "")
        self.initialized = False
        self.interpreter: ctypes.CDLL | None = None
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x6000_0000_0000, 0x100)  # never reused, so a stale handle is caught

    def add(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def get(self, handle: int, kind: type[Object], status: int = Status.INVALID_HANDLE) -> Object:
        thing = self._objects.get(handle)
        if not isinstance(thing, kind):
            raise CallError(status, f"{handle:#x} is not a live {kind.__name__} handle")
        return thing

    def remove(self, handle: int, kind: type[Object], status: int = Status.INVALID_HANDLE) -> Object:
        thing = self.get(handle, kind, status)
        del self._objects[handle]
        return thing


state = State()


def report_fault(status: int, message: str) -> NoReturn:
    state.faults.append(message)
    print(f"gpu model: {message}", file=sys.stderr)
    raise CallError(status, message)
