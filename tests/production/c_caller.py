"""Calls a build's C library as a C program would, knowing only its header."""

import ctypes
import re

import numpy as np

from kgen.ir.attributes import read_attributes
from kgen.ir.binding import output_shapes
from kgen.ir.blocks import checkpoint_arrays
from kgen.ir.op import REST
from kgen.ir.shapes import shape_in_values
from kgen.reference.samples import sample_inputs
from kgen.spec.format_arrays import stored_arrays

GUARD = 128


class Problem(ctypes.Structure):
    _fields_ = [*((axis, ctypes.c_int64) for axis in "mnk"), ("threads", ctypes.c_int), ("x_type", ctypes.c_int)]


class Axes(ctypes.Structure):
    _fields_ = [("count", ctypes.c_int64), ("sizes", ctypes.c_int64 * 6)]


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
        status, size, workspace_bytes = self.sizes(op, "pack_bytes", problem)
        packed, workspace = buffer(size), buffer(workspace_bytes, 1)
        assert (status, self.pack(op, problem, arrays, packed, workspace)) == ("OK", "OK")
        assert has_guards(packed) and has_guards(workspace)
        return packed

    def problem(self, op, **members):
        """The op's own struct, or else a kgen_problem. Members that it lacks are passed over."""
        found = re.search(rf"\{{([^{{}}]*)\}} kgen_{op.name}_problem;", self.header)
        fields = [] if found else Problem._fields_
        for name, member, lengths in re.findall(r"^    (\w+) (\w+)([][\d]*);", found[1], re.MULTILINE) if found else ():
            kind = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "kgen_axes": Axes}.get(name, ctypes.c_int)
            for length in reversed(re.findall(r"\d+", lengths)):
                kind *= int(length)
            fields.append((member, kind))
        record = type("OwnProblem", (ctypes.Structure,), {"_fields_": fields})
        return record(**{name: members[name] for name, _ in fields if name in members})


class SampledCall:
    """Any op on sampled inputs. `sizes` are as `sample_inputs` takes them, and `settings` as `prepare` does."""

    def __init__(self, library, op, sizes, settings=None, seed=0):
        self.library, self.op, self.attributes = library, op, read_attributes(op, settings or {})
        self.inputs = sample_inputs(op, sizes, self.attributes, seed)
        shapes, self.arrays = {}, {}
        for name, value in self.inputs.items():
            if not isinstance(value, dict):
                shapes[name], self.arrays[name] = value.shape, np.array(value, order="C")
                continue
            tensor = next(tensor for tensor in op.tensors if tensor.name == name)
            if tensor in op.outputs:
                self.arrays |= {f"{name}.{key}": part for key, part in value.items()}
                shapes |= {f"{name}.{key}": part.shape for key, part in value.items()}
                continue
            shapes[name] = shape_in_values(tensor, {f"{name}.{key}": part.shape for key, part in value.items()})
            rows = {
                key: part.reshape(np.prod(part.shape[:-1], dtype=int), part.shape[-1]) for key, part in value.items()
            }
            stored = checkpoint_arrays(tensor, shapes[name], rows)
            parts = {f"{name}_{key}": a for key, a in stored.items()} if isinstance(stored, dict) else {name: stored}
            self.arrays |= {key: np.array(array, order="C") for key, array in parts.items()}
        self.members = vars(self.attributes) | {axis.lower(): size for axis, size in sizes.items()} | {"threads": 3}
        for tensor in (tensor for tensor in op.inputs if REST in tensor.layout):
            first, shape = tensor.layout.index(REST), shapes[tensor.name]
            own = shape[first : first + len(shape) - len(tensor.layout) + 1]
            self.members[f"{tensor.name}_axes"] = len(own), own
        self.shapes = output_shapes(op, shapes, self.attributes)

    def problem(self, **changed):
        return self.library.problem(self.op, **self.members | changed)

    def run(self, **changed):
        """The status and the outputs."""
        library, op, problem, arrays = self.library, self.op, self.problem(), self.arrays | changed
        outputs = {s.name: buffer(int(np.prod(self.shapes[s.name])) * s.dtype.size, 8) for s in op.output_slots}
        for slot in op.destinations:
            outputs[slot.name][:] = arrays[slot.name].reshape(-1).view(np.uint8)
        status, size = library.sizes(op, "workspace_bytes", problem)
        assert status == "OK"
        workspace = buffer(size, 1)
        members = {name.partition(".")[0]: array for name, array in outputs.items()}  # of formats with one array
        status = library.run(op, problem, library.packed(op, problem, arrays), arrays | members, workspace)
        assert all(map(has_guards, [workspace, *outputs.values()]))
        return status, {
            s.name: outputs[s.name].view(s.dtype.numpy).reshape(self.shapes[s.name]) for s in op.output_slots
        }
