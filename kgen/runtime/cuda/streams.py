"""Orders work between the streams of one GPU. That GPU must be current for every call here."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from kgen.runtime.cuda.driver import call, cu

LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # 0 is the legacy stream too

_NOT_CAPTURING = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_EVENTS_KEPT = 64

# Held while a stream of kgen's begins a capture, and between finding that one has not and waiting for it.
capture_lock = threading.RLock()


def new_stream() -> int:
    """It waits for no other stream, and none for it."""
    return int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def is_capturing(stream: int) -> bool:
    return call(cu.cuStreamIsCapturing, stream) != _NOT_CAPTURING


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait while some stream is capturing."""
    mode = call(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


class Event:
    def __init__(self) -> None:
        self.handle = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, cu.cuEventDestroy, self.handle).atexit = False  # type: ignore[misc]


def order(first: int, then: int) -> None:
    """Work that is queued in `then` from now on follows all that `first` holds now."""
    if is_capturing(then) and not is_capturing(first):
        with relaxed_capture():
            call(cu.cuStreamSynchronize, first)  # a graph cannot depend on work outside it
    else:
        event = Event()
        call(cu.cuEventRecord, event.handle, first)
        call(cu.cuStreamWaitEvent, then, event.handle, 0)


class Lease:
    """A thread's hold on a stream, which goes to another thread when this one ends."""

    def __init__(self, stream: int, idle: list[int]) -> None:
        self.stream = stream
        weakref.finalize(self, idle.append, stream)


class Streams:
    """kgen's own streams, and its work in the callers'.

    Waiting for the whole device would break any graph that is being captured, so each stream is followed by itself.
    """

    def __init__(self) -> None:
        self._lasting: set[int] = set()  # never destroyed, so it is enough to wait for them when the need comes
        self._events: dict[Hashable, Event] = {}  # after the last launch in each stream that its owner may destroy
        self._idle: list[int] = []
        self._lock = threading.Lock()

    def lease(self) -> Lease:
        """Its `stream` stays valid for good, since arrays name it."""
        with self._lock:
            stream = self._idle.pop() if self._idle else new_stream()
        self._lasting.add(stream)
        return Lease(stream, self._idle)

    def note_work(self, stream: int) -> None:
        """Follows launches that use kgen's memory."""
        if stream <= LEGACY_STREAM:
            self._lasting.add(LEGACY_STREAM)
        elif stream not in self._lasting and not is_capturing(stream):
            key = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
            with self._lock:
                if key not in self._events:
                    self._forget_finished()
                    self._events[key] = Event()
                call(cu.cuEventRecord, self._events[key].handle, stream)

    def _forget_finished(self) -> None:
        if len(self._events) >= _EVENTS_KEPT:
            with relaxed_capture():
                self._events = {key: event for key, event in self._events.items() if cu.cuEventQuery(event.handle)[0]}

    def wait_for_all(self) -> bool:
        """Waits for all the work that kgen has queued. False if a capture rules that out for now."""
        for event in list(self._events.values()):
            call(cu.cuEventSynchronize, event.handle)
        with capture_lock:
            for stream in list(self._lasting):
                status, capture = cu.cuStreamIsCapturing(stream)
                if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or (
                    not status and capture != _NOT_CAPTURING
                ):
                    return False
                call(cu.cuStreamSynchronize, stream)
        return True
