"""Array libraries that keep their work in a stream of their own, for the tests of ordering.

PyTorch and CuPy do not start on the CPU model, so a stand-in with CuPy's interface takes their place there.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from gpu_bench import ON_HARDWARE

from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.streams import new_stream
from kgen.runtime.cuda.timing import to_device
from kgen.runtime.tensors import adopt


class Library(NamedTuple):
    put: Callable  # from a NumPy array
    stream: int  # which is its current one

    def later(self, values):
        """A tensor of zeros, which gets these values only after a long wait in the stream."""
        tensor, source = self.put(np.zeros_like(values)), to_device(values)
        _kept.append(source)
        delay(self.stream)
        call(cu.cuMemcpyDtoDAsync, adopt("tensor", tensor).pointer, source.pointer, source.nbytes, self.stream)
        return tensor

    def get(self, tensor):
        """Waits for this library's stream alone."""
        return buffers.read(open_device(None), adopt("tensor", tensor), self.stream)


_kept = []


@functools.cache
def _ballast():
    return buffers.Allocation(open_device(None), 1 << 30)


def delay(stream):
    """The model reasons out a race. A real GPU needs time for one to show."""
    for _ in range(100 * ON_HARDWARE):
        call(cu.cuMemsetD8Async, _ballast().pointer, 0, _ballast().size, stream)


class _StandInArray:
    def __init__(self, array):
        self.array, self.dtype, self.shape = array, array.dtype, array.shape
        self.data, self.flags = SimpleNamespace(ptr=array.pointer), SimpleNamespace(c_contiguous=True)
        self.device = contextlib.nullcontext()
        self.device.id = array.device
        _kept.append(array)  # as a memory pool does


@contextlib.contextmanager
def stand_in():
    device, stream = open_device(None), new_stream()
    cupy = SimpleNamespace(
        ndarray=_StandInArray,
        empty=lambda shape, dtype: _StandInArray(buffers.allocate(device, shape, dtype)),
        cuda=SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=stream)),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        yield Library(lambda values: _StandInArray(to_device(values)), stream)
    call(cu.cuStreamDestroy, stream)


@contextlib.contextmanager
def torch():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        yield Library(lambda values: torch.from_numpy(values).cuda(), stream.cuda_stream)


@contextlib.contextmanager
def cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield Library(cupy.asarray, stream.ptr)


@contextlib.contextmanager
def opened(library):
    with open_device(None).current():
        with library() as found:
            yield found
        call(cu.cuCtxSynchronize)
        _kept.clear()


LIBRARIES = [stand_in, torch, cupy] if ON_HARDWARE else [stand_in]


class OnlyDLPack:
    """A tensor of a library that kgen does not know."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__
