"""One nest at one shape, on data and buffers of its own, for checking and timing its candidates."""

import math
from functools import partial

from kgen.errors import TensorError
from kgen.ir.attributes import read_attributes
from kgen.ir.binding import output_shapes
from kgen.ir.op import REST, Op
from kgen.reference.compare import nest_error, nest_mismatch
from kgen.reference.nest_samples import sample_nest, sample_shape
from kgen.reference.ops import Arrays
from kgen.runtime import prepare
from kgen.spec.dtypes import DType
from kgen.tuning import clock
from kgen.tuning.nests import NestShape
from kgen.tuning.workbench import Workbench, check_memory

_CHECKING_BYTES = 48  # that the reference holds for each element


def constant_names(op: Op) -> set[str]:
    """What a model's layer knows beforehand: all but x, indices, and what has `...` or as many axes as the output."""
    weights = op.w if op.is_gemm and REST not in op.w.layout else None
    varying = [t for t in op.inputs if t is op.x or t.indexes or t.follows_x or REST in t.layout]
    varying += [t for t in op.extras if len(t.layout) == len(op.output.layout) and t is not weights]
    names = {tensor.name for tensor in varying if not (op.index and op.index.indexes in tensor.layout)}
    names |= {op.x.name} if len(op.x.choices) > 1 else set()
    return {slot.name for slot in op.input_slots} - names


class NestWorkbench(Workbench):
    def __init__(self, op: Op, shape: NestShape, target: str | None = None, x_dtype: DType | None = None) -> None:
        self.op = op.with_x_dtype(x_dtype) if x_dtype in op.x.choices and x_dtype else op
        self.shape = shape
        self.attributes = attributes = read_attributes(op, dict(shape.attributes))
        sizes = shape.axis_sizes
        shapes = {t.name: sample_shape(op, t, t.slot, sizes, attributes) for t in op.inputs}
        shapes |= output_shapes(op, shapes, attributes)
        if 0 in shapes[op.output.name]:
            raise TensorError(f"{op.name} has an empty output at {shape}")
        check_memory(op, shape, _CHECKING_BYTES * sum(map(math.prod, shapes.values())))
        with clock.quiet_blas():
            self.arrays, self.blocks = sample_nest(self.op, sizes, attributes), {}
        constants = {name: self.arrays[name] for name in constant_names(op)}
        self._prepare = partial(prepare, op, constants, target=target, **dict(shape.attributes))
        self.layer = self._prepare()
        self._layers = [self.layer]
        self.device = self.layer.backend.timer
        self.tensors = {name: self.device.put(array) for name, array in self.arrays.items() if name not in constants}

    def fault(self, outputs: Arrays) -> str | None:
        with clock.quiet_blas():
            return nest_mismatch(self.op, self.arrays, self.attributes, outputs, tolerance=self.tolerance)

    def error(self, outputs: Arrays) -> float:
        with clock.quiet_blas():
            return nest_error(self.op, self.arrays, self.attributes, outputs[self.op.output.name])
