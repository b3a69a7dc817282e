"""Where a call's tensors live: how they are made contiguous, allocated and handed back."""

import ctypes
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from kgen.errors import TensorError
from kgen.runtime.tensors import Array, is_torch, torch_dtypes

_MOST_KEPT_BYTES = 64 << 20


class Launcher(Protocol):
    """One choice, ready for one problem. It may be run from several threads at once."""

    workspace_bytes: int  # enough to align a buffer that starts anywhere

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        """Runs the op.

        `tensors` has every output slot, and every input slot that is not a constant. They are checked, contiguous and
        aligned to their element, and no output overlaps an input. The problem's views say where the elements lie in
        them, and gaps in an output are left as they are. `workspace` is long enough, or None to have the launcher
        find its own. On the host they are all NumPy arrays.
        """


class Memory(Protocol):
    """Made anew for each call, from the tensor whose kind the result takes."""

    def readable(self, name: str, array: Array, is_scalar: bool) -> Any:
        """The array as a launcher needs it: contiguous and aligned. It is copied only if it must be."""

    def writable(self, name: str, array: Array, inputs: Mapping[str, Any]) -> Any:
        """The caller's output as a launcher needs it; None if that must write elsewhere first."""

    def scratch(self, size: int) -> Array:
        """Bytes that last for this call."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    def copy(self, source: Array, destination: Array) -> None: ...

    def deliver(self, array: Array) -> Any:
        """What `empty` gave, as the caller's kind of tensor."""

    def workspace(self, array: Array, needed: int, tensors: Mapping[str, Any]) -> Any: ...

    def run(self, plan: Launcher, tensors: Mapping[str, Any], workspace: Any) -> None: ...


def check_workspace(size: int, needed: int, is_contiguous: bool, overlapped: str | None) -> None:
    if size < needed:
        raise TensorError(f"workspace has {size} bytes; this call needs {needed} (see workspace_bytes)")
    if not is_contiguous:
        raise TensorError("workspace must be contiguous and writable")
    if overlapped:
        raise TensorError(f"workspace shares memory with {overlapped}")


def check_distinct_elements(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
        raise TensorError(f"{name} is a broadcast view, whose elements share memory")


def host_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except ValueError:  # NumPy's error for more bytes than an address can count
        raise MemoryError(f"Unable to allocate an array with shape {shape} and data type {dtype}") from None


class _Spare(threading.local):
    """Each thread keeps its largest workspace: fresh pages would cost more than a small GEMM does."""

    buffer = np.empty(0, np.uint8)


_spare = _Spare()


def spare_bytes(size: int) -> np.ndarray:
    """At least so many, which are this thread's until it asks again."""
    if size > len(buffer := _spare.buffer):
        buffer = host_empty((size,), buffer.dtype)
        if size <= _MOST_KEPT_BYTES:
            _spare.buffer = buffer
    return buffer


def _as_torch(array: np.ndarray) -> Any:
    bits = sys.modules["torch"].from_numpy(array.view(f"i{array.dtype.itemsize}"))
    return bits.view(torch_dtypes()[array.dtype])


def host_kind(like: Any) -> Callable[[np.ndarray], Any] | None:
    """What turns a NumPy array into a tensor of the same library as `like`; None if it is to stay as it is."""
    if is_torch(like):
        return _as_torch
    if hasattr(like, "__array_namespace__") and not isinstance(like, np.ndarray | np.generic):
        return like.__array_namespace__().asarray
    return None


def _on_host(name: str, array: Array) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise TensorError(f'{name} is on a GPU, but this op was prepared for the host. Prepare it with target="cuda"')
    return array


class HostMemory:
    def __init__(self, like: Any) -> None:
        self._convert = None if type(like) is np.ndarray else host_kind(like)

    def readable(self, name: str, array: Array, is_scalar: bool) -> np.ndarray:
        array = _on_host(name, array)
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()

    def writable(self, name: str, array: Array, inputs: Mapping[str, Any]) -> np.ndarray | None:
        array = _on_host(name, array)
        is_free = array.flags.carray and not any(np.may_share_memory(array, other) for other in inputs.values())
        return array if is_free else None

    def scratch(self, size: int) -> np.ndarray:
        return spare_bytes(size)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return host_empty(shape, dtype)

    def copy(self, source: Any, destination: Any) -> None:
        destination[...] = source.reshape(destination.shape)

    def deliver(self, array: Any) -> Any:
        return self._convert(array) if self._convert else array

    def workspace(self, array: Array, needed: int, tensors: Mapping[str, Any]) -> np.ndarray:
        array = _on_host("workspace", array)
        overlapped = next((name for name, other in tensors.items() if np.may_share_memory(array, other)), None)
        check_workspace(array.nbytes, needed, array.flags.c_contiguous and array.flags.writeable, overlapped)
        return array

    def run(self, plan: Launcher, tensors: Mapping[str, Any], workspace: Any) -> None:
        plan.run(tensors, workspace)


def return_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, unless it is asked to give that back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
