"""Any call of an op, in symbols: the numbers of its problem struct, the shapes of its tensors, and its plan."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from kgen.emitters.c.gemm import fuses
from kgen.emitters.target import usual_constants
from kgen.errors import TensorError
from kgen.ir.attributes import MAX_ATTRIBUTE, Attributes, attribute_names
from kgen.ir.axes import axis_names, matrix_form, matrix_order, roles, single_outputs
from kgen.ir.binding import output_shapes, summed_last
from kgen.ir.dims import Dim, assume, assuming, maximum, symbol
from kgen.ir.fused import fuses_nothing
from kgen.ir.op import REST, Op, Slot, Tensor, copy_op
from kgen.ir.plan import ExecutionPlan, OpStage, op_plan
from kgen.ir.problem import Strided
from kgen.ir.shapes import Shape, ShapePattern, Sizes, part_shapes
from kgen.ir.split import TEMPORARY, objection, split
from kgen.spec.dtypes import F32

MOST_AXES = 6  # of a `...`
_MOST_ELEMENTS = 2**48 - 1  # of a tensor, so that sums of their bytes fit in 64 bits
_FLAGS = ("reverse", "ceil_mode", "count_padding")
_DEFAULT_IS_ONE = ("window", "stride", "dilation", "input_dilation", "groups")


class ProblemField(NamedTuple):
    """A member of the problem's struct."""

    name: str
    declaration: str  # with {} for its name
    remark: str
    symbols: dict[str, str]  # the C expression for each, with {} for the member


