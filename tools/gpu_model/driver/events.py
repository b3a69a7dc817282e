"""Events. They measure the host's time, which says nothing about a GPU's."""

import time
from ctypes import c_float, c_uint64
from dataclasses import dataclass, field

from ..abi import Unsigned, call, write
from ..codes import Status
from ..errors import require
from ..state import state
from .devices import current_device
from .ordering import Moment, wait_on_host
from .streams import Capture, Stream, captures, find_stream, forbid_during_capture, submit

_DISABLE_TIMING = 2


@dataclass
class Event:
    device: int
    timed: bool
    seconds: float | None = None
    capture: Capture | None = None
    moment: Moment = field(default_factory=dict)


@call("cuEventCreate")
def create_event(out: int, flags: Unsigned) -> None:
    write(c_uint64, out, state.add(Event(current_device(), not flags & _DISABLE_TIMING)))


@call("cuEventDestroy")
def destroy_event(handle: int) -> None:
    state.remove(handle, Event)


@call("cuEventRecord")
def record_event(handle: int, stream_handle: int) -> None:
    event, stream = state.get(handle, Event), find_stream(stream_handle)
    require(event.device == stream.device, Status.INVALID_HANDLE, "the event and the stream are on different devices")
    event.capture, event.seconds = stream.capture, None

    def stamp(_: Stream) -> None:
        event.seconds, event.moment = time.perf_counter(), stream.now()

    if not stream.capture:
        submit(stream, stamp)


@call("cuStreamWaitEvent")
def wait_for_event(stream_handle: int, handle: int) -> None:
    event, stream = state.get(handle, Event), find_stream(stream_handle)
    if event.capture and event.capture in captures and not stream.capture:
        require(stream.handle, Status.STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture")
        stream.capture = event.capture
        event.capture.streams.append(stream)
    elif stream.capture and event.seconds is not None:
        stream.capture.invalidated = True
        require(False, Status.STREAM_CAPTURE_ISOLATION, "the event was recorded outside the capture")
    elif not stream.capture:
        stream.follow(event.moment)


@call("cuEventQuery")
def query_event(handle: int) -> None:
    event = state.get(handle, Event)
    require(not event.capture, Status.CAPTURED_EVENT, "the event was last recorded in a capture")
    forbid_during_capture()
    wait_on_host(event.moment)


@call("cuEventSynchronize")
def synchronize_event(handle: int) -> None:
    query_event(handle)
    state.counters.synchronizations += 1


@call("cuEventElapsedTime")
def elapsed_time(out: int, start: int, end: int) -> None:
    events = [state.get(handle, Event) for handle in (start, end)]
    times = [event.seconds for event in events if event.timed and event.seconds is not None]
    require(len(times) == 2, Status.INVALID_HANDLE, "an event has no timing, or has not been recorded")
    write(c_float, out, 1000 * (times[1] - times[0]))
