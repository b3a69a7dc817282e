"""Launches that are recorded once as a CUDA graph, and the memory in which they are replayed."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kgen.runtime.cuda.buffers import Allocation
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.streams import Event, new_stream

_GROWTH = 1.25  # so that sizes which creep up do not record every graph again at each step


class Recording:
    """What `launch(stream)` puts in a stream. It must neither allocate nor wait."""

    def __init__(self, device: Device, launch: Callable[[int], object]) -> None:
        with device.setting_up(), ExitStack() as cleanup:
            stream = new_stream()  # other threads may queue work in this thread's own meanwhile
            cleanup.callback(cu.cuStreamDestroy, stream)
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                launch(stream)
            finally:
                graph = call(cu.cuStreamEndCapture, stream)
                cleanup.callback(cu.cuGraphDestroy, graph)
            self._graph = call(cu.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, _destroy, device, self._graph).atexit = False  # type: ignore[misc]

    def replay(self, stream: int) -> None:
        call(cu.cuGraphLaunch, self._graph, stream)


def _destroy(device: Device, graph: Any) -> None:
    with device.setting_up():
        call(cu.cuGraphExecDestroy, graph)


class GraphWorkspace:
    """An allocation, with the graphs that have its addresses built in."""

    def __init__(self, device: Device, size: int) -> None:
        self.memory = Allocation(device, size)
        self.index_flag = 0  # the address that its first eight bytes hold
        # By run, each with the addresses of the state that it was recorded for.
        self.recordings: weakref.WeakKeyDictionary[Any, tuple[Any, Recording | None]] = weakref.WeakKeyDictionary()
        with device.setting_up():
            self.vacated = Event()


class GraphWorkspaces:
    """As many as threads have held at once, each as large as the most that was asked of it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._idle: list[GraphWorkspace] = []

    @contextmanager
    def borrowed(self, size: int, stream: int) -> Iterator[GraphWorkspace]:
        """For work in `stream`, which may still run when the workspace is returned. The device must be current."""
        with self._lock:
            workspace = self._idle.pop() if self._idle else None
        if workspace is None or workspace.memory.size < size:
            size, workspace = (
                max(size, int(workspace.memory.size * _GROWTH)) if workspace else size,
                None,
            )  # the old one goes first
            workspace = GraphWorkspace(self._device, size)
        else:
            call(cu.cuStreamWaitEvent, stream, workspace.vacated.handle, 0)
        try:
            yield workspace
        finally:
            call(cu.cuEventRecord, workspace.vacated.handle, stream)
            self._device.streams.note_work(stream)
            with self._lock:
                self._idle.append(workspace)
