"""One op at one shape, on data and buffers of its own, for checking and timing its candidates."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kgen.emitters.target import target_named
from kgen.errors import TensorError
from kgen.ir.attributes import Attributes, read_attributes
from kgen.ir.axes import matrix_form
from kgen.ir.op import REST, Op
from kgen.ir.problem import Choice, Problem
from kgen.ir.shapes import Sizes
from kgen.ops.schema import dtype_named
from kgen.reference.cases import Inputs
from kgen.reference.compare import mismatch, poisoned, relative_error
from kgen.reference.evaluate import Arrays
from kgen.reference.samples import sample_inputs, sample_shape
from kgen.runtime import Prepared, dispatch, prepare
from kgen.runtime.timer import Timer
from kgen.spec.dtypes import DType
from kgen.spec.format import Blocks
from kgen.spec.format_layout import BLOCKS
from kgen.tuning import clock
from kgen.tuning.shapes import OpShape, shape_for

_FEW_ROWS = 16  # up to here a layer's time is that of fetching its weights, which a model does not find in cache
_SMALL_BYTES = 1 << 20  # a model of layers this small does fit in cache
_MOST_COLD_BYTES = 256 << 20
_CHECKING_BYTES = 48  # that the reference may hold for each element of an op that it cannot cut into tiles


def constant_names(op: Op) -> set[str]:
    """What a model's layer knows beforehand: all but x, indices, and what has `...`, rows or the output's rank."""
    if op.kind == "attention":
        return set()
    weights = op.w if op.is_decode or (op.is_gemm and REST not in op.w.layout and not op.waits_for_x(op.w)) else None
    varying = [t for t in op.inputs if t is op.x or t.indexes or t.follows_x or REST in t.layout]
    varying += [t for t in op.extras if len(t.layout) == len(op.output.layout)]
    tables = [t for t in op.inputs if op.index and op.index.indexes in t.layout and not (t.choices or t.follows_x)]
    names = {tensor.name for tensor in varying if tensor is not weights and tensor not in tables}
    slots = (*op.input_slots, *(tensor.slot for tensor in op.formatted))
    return {slot.name for slot in slots if op.rows not in slot.layout} - names


def as_given(op: Op, arrays: Inputs) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reference's inputs as a caller gives them: those for `prepare`, and those for each call."""
    names = constant_names(op)
    return {name: a for name, a in arrays.items() if name in names}, {n: a for n, a in arrays.items() if n not in names}


def bound_call(layer: Prepared, tensors: Mapping[str, Any], device: Timer) -> Callable[..., Any]:
    """Runs the layer it is given, which is like this one, into poisoned outputs, with nothing left to allocate."""
    outputs = [device.put(poisoned(o.caller_shape, o.slot.dtype.numpy)) for o in layer.signature(tensors).outputs]
    size = layer.workspace_bytes(tensors)
    workspace = device.put(poisoned((size,), np.dtype(np.uint8))) if size else None
    out = tuple(outputs) if len(outputs) > 1 else outputs[0]
    return partial(dispatch, tensors=tensors, out=out, workspace=workspace)


