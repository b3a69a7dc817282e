"""One op at one shape, on data and buffers of its own, for checking and timing its candidates."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.ops.schema import dtype_named
from kgen.reference.compare import mismatch, poisoned, relative_error
from kgen.reference.ops import Arrays, MatrixCase
from kgen.reference.samples import sample_inputs
from kgen.runtime import Prepared, dispatch, prepare
from kgen.runtime.checks import check_sizes, is_transposed
from kgen.runtime.timer import Timer
from kgen.spec.dtypes import DType
from kgen.spec.format import Blocks
from kgen.tuning import clock

_FEW_ROWS = 16  # up to here a layer's time is that of fetching its weights, which a model does not find in cache
_SMALL_BYTES = 1 << 20  # a model of layers this small does fit in cache
_MOST_COLD_BYTES = 256 << 20


def as_given(op: Op, arrays: Arrays, blocks: Arrays) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The reference's inputs as a caller gives them: those for `prepare`, and those for each call."""
    constants: dict[str, Any] = {op.w.name: blocks} if op.format else {}
    tensors: dict[str, np.ndarray] = {}
    swapped = {tensor.name for tensor in op.inputs if is_transposed(op, tensor.name)}
    followers = {tensor.name for tensor in op.inputs if tensor.follows_x}
    for slot in op.input_slots:
        array = arrays[slot.name].T.copy() if slot.name in swapped else arrays[slot.name]
        (tensors if "M" in slot.layout or slot.name in followers else constants)[slot.name] = array
    return constants, tensors


def bound_call(layer: Prepared, tensors: Mapping[str, Any], device: Timer) -> Callable[..., Any]:
    """Runs the layer it is given, which is like this one, into poisoned outputs, with nothing left to allocate."""
    outputs = [device.put(poisoned(o.caller_shape, o.slot.dtype.numpy)) for o in layer.signature(tensors).outputs]
    size = layer.workspace_bytes(tensors)
    workspace = device.put(poisoned((size,), np.dtype(np.uint8))) if size else None
    out = tuple(outputs) if len(outputs) > 1 else outputs[0]
    return partial(dispatch, tensors=tensors, out=out, workspace=workspace)


