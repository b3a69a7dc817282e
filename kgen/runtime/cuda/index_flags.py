"""How a kernel reports an index that is out of range: it sets a flag in host memory, which costs nothing to read."""

import ctypes
import threading

from kgen.errors import index_out_of_range, value_out_of_range
from kgen.ir.attention import CHECKED_TABLES
from kgen.runtime.cuda.driver import call, cu

_DEFAULT_STREAMS = (0, 1, 2)  # the null, the legacy and the per-thread stream


class _Words(ctypes.Structure):
    """`IndexFlag` in index_flag.j2, and then its address. The flag is set if `extent` or `table` is not 0."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("index", "extent", "table", "low", "high", "address"))


class IndexFlag:
    """It is never freed, since a kernel may still set it. The device must be current."""

    def __init__(self) -> None:
        host = int(call(cu.cuMemHostAlloc, ctypes.sizeof(_Words), cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self.address = int(call(cu.cuMemHostGetDevicePointer, host, 0))
        # Kernels take the address of the address, so that one recorded graph can report to the flag of any stream.
        self.argument = self.address + _Words.address.offset
        self._words = _Words.from_address(host)
        self._words.extent, self._words.table, self._words.address = 0, 0, self.address

    @property
    def is_set(self) -> bool:
        return self._words.extent != 0 or self._words.table != 0

    def check(self) -> None:
        """Raises once for all that was reported so far."""
        if not self.is_set:
            return
        words, where = self._words, "a kernel on the GPU"
        extent, table, words.extent, words.table = words.extent, words.table, 0, 0
        if table:
            raise value_out_of_range(where, CHECKED_TABLES[table - 1], words.index, words.low, words.high)
        raise index_out_of_range(where, words.index, extent)


def flag_key(stream: int) -> tuple[int, int]:
    """A stream has one flag. Threads use the default streams without agreeing to share, so there each has its own."""
    return stream, threading.get_ident() if stream in _DEFAULT_STREAMS else 0