class Workbench:
    """`blocks` are weights in the op's format, to use in place of random ones.

    Candidates and choices are those of `stage`. What is checked and timed is always the whole op.
    """

    def __init__(
        self,
        op: Op,
        shape: OpShape | tuple[int, int, int],
        target: str | None = None,
        x_dtype: DType | None = None,
        blocks: Blocks | None = None,
    ) -> None:
        self.op = op.with_x_dtype(x_dtype) if x_dtype in op.x.choices and x_dtype else op
        self.shape = shape = shape_for(op, shape)
        self.attributes = read_attributes(op, dict(shape.attributes))
        _check_size(self.op, shape, self.attributes)
        with clock.quiet_blas():
            self.arrays = sample_inputs(self.op, shape.axis_sizes, self.attributes, blocks=blocks)
        constants = as_given(self.op, self.arrays)[0]
        self._prepare = partial(prepare, op, constants, target=target, **dict(shape.attributes))
        self.layer = self._prepare()
        self.stage = self.layer.main_stage
        self._layers = [self.layer]
        self.device = self.layer.backend.timer
        self.tensors = self._tensors()

    def _tensors(self) -> dict[str, Any]:
        """A format of several arrays is made canonical on the host, so it stays there."""
        tensors, updated, put = as_given(self.op, self.arrays)[1], dict[str, Any](), self.device.put
        for tensor in (tensor for tensor in self.op.formatted if tensor.name in tensors):
            if tensor.format and tensor.format.parts[0].name == BLOCKS and len(tensors[tensor.name]) == 1:
                [tensors[tensor.name]] = tensors[tensor.name].values()
        for y in (y for y in self.op.outputs if y.name in tensors):  # those of a scatter, which a call may change
            given = tensors.pop(y.name)
            updated[y.name] = {key: put(a.copy()) for key, a in given.items()} if y.format else put(given.copy())
        return updated | {
            name: array if isinstance(array, dict) else self.device.put(array) for name, array in tensors.items()
        }

    def with_rows(self, m: int) -> "Workbench":
        """For the first `m` rows, with the same packed weights."""
        bench = copy.copy(self)
        bench.shape = self.shape.with_rows(m)
        slots = [slot for slot in self.op.input_slots if "M" in slot.layout]
        bench.arrays = self.arrays | {
            s.name: self.arrays[s.name].take(np.arange(m), s.layout.index("M")) for s in slots
        }
        bench.tensors = bench._tensors()
        return bench

    @property
    def candidates(self) -> list[Choice]:
        return self.layer.candidates(self.tensors, self.stage)

    @property
    def planned(self) -> Problem:
        """What the backend sees, and what tuning records are kept by."""
        return next(problem for stage, problem in self.layer.signature(self.tensors).problems if stage == self.stage)

    @property
    def tolerance(self) -> float:
        """Only a GEMM or attention has one, and it is the main stage."""
        stage = self.layer.main_stage
        return self.layer.backend.tolerance(self.layer.layers[stage], self.layer.packed.stages(self.op)[stage].op)

    @property
    def tuning_key(self) -> str:
        return self.layer.backend.tuning_key(self.layer.layers[self.stage], self.planned.op)

    @property
    def experts(self) -> tuple[int, int]:
        """How many the call picks, and how many there are. Other weights count as one."""
        if not (self.op.is_gemm and (index := self.op.index)):
            return 1, 1
        return len(np.unique(self.arrays[index.name])), dict(self.shape.sizes)[str(index.indexes)]

    @property
    def copies(self) -> list[Prepared]:
        """Enough equal layers that, taken in turn, each finds its weights where a model's layer would."""
        size = self.layer.packed_bytes
        is_cold = (
            self.planned.m <= _FEW_ROWS and size >= _SMALL_BYTES and bool(target_named(self.layer.target).families)
        )
        count = -(-min(3 * self.device.cache_bytes, _MOST_COLD_BYTES) // size) if is_cold else 1
        self._layers += [self._prepare() for _ in range(count - len(self._layers))]
        return self._layers[:count]

    def load(self, choice: Choice) -> None:
        self.layer.pinned(choice, self.stage).workspace_bytes(self.tensors)

    def run(self, choice: Choice) -> dict[str, np.ndarray]:
        layer = self.layer.pinned(choice, self.stage)
        result = bound_call(layer, self.tensors, self.device)(layer)
        results = result if isinstance(result, tuple) else (result,)
        return {slot.name: self.device.get(value) for slot, value in zip(self.op.output_slots, results, strict=True)}

    def mismatch(self, choice: Choice) -> str | None:
        return self.fault(self.run(choice))

    def fault(self, outputs: Arrays) -> str | None:
        """What is wrong with the outputs of `run`, or None."""
        with clock.quiet_blas():
            return mismatch(self.op, self.arrays, outputs, self.attributes, tolerance=self.tolerance)

    def error(self, outputs: Arrays) -> float:
        with clock.quiet_blas():
            return relative_error(self.op, self.arrays, outputs, self.attributes)

    def seconds(self, choice: Choice) -> float:
        layers = [layer.pinned(choice, self.stage) for layer in self.copies]
        call, turns = bound_call(layers[0], self.tensors, self.device), [self.tensors]
        if self.op.is_scatter:  # in place, or it would time a copy of the whole output
            call, turns = partial(call, out=None), [self._tensors()]
        if self.op.is_gemm and (index := self.op.index):  # other experts each time, as a model's tokens have
            (picked, count), ids = self.experts, self.arrays[index.name]
            others = ((ids + np.array(shift, ids.dtype)) % count for shift in range(1, count // picked))
            turns += (self.tensors | {index.name: self.device.put(each)} for each in others)
        for layer in layers:
            layer.workspace_bytes(self.tensors)  # plans it, so that no timed call does
        return self.device.time_calls([partial(call, layer, tensors=each) for each in turns for layer in layers])


def open_workbenches(
    op: Op,
    shapes: Sequence[OpShape | tuple[int, int, int]],
    target: str | None,
    dtype: str | None,
    blocks: Blocks | None = None,
) -> Iterator[Workbench]:
    """One for each shape. `dtype` names the type of x, for an op that takes several."""
    x_dtype = named_x_type(op, dtype)
    own = [shape_for(op, shape) for shape in shapes]
    for _, same_weights in itertools.groupby(own, key=lambda shape: shape.with_rows(0) if op.rows == "M" else shape):
        cases = list(same_weights)
        bench = Workbench(op, max(cases, key=lambda case: case.m), target, x_dtype, blocks)
        yield from (bench if case == bench.shape else bench.with_rows(case.m) for case in cases)


def named_x_type(op: Op, dtype: str | None) -> DType | None:
    x_dtype = dtype_named(dtype) if dtype else None
    if dtype and (x_dtype is None or (op.x.choices and x_dtype not in op.x.choices)):
        options = " or ".join(map(str, op.x.choices or [op.x.dtype]))
        raise TensorError(f"{op.x.name} of {op.name} cannot be {dtype!r}. It is {options}")
    return x_dtype


def _check_size(op: Op, shape: OpShape, attributes: Attributes) -> None:
    """The system grants more memory than it has, and then kills the process that uses it."""
    shapes = {tensor.name: sample_shape(op, tensor, tensor.slot, shape.axis_sizes, attributes) for tensor in op.inputs}
    sizes = Sizes(op, shapes, attributes)
    shapes |= {
        y.name: sample_shape(op, y, y.slot, shape.axis_sizes, attributes) if op.is_scatter else sizes.shape(y.slot)
        for y in op.outputs
    }
    if 0 in shapes[op.output.name]:
        raise TensorError(f"{op.name} has an empty output at {shape}")
    needed = 0.0
    for tensor in op.tensors:
        each = tensor.format.bits_per_weight / 8 if tensor.format else tensor.dtype.size
        each = 2 * each if matrix_form(op) or op.is_fused else _CHECKING_BYTES  # as given, and as packed or checked
        needed += each * math.prod(shapes[tensor.name])
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise TensorError(f"{op.name} at {shape} needs {needed / 2**30:,.0f} GiB; there are {memory / 2**30:,.0f}")
