"""Times calls on a GPU. They are replayed from a graph, so that Python's own time takes no part."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.memory import download as to_host
from kgen.runtime.cuda.streams import capture_lock
from kgen.runtime.tensors import DeviceArray

__all__ = ["time_calls", "to_device", "to_host"]

_ROUNDS = 3
_ROUND_SECONDS = 1e-3
_MOST_CALLS = 64  # in a graph, unless there are more different ones


def to_device(array: np.ndarray) -> DeviceArray:
    return buffers.upload(open_device(None), np.asarray(array))


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """The median seconds of a call, taking `calls` in turn. Their tensors are from `to_device`; none allocates."""
    device = open_device(None)
    stream = device.own_stream
    with device.current():
        once = _replay_seconds(calls, stream, 1)
        repeats = max(1, min(int(_ROUND_SECONDS / max(once, 1e-6)), _MOST_CALLS // len(calls)))
        if once > 100 * _ROUND_SECONDS:
            return once / len(calls)
        return _replay_seconds([*calls] * repeats, stream, _ROUNDS) / (len(calls) * repeats)


def _replay_seconds(calls: Sequence[Callable[[], object]], stream: int, rounds: int) -> float:
    with _captured(calls, stream) as graph, ExitStack() as cleanup:
        events = [call(cu.cuEventCreate, 0) for _ in range(rounds + 1)]
        for event in events:
            cleanup.callback(cu.cuEventDestroy, event)
        for event in events:  # the first replay only warms up
            call(cu.cuGraphLaunch, graph, stream)
            call(cu.cuEventRecord, event, stream)
        call(cu.cuStreamSynchronize, stream)
        return statistics.median(call(cu.cuEventElapsedTime, *events[i : i + 2]) for i in range(rounds)) / 1000


@contextmanager
def _captured(calls: Sequence[Callable[[], object]], stream: int) -> Iterator[Any]:
    with ExitStack() as cleanup:
        with capture_lock:
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for each in calls:
                each()
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
            cleanup.callback(cu.cuGraphDestroy, graph)
        runnable = call(cu.cuGraphInstantiate, graph, 0)
        cleanup.callback(cu.cuGraphExecDestroy, runnable)
        yield runnable