class Workbench:
    """`blocks` are weights in the op's format, to use in place of random ones."""

    def __init__(
        self,
        op: Op,
        shape: MatrixShape,
        target: str | None = None,
        x_dtype: DType | None = None,
        blocks: Blocks | None = None,
    ) -> None:
        self.op = op.with_x_dtype(x_dtype) if x_dtype in op.x.choices and x_dtype else op
        self.shape: Any = shape  # a NestShape in a NestWorkbench
        with clock.quiet_blas():
            self.arrays, self.blocks = sample_inputs(self.op, shape, blocks=blocks)
        self._prepare = partial(prepare, op, as_given(self.op, self.arrays, self.blocks)[0], target=target)
        self.layer = self._prepare()
        self._layers = [self.layer]
        self.device = self.layer.backend.timer
        self.tensors = self._tensors()

    def _tensors(self) -> dict[str, Any]:
        return {name: self.device.put(array) for name, array in as_given(self.op, self.arrays, self.blocks)[1].items()}

    def with_rows(self, m: int) -> "Workbench":
        """For the first `m` rows, with the same packed weights."""
        bench = copy.copy(self)
        bench.shape = self.shape._replace(m=m)
        bench.arrays = dict(MatrixCase(self.op, self.arrays, self.blocks).cut(slice(m), slice(None)).arrays)
        bench.tensors = bench._tensors()
        return bench

    @property
    def candidates(self) -> list[Choice]:
        return self.layer.candidates(self.tensors)

    @property
    def planned(self) -> Any:
        """The MatrixShape or Problem that the backend sees, and that tuning records are kept by."""
        return self.layer.signature(self.tensors).shape

    @property
    def tolerance(self) -> float:
        return self.layer.backend.tolerance(self.layer.layers[0], self.op)

    @property
    def tuning_key(self) -> str:
        return self.layer.backend.tuning_key(self.layer.layers[0], self.layer.signature(self.tensors).op)

    @property
    def copies(self) -> list[Prepared]:
        """Enough equal layers that, taken in turn, each finds its weights where a model's layer would."""
        size = self.layer.packed_bytes
        is_cold = self.planned.m <= _FEW_ROWS and size >= _SMALL_BYTES and self.layer.target != "reference"
        count = -(-min(3 * self.device.cache_bytes, _MOST_COLD_BYTES) // size) if is_cold else 1
        self._layers += [self._prepare() for _ in range(count - len(self._layers))]
        return self._layers[:count]

    def load(self, choice: Choice) -> None:
        self.layer.pinned(choice).workspace_bytes(self.tensors)

    def run(self, choice: Choice) -> dict[str, np.ndarray]:
        layer = self.layer.pinned(choice)
        result = bound_call(layer, self.tensors, self.device)(layer)
        results = result if isinstance(result, tuple) else (result,)
        return {slot.name: self.device.get(value) for slot, value in zip(self.op.output_slots, results, strict=True)}

    def mismatch(self, choice: Choice) -> str | None:
        return self.fault(self.run(choice))

    def fault(self, outputs: Arrays) -> str | None:
        """What is wrong with the outputs of `run`, or None."""
        with clock.quiet_blas():
            return mismatch(self.op, self.arrays, self.blocks, outputs, tolerance=self.tolerance)

    def error(self, outputs: Arrays) -> float:
        with clock.quiet_blas():
            return relative_error(self.op, self.arrays, self.blocks, outputs[self.op.output.name])

    def seconds(self, choice: Choice) -> float:
        layers = [layer.pinned(choice) for layer in self.copies]
        call = bound_call(layers[0], self.tensors, self.device)
        for layer in layers:
            layer.workspace_bytes(self.tensors)  # plans it, so that no timed call does
        return self.device.time_calls([partial(call, layer) for layer in layers])


def open_workbenches(
    op: Op, shapes: Sequence[MatrixShape], target: str | None, dtype: str | None, blocks: Blocks | None = None
) -> Iterator[Workbench]:
    """One for each shape. `dtype` names the type of x, for an op that takes several."""
    x_dtype = named_x_type(op, dtype)
    for _, same_weights in itertools.groupby(shapes, key=lambda shape: shape[1:]):
        cases = list(same_weights)
        largest = max(cases)
        check_sizes(op, *largest)
        check_memory(op, largest, _needed_bytes(op, largest))
        bench = Workbench(op, largest, target, x_dtype, blocks)
        yield from (bench.with_rows(case.m) for case in cases)


def named_x_type(op: Op, dtype: str | None) -> DType | None:
    x_dtype = dtype_named(dtype) if dtype else None
    if dtype and (x_dtype is None or (op.x.choices and x_dtype not in op.x.choices)):
        options = " or ".join(map(str, op.x.choices or [op.x.dtype]))
        raise TensorError(f"{op.x.name} of {op.name} cannot be {dtype!r}. It is {options}")
    return x_dtype


def _needed_bytes(op: Op, shape: MatrixShape) -> float:
    sizes = dict(zip("MNK", shape, strict=True))
    needed = 0.0
    for tensor in (*op.inputs, op.output):
        each = tensor.format.bits_per_weight / 8 if tensor.format else tensor.dtype.size
        needed += 2 * each * math.prod(sizes[axis] for axis in tensor.layout)  # as given, and as packed or checked
    return needed


def check_memory(op: Op, shape: object, needed: float) -> None:
    """The system grants more than it has, and then kills the process that uses it."""
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise TensorError(f"{op.name} at {shape} needs {needed / 2**30:,.0f} GiB; there are {memory / 2**30:,.0f}")