class LibraryCall:
    """`rank` is the most axes that a `...` may have."""

    def __init__(self, op: Op, rank: int) -> None:
        self.op, self.rank = op, rank
        self.fields: list[ProblemField] = []
        self.shapes: dict[str, Shape] = {}  # by slot; a tensor in a format has its shape in values
        self.is_matrix = set(axis_names(op)) <= set("MNK") and not attribute_names(op)
        # Only the GEMM of dense matrices has a packer in C. Other weights are packed panel by panel as they are used.
        packs_bytes = op.is_gemm and matrix_form(op) is not None
        formatted = (tensor.name for tensor in op.formatted if tensor not in op.weights[1:])
        self.is_fused = _is_packed_whole(op)
        has_grid = self.is_fused or (packs_bytes and op.w.blocks)
        self.constants = usual_constants(op) if has_grid else frozenset([*formatted, *[op.w.name] * packs_bytes])
        with assuming() as assumptions:
            derived = {"Bounds": symbol("B") + 1} if op.kind == "attention" else {}
            axes = {
                axis: derived.get(axis) or self._axis(axis)
                for axis in axis_names(op)
                if axis not in (REST, op.output_axis)
            }
            self.attributes = self._of_attention() if op.kind == "attention" else self._attributes()
            self._find_shapes(axes)
            for shape in self.shapes.values():
                assume(_MOST_ELEMENTS - math.prod(shape), ">=")
            self.stages, plan = self._plan()
        self.plan = replace(plan, assumptions=plan.assumptions | assumptions)

    def _axis(self, axis: str) -> Dim:
        self.fields.append(ProblemField(axis.lower(), "int64_t {}", f"the size of {axis}", {axis: "{}"}))
        return symbol(axis)

    def _rest(self, tensor: Tensor) -> Shape:
        places = reversed(range(self.rank))
        symbols = {f"{tensor.name} {REST}{at}": f"size_from_end({{}}, {at}, {self.rank})" for at in places}
        remark = f"the {REST} of {tensor.name}: at most {self.rank} axes"
        self.fields.append(ProblemField(f"{tensor.name}_axes", "kgen_axes {}", remark, symbols))
        return tuple(map(symbol, symbols))

    def _attributes(self) -> Attributes:
        """A symbol is never negative, so a padding's has MAX_ATTRIBUTE added."""
        settings: dict[str, Any] = {}
        spatial = roles(self.op).spatial
        for name in attribute_names(self.op):
            is_list = isinstance(getattr(Attributes(), name), tuple)
            places = [f"[{at}]" for at in range(len(spatial))] if is_list else [""]
            declaration = "int64_t {}" + f"[{len(spatial)}]" * is_list + "[2]" * (name == "padding")
            remarks = [f"along {', '.join(spatial)}"] * is_list + ["0 stands for 1"] * (name in _DEFAULT_IS_ONE)
            if name == "padding":
                sides = [f"{place}[{side}]" for place in places for side in (0, 1)]
                symbols = {name + side: f"(int64_t)((uint64_t){{}}{side} + {MAX_ATTRIBUTE})" for side in sides}
                values = [self._at_most(key, 2 * MAX_ATTRIBUTE) - MAX_ATTRIBUTE for key in symbols]
                values, remarks = list(zip(values[::2], values[1::2], strict=True)), [*remarks, "before, and after"]
            else:
                symbols, most = {name + place: "{}" + place for place in places}, 1 if name in _FLAGS else MAX_ATTRIBUTE
                values = [maximum(self._at_most(key, most), int(name in _DEFAULT_IS_ONE)) for key in symbols]
                remarks += ["0 or 1"] * (name in _FLAGS)
            settings[name] = tuple(values) if is_list else values[0]
            self.fields.append(ProblemField(name, declaration, "; ".join(remarks), symbols))
        ones, zeros = (1,) * len(spatial), (0,) * len(spatial)
        return replace(Attributes(input_dilation=ones, output_padding=zeros), **settings)

    def _of_attention(self) -> Attributes:
        """A struct of zeros has the defaults."""
        for name, kind, remark in (
            ("scale", "float", "0 stands for 1 / sqrt(d)"),
            ("softcap", "float", "0 for none"),
            ("window", "int64_t", "0 for none"),
            ("is_bidirectional", "int64_t", "0 if it is causal, or 1"),
        ):
            number = "bits_of_float({})" if kind == "float" else "{}"
            self.fields.append(ProblemField(name, kind + " {}", remark, {name: number}))
        symbols: dict[str, Any] = {
            "scale": symbol("scale"),
            "softcap": symbol("softcap"),
            "window": (symbol("window"),),
        }
        return Attributes(causal=1 - self._at_most("is_bidirectional", 1), **symbols)

    @staticmethod
    def _at_most(name: str, most: int) -> Any:
        assume(most - symbol(name), ">=")
        return symbol(name)

    def _find_shapes(self, axes: dict[str, Dim]) -> None:
        """The problem has the sizes of x. A convolution's or a pool's other tensors have those of the output."""
        op, role = self.op, roles(self.op)
        for tensor in op.inputs:
            sizes = dict(axes)
            if op.kind == "convolution" and tensor is op.w:
                sizes[str(role.n if op.transposed else role.summed[0])] //= self.attributes.groups
            elif role.spatial and tensor is not op.x:
                sizes |= Sizes(op, self.shapes, self.attributes).of
            own = (self._rest(tensor) if axis == REST else [sizes[axis]] for axis in tensor.layout)
            self.shapes[tensor.name] = tuple(size for run in own for size in run)
        data = dict(self.shapes)
        for one in dict.fromkeys((op, *single_outputs(op))):
            known, y = Sizes(one, data, self.attributes), one.output
            if op.is_scatter and op.index:
                known.of[str(op.index.indexes)] = axes[str(op.index.indexes)]
            for tensor in one.inputs if one is op else ():
                self.shapes |= {slot.name: known.grid_shape(tensor) for slot in tensor.grid_slots}
            if len(one.outputs) == 1:
                self.shapes |= {slot.name: known.shape(slot) for slot in (y.slot, *y.grid_slots, *y.parts)}
        for tensor in op.formatted:
            shape = self.shapes[tensor.name]
            self.shapes |= part_shapes(tensor, shape) | ({tensor.places.name: shape[-1:]} if tensor.places else {})

    def is_dense(self, stage: OpStage) -> bool:
        """Whether it is a GEMM of dense matrices by packed weights."""
        op = stage.op
        return op.is_fused or (op.is_gemm and stage.slots[op.w.name] in self.constants and matrix_form(op) is not None)

    @property
    def packed(self) -> tuple[Tensor, ...]:
        """The weights that pack turns into panels."""
        return self.op.weights if self.is_fused else (self.op.w,) * any(map(self.is_dense, self.stages))

    def _plan(self) -> tuple[list[OpStage], ExecutionPlan]:
        written = {slot.name for slot in self.op.output_slots if slot not in self.op.destinations}
        tensors = {name: Strided.dense(shape) for name, shape in self.shapes.items() if name not in written}
        shapes, stages = dict(self.shapes), list[OpStage]()
        for stage in split(self.op, self.constants, fuses if self.is_fused == self.op.is_fused else fuses_nothing):
            names = dict(stage.slots)
            for slot, order in self._misplaced(stage, shapes):
                source, names[slot.name] = names[slot.name], f"{TEMPORARY}copy {len(stages)}"
                tensors[names[slot.name]] = Strided.stored(shapes[source], order)
                stages.append(OpStage(copy_op(slot.dtype), {"x": source, "y": names[slot.name]}))
            stages.append(stage._replace(slots=names))
            read = {own: shapes[name] for own, name in stage.slots.items() if name in shapes}
            shapes |= {names[own]: shape for own, shape in output_shapes(stage.op, read, self.attributes).items()}
        constants = {name: tensors.pop(name).shape for name in self.constants}
        symbols = ShapePattern({"": tuple(symbol(name) for field in self.fields for name in field.symbols)})
        return stages, op_plan(stages, tensors, constants, self.attributes, symbols)

    def _misplaced(self, stage: OpStage, shapes: dict[str, Shape]) -> Iterator[tuple[Slot, tuple[int, ...]]]:
        """The slots that its kernel cannot read as they lie, each with the order of axes to copy it in."""
        for slot in stage.op.input_slots:
            if (name := stage.slots[slot.name]) not in self.constants:
                shape, is_dense = shapes[name], self.is_dense(stage) and not self.is_fused
                order = matrix_order(stage.op, slot, len(shape)) if is_dense else None
                order = order or summed_last(stage.op, slot, Strided.dense(shape))
                if order and order != tuple(sorted(order)):
                    yield slot, order


def _is_packed_whole(op: Op) -> bool:
    """Whether it is a fused contraction of floats that one job runs. Zero points are folded only for one matrix."""
    is_float = op.sum_type == F32 and not any(w.blocks for w in op.weights)
    return op.is_fused and is_float and not objection(op, usual_constants(op)) and fuses(op)


@lru_cache(maxsize=64)
def library_call(op: Op) -> LibraryCall:
    """With as many axes for each `...` as the kernels have loops for. Raises TensorError if they have none."""
    for rank in range(1 if op.is_fused and op.index else MOST_AXES, 0, -1):
        try:
            return LibraryCall(op, rank)
        except TensorError:
            continue
    return LibraryCall(op, 0)
