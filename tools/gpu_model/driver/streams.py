"""Streams and their capture. Work runs when it is submitted, unless its stream is capturing."""

import threading
from collections.abc import Callable
from ctypes import c_int, c_uint64
from dataclasses import dataclass, field

from ..abi import Int, Unsigned, call, read, write
from ..codes import Status
from ..errors import CallError, require
from ..state import state
from .devices import context_of, current_device
from .ordering import Timeline, wait_on_host

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # capture modes
_LEGACY, _PER_THREAD = 1, 2  # the handles of the default streams; 0 is the legacy one too


@dataclass(eq=False, kw_only=True)
class Stream(Timeline):
    device: int
    blocking: bool  # whether it synchronizes with the legacy stream
    capture: "Capture | None" = None


Work = Callable[[Stream], None]


@dataclass(eq=False)
class Capture:
    mode: int
    streams: list[Stream]
    thread: int = field(default_factory=threading.get_ident)
    work: list[Work] = field(default_factory=list)
    invalidated: bool = False


class _Thread(threading.local):
    capture_mode = GLOBAL


_thread = _Thread()
_defaults: dict[tuple[int, int], Stream] = {}
_unfinished: set[Stream] = set()
captures: list[Capture] = []


def find_stream(handle: int) -> Stream:
    if handle > _PER_THREAD:
        return state.get(handle, Stream)
    device, per_thread = current_device(), handle == _PER_THREAD
    key = (device, threading.get_ident() if per_thread else 0)
    return _defaults.setdefault(key, Stream(handle=_PER_THREAD if per_thread else 0, device=device, blocking=True))


def _spoil(spoiled: list[Capture], status: Status, message: str) -> None:
    for capture in spoiled:
        capture.invalidated = True
    require(not spoiled, status, message)


def _blocked_by_legacy(stream: Stream) -> list[Capture]:
    if stream.handle:
        return []
    return [c for c in captures if any(s.blocking and s.device == stream.device for s in c.streams)]


def forbid_during_capture() -> None:
    """For calls that are unsafe while a stream is capturing, such as allocation."""
    mode, thread = _thread.capture_mode, threading.get_ident()
    if mode != RELAXED:
        affected = [c for c in captures if (c.mode != RELAXED if c.thread == thread else c.mode == mode == GLOBAL)]
        _spoil(affected, Status.STREAM_CAPTURE_UNSUPPORTED, "not permitted while a stream is capturing")


def _follow_implicitly(stream: Stream) -> None:
    """The legacy stream and the blocking ones wait for each other."""
    _unfinished.difference_update([other for other in _unfinished if other.finished == other.latest])
    for other in _unfinished:
        if stream.blocking and other.blocking and stream.device == other.device and 0 in (stream.handle, other.handle):
            stream.follow(other.now())


def submit(stream: Stream, work: Work, is_kernel: bool = False) -> None:
    _spoil(_blocked_by_legacy(stream), Status.STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture")

    def run(on: Stream) -> None:
        _follow_implicitly(on)
        _unfinished.add(on)
        on.latest += 1
        if not is_kernel:
            on.in_use = {}
        work(on)

    if stream.capture:
        require(not stream.capture.invalidated, Status.STREAM_CAPTURE_INVALIDATED, "the capture has been invalidated")
        stream.capture.work.append(run)
    else:
        run(stream)


def finish_device(device: int) -> None:
    for stream in _unfinished:
        if stream.device == device:
            wait_on_host(stream.now())


@call("cuStreamCreate", "cuStreamCreateWithPriority")
def create_stream(out: int, flags: Unsigned) -> None:
    stream = Stream(device=current_device(), blocking=not flags & 1)
    stream.handle = state.add(stream)
    write(c_uint64, out, stream.handle)


@call("cuStreamDestroy")
def destroy_stream(handle: int) -> None:
    stream = state.remove(handle, Stream)
    if stream.capture in captures and stream.capture.streams[0] is stream:
        captures.remove(stream.capture)


@call("cuStreamGetCtx")
def stream_context(handle: int, out: int) -> None:
    write(c_uint64, out, context_of(find_stream(handle).device))


@call("cuStreamGetDevice")
def stream_device(handle: int, out: int) -> None:
    write(c_int, out, find_stream(handle).device)


@call("cuStreamQuery")
def query_stream(handle: int) -> None:
    stream = find_stream(handle)
    _spoil([stream.capture] if stream.capture else [], Status.STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing")
    _spoil(_blocked_by_legacy(stream), Status.STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture")
    forbid_during_capture()
    _follow_implicitly(stream)
    wait_on_host(stream.now())


@call("cuStreamSynchronize")
def synchronize_stream(handle: int) -> None:
    query_stream(handle)
    state.counters.synchronizations += 1


@call("cuCtxSynchronize")
def synchronize_context() -> None:
    device = current_device()
    active = [capture for capture in captures if capture.streams[0].device == device]
    _spoil(active, Status.STREAM_CAPTURE_UNSUPPORTED, "a stream of this context is capturing")
    finish_device(device)
    state.counters.synchronizations += 1


def _capture_mode(mode: int) -> int:
    require(mode in (GLOBAL, THREAD_LOCAL, RELAXED), Status.INVALID_VALUE, f"{mode} is not a capture mode")
    return mode


@call("cuThreadExchangeStreamCaptureMode")
def exchange_capture_mode(pointer: int) -> None:
    mode = read(c_int, pointer)
    _thread.capture_mode, mode.value = _capture_mode(mode.value), _thread.capture_mode


@call("cuStreamBeginCapture")
def begin_capture(handle: int, mode: Int) -> None:
    stream = find_stream(handle)
    require(stream.handle, Status.STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured")
    if stream.capture:
        raise CallError(Status.ILLEGAL_STATE, "the stream is already capturing")
    stream.capture = Capture(_capture_mode(mode), [stream])
    captures.append(stream.capture)


@call("cuStreamIsCapturing")
def is_capturing(handle: int, out: int) -> None:
    stream = find_stream(handle)
    require(not _blocked_by_legacy(stream), Status.STREAM_CAPTURE_IMPLICIT, "a blocking stream is capturing")
    write(c_int, out, 1 + stream.capture.invalidated if stream.capture else 0)
