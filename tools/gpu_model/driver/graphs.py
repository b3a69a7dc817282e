"""Graphs: the work that a capture recorded, run again in order."""

from ctypes import c_uint64
from dataclasses import dataclass

from ..abi import call, write
from ..codes import Status
from ..errors import CallError, require
from ..state import state
from .streams import Stream, Work, captures, find_stream, submit


@dataclass
class Graph:
    work: list[Work]


@dataclass
class ExecutableGraph:
    work: list[Work]


@call("cuStreamEndCapture")
def end_capture(handle: int, out: int) -> None:
    stream = find_stream(handle)
    capture = stream.capture
    if not capture:
        raise CallError(Status.ILLEGAL_STATE, "the stream is not capturing")
    require(capture.streams[0] is stream, Status.STREAM_CAPTURE_UNMATCHED, "the capture began on another stream")
    captures.remove(capture)
    for member in capture.streams:
        member.capture = None
    write(c_uint64, out, 0 if capture.invalidated else state.add(Graph(capture.work)))
    require(not capture.invalidated, Status.STREAM_CAPTURE_INVALIDATED, "an earlier call invalidated the capture")


@call("cuGraphInstantiateWithFlags", "cuGraphInstantiate")
def instantiate(out: int, graph: int) -> None:
    write(c_uint64, out, state.add(ExecutableGraph(state.get(graph, Graph).work)))


@call("cuGraphLaunch")
def launch_graph(handle: int, stream: int) -> None:
    graph = state.get(handle, ExecutableGraph)

    def run(on: Stream) -> None:
        for work in graph.work:
            work(on)

    submit(find_stream(stream), run)


@call("cuGraphDestroy")
def destroy_graph(handle: int) -> None:
    state.remove(handle, Graph)


@call("cuGraphExecDestroy")
def destroy_executable(handle: int) -> None:
    state.remove(handle, ExecutableGraph)
