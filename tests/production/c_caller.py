"""Calls a build's C library as a C program would, knowing only its header."""

import ctypes
import re

import numpy as np

from kgen.spec.format_arrays import stored_arrays

GUARD = 128


class Problem(ctypes.Structure):
    _fields_ = [*((axis, ctypes.c_int64) for axis in "mnk"), ("threads", ctypes.c_int), ("x_type", ctypes.c_int)]


def buffer(size, shift=0):
    """Poisoned, `shift` bytes past a cache line, and between guards."""
    whole = np.full(size + 3 * GUARD, 0xA5, np.uint8)
    start = GUARD + -whole.ctypes.data % 64 + shift
    return whole[start : start + size]


def has_guards(array):
    start = array.ctypes.data - array.base.ctypes.data
    return not array.size or ((array.base[:start] == 0xA5).all() and (array.base[start + array.nbytes :] == 0xA5).all())


def as_stored(op, blocks):
    arrays = stored_arrays(op.format, blocks) if op.format else {}
    return {f"w_{name}": array for name, array in arrays.items()} if isinstance(arrays, dict) else {"w": arrays}


def _sized(array):
    return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)


class Library:
    """Each call gives the name of its status."""

    def __init__(self, build):
        self.header = (build / "c/lib/kgen.h").read_text()
        self.native = ctypes.CDLL(str(build / "c/lib/libkgen.so"))
        self.native.kgen_refused_tensor.restype = self.native.kgen_instruction_set.restype = ctypes.c_char_p
        self.statuses = re.findall(r"^    KGEN_(\w+),", self.header, re.MULTILINE)

    def members(self, op, kind):
        found = re.search(rf"\{{([^{{}}]*)\}} kgen_{op.name}_{kind};", self.header)
        return re.findall(r"put (\w+?)_?;", found[1]) if found else []

    def _record(self, op, kind, arrays):
        given = [arrays.get(name) for name in self.members(op, kind)]
        words = [word for a in given for word in ((0, 0) if a is None else (a.ctypes.data, a.nbytes))]
        return (ctypes.c_size_t * len(words))(*words)

    def _call(self, op, function, *arguments):
        return self.statuses[getattr(self.native, f"kgen_{op.name}_{function}")(*arguments)]

    def sizes(self, op, function, problem):
        sizes = [ctypes.c_size_t(7) for _ in range(1 + (function == "pack_bytes"))]
        return self._call(op, function, problem, *map(ctypes.byref, sizes)), *(size.value for size in sizes)

    def pack(self, op, problem, arrays, packed, workspace):
        record = self._record(op, "constants", arrays)
        return self._call(op, "pack", problem, record, *_sized(packed), *_sized(workspace))

    def run(self, op, problem, packed, arrays, workspace):
        before = () if packed is None else _sized(packed)
        return self._call(op, "run", problem, *before, self._record(op, "tensors", arrays), *_sized(workspace))

    def packed(self, op, problem, arrays):
        if not self.members(op, "constants"):
            return None
        status, size, room = self.sizes(op, "pack_bytes", problem)
        packed, workspace = buffer(size), buffer(room, 1)
        assert (status, self.pack(op, problem, arrays, packed, workspace)) == ("OK", "OK")
        assert has_guards(packed) and has_guards(workspace)
        return packed
