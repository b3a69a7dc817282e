"""The checked record of an op.

An op is a set of loops over tensors with named axes. "..." stands for any number of axes, which broadcast as in NumPy.
Each tensor has one encoding: it is plain, or codes on a `Grid`, or blocks in a `Format`.

| kind        | operands | computes                                                                      |
| contraction | x and w  | the fusion of `acc`, a sum over the axes that the output lacks                |
| convolution | x and w  | the fusion of `acc`, a sum over a window and the channels of a group          |
| map         | x        | the fusion of broadcast inputs, one of which may index an axis of the others  |
| reduce      | x        | a fusion with reductions over the axes `over`, such as a softmax              |
| pool        | x        | a fusion with one reduction over a window                                     |
| attention   | q, K, V  | what `kgen.ir.attention` says                                                 |

A contraction may also have experts, several weights or a prologue. `kgen.ir.fused` says what those mean.
A reduce may have row functions, and a map or a reduce may scatter. `kgen.ir.rows` says what those mean.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from kgen.ir.compute import INT8, Compute
from kgen.spec.dtypes import F32, FLOATS, I32, I64, U8, DType
from kgen.spec.expr import Expr, Name, walk
from kgen.spec.format import Format

Kind = Literal["contraction", "convolution", "map", "reduce", "pool", "attention"]
Rounding = Literal["half_even", "half_away", "half_toward_zero", "floor", "ceil", "away", "toward_zero"]
Layout = tuple[str, ...]

REST = "..."
ACC = Name("acc")
SHIFTS = range(-31, 31)  # of a fixed-point grid; a positive one goes left


@dataclass(frozen=True)
class Grid:
    """How codes map to values: value = (code - zero_point) * scale."""

    low: float  # the range that an output's codes are clamped to
    high: float
    axes: Layout = ()  # the layout of the scales, in the order of the tensor's
    block: tuple[int, ...] = ()  # how many indices of each of `axes` share a scale; () if it is 1 for all
    symmetric: bool = False  # no zero point; always so for FP8
    accumulator: bool = False  # i32 codes whose scale is the product of the operands' scales
    dynamic: bool = False  # an output whose scales and zero points are computed and returned
    rounding: Rounding = "half_even"
    zero_point_first: bool = False  # the zero point is added before rounding
    scaled: bool = True  # false in integer arithmetic, where a value is code - zero_point
    fixed_point: Literal["single", "double"] | None = None  # an output has a multiplier and a shift, and rounds so
    saturate: bool = True  # if false, FP8 overflows to infinity or NaN
    snapped: bool = False  # a float output that holds the value of the code. Its zero point is f32

    @property
    def blocks(self) -> dict[str, int]:
        """The length of a block, for each axis that is cut into blocks."""
        return {axis: length for axis, length in zip(self.axes, self.block, strict=False) if length > 1}


Encoding = Grid | Format | None


class EncodedPart(NamedTuple):
    format: Format
    part: int
    peak: str | None = None  # the input with the largest size in the whole tensor, if that sets a factor


@dataclass(frozen=True)
class Slot:
    """An array that a caller passes or gets back."""

    name: str
    dtype: DType
    layout: Layout
    role: Literal["data", "scale", "zero_point", "multiplier", "shift"] = "data"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType  # u8 for a tensor in a format
    layout: Layout  # as the caller's array has it. A format's blocks run along the last axis
    encoding: Encoding = None
    choices: tuple[DType, ...] = ()  # on x, K or V: the float types that it may have; `dtype` is the current one
    follows_x: bool = False  # the type is whichever x has
    compute_block: int = 0  # on x: quantized before the sum, with one scale for this many values, or for a ROW
    indexes: str | None = None  # this tensor's elements are positions along that axis of other inputs, or of the output
    compute: Compute = INT8  # what it is quantized to, if it has a `compute_block`

    @property
    def computes_floats(self) -> bool:
        """Whether it is quantized to FP8 or smaller floats before the sum, and not to int8."""
        return bool(self.compute_block) and self.compute != INT8

    @property
    def uncomputed(self) -> Tensor:
        """Without `compute`."""
        return replace(self, compute_block=0, compute=INT8)

    @property
    def grid(self) -> Grid | None:
        return self.encoding if isinstance(self.encoding, Grid) else None

    @property
    def format(self) -> Format | None:
        return self.encoding if isinstance(self.encoding, Format) else None

    @cached_property
    def scale(self) -> Slot | None:
        if self.grid is None or self.grid.accumulator or not self.grid.scaled:
            return None
        return Slot(f"{self.name}_scale", F32, self.grid.axes, "scale")

    @cached_property
    def zero_point(self) -> Slot | None:
        if self.grid is None or self.grid.accumulator or self.grid.symmetric:
            return None
        return Slot(f"{self.name}_zero_point", F32 if self.grid.snapped else self.dtype, self.grid.axes, "zero_point")

    @property
    def fixed_point(self) -> tuple[Slot, ...]:
        """The multiplier and the shift, if the grid has them."""
        if self.grid is None or not self.grid.fixed_point:
            return ()
        multiplier = Slot(f"{self.name}_multiplier", I32, self.grid.axes, "multiplier")
        return multiplier, Slot(f"{self.name}_shift", I32, self.grid.axes, "shift")

    @cached_property
    def slot(self) -> Slot:
        return Slot(self.name, self.dtype, self.layout)

    @cached_property
    def grid_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in (self.scale, *self.fixed_point, self.zero_point) if slot)

    @cached_property
    def parts(self) -> tuple[Slot, ...]:
        """Of a tensor in a format: the bytes of each canonical array."""
        parts = self.format.parts if self.format else ()
        return tuple(Slot(f"{self.name}.{part.key}", U8, (*self.layout[:-1], part.key)) for part in parts)

    @property
    def places(self) -> Slot | None:
        """Where each column lies among the sorted ones, if the format allows act-order or a short last block."""
        is_sorted = self.format and (self.format.group_index or self.format.short_last_block)
        return Slot(f"{self.name}.places", I32, self.layout[-1:]) if is_sorted else None

    @property
    def is_dynamic(self) -> bool:
        return bool(self.grid and self.grid.dynamic)

    @property
    def blocks(self) -> dict[str, int]:
        return self.grid.blocks if self.grid else {}


@dataclass(frozen=True)
class Op:
    name: str
    kind: Kind
    inputs: tuple[Tensor, ...]  # the operands first, in the order of the table above
    outputs: tuple[Tensor, ...]
    fusions: tuple[Expr, ...]  # one for each output
    launch: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # (target, setting, allowed values)
    over: Layout = ()  # the axes that a reduce reduces, in the order of x
    over_block: int = 0  # a reduce of each block of this length along its one axis. y has that or its `block_axis`
    transposed: bool = False  # a convolution that is the gradient of another
    is_integer: bool = False  # the fusion is exact, in wrapping 64-bit integers, and no grid has a scale
    yaml_kind: str = ""  # "matmul", "elementwise" or "dequantize", if an op of matrices was declared so
    weight_count: int = 1  # of a contraction. If there are several, fusions name each sum after its weights
    prologue: Expr | None = None  # of a contraction: the fusion of a reduce over K, whose result takes the place of x
    encodes: EncodedPart | None = None  # a reduce whose output is the bytes of its rows in a format

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Ops are the keys of many caches."""
        return hash(tuple(self.__getstate__().values()))

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, since a hash holds for one process only."""
        return {member.name: getattr(self, member.name) for member in fields(self)}

    @property
    def output(self) -> Tensor:
        """The first. Every op that a kernel runs has only one, unless it `is_fused`."""
        return self.outputs[0]

    @property
    def fusion(self) -> Expr:
        return self.fusions[0]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def is_gemm(self) -> bool:
        return self.kind in ("contraction", "convolution")

    @cached_property
    def is_fused(self) -> bool:
        """Whether it is a contraction with experts, several weights or a prologue."""
        return self.kind == "contraction" and (self.weight_count > 1 or bool(self.prologue or self.index))

    @property
    def is_move(self) -> bool:
        """Whether it is a map that computes nothing: it only gathers, transposes, decodes or encodes x."""
        return self.kind == "map" and self.fusions == (Name(self.x.name),)

    @property
    def is_decode(self) -> bool:
        """Whether it only turns a format into floats."""
        x, y = self.x, self.output
        is_alone = self.is_move and len(self.inputs) == 1 and x.format is not None
        return is_alone and y.layout == x.layout and y.dtype in FLOATS and not y.grid

    def waits_for_x(self, tensor: Tensor) -> bool:
        """Whether its type is known only at a call, so that it cannot be a constant."""
        return len((self.x if tensor.follows_x else tensor).choices) > 1

    def decodes_first(self, operand: Tensor) -> bool:
        """Whether a GEMM sums this operand's values. Otherwise it sums its codes, and scales the sum."""
        if operand.format or (self.w.format and operand.dtype not in FLOATS):
            return True
        if operand.grid is None:
            return False
        free = () if self.kind == "convolution" and operand == self.x else self.output.layout
        if self.is_fused:
            summed = set(self.x.layout) & set(self.w.layout) - set(free)
            free = tuple(axis for axis in operand.layout if axis not in summed)
        return bool(operand.grid.block) or not set(operand.grid.axes) <= set(free)

    @cached_property
    def sum_type(self) -> DType:
        """What a GEMM is summed in. Operands have their zero points taken off first."""
        operands = (self.x, self.w, *self.weights[1:])
        if any(map(self.decodes_first, operands)):
            return I64 if self.is_integer else F32
        if self.prologue or not all(operand.dtype.is_integer for operand in operands):
            return F32
        return I32 if all(operand.dtype.size == 1 for operand in operands) else I64

    @cached_property
    def index(self) -> Tensor | None:
        """The indices of a map that gathers, or of a contraction's experts."""
        return next((tensor for tensor in self.inputs if tensor.indexes), None)

    @cached_property
    def is_scatter(self) -> bool:
        """Whether its index names places in the output, which is updated in place."""
        return self.kind in ("map", "reduce") and bool(self.index and self.index.indexes in self.output.layout)

    @property
    def destinations(self) -> tuple[Slot, ...]:
        """The outputs that come with a call, as the inputs do."""
        return self.output_slots if self.is_scatter else ()

    @cached_property
    def output_axis(self) -> str | None:
        """Of a reduce whose rows change their length: the output's last axis, which no input has."""
        taken = {*self.x.layout, self.index and self.index.indexes}
        last = self.output.layout[-1:] if self.kind == "reduce" and not self.over_block else ()
        return next((axis for axis in last if axis not in taken), None)

    @property
    def collapses(self) -> bool:
        """Whether it is a reduce with one result for each row."""
        return self.kind == "reduce" and self.over[0] not in self.output.layout and not self.output_axis

    @property
    def x(self) -> Tensor:
        """The activations of a GEMM, or the main input of another op."""
        return self.inputs[0]

    @property
    def w(self) -> Tensor:
        """The weights of a GEMM or a decode; the first, if there are several."""
        return self.inputs[1 if self.is_gemm else 0]

    @cached_property
    def extras(self) -> tuple[Tensor, ...]:
        return self.inputs[1 + len(self.weights) :]

    @cached_property
    def weights(self) -> tuple[Tensor, ...]:
        """All those of a GEMM; none for any other op."""
        return self.inputs[1 : 1 + self.weight_count] if self.is_gemm else ()

    def sum_name(self, w: Tensor) -> str:
        """What fusions call the sum with these weights."""
        return w.name if self.weight_count > 1 else ACC.name

    def read_by(self, fusion: Expr) -> tuple[Tensor, ...]:
        """The weights whose sums a fusion reads."""
        return tuple(w for w in self.weights if Name(self.sum_name(w)) in walk(fusion))

    @property
    def wraps_indices(self) -> bool:
        """Whether a negative index counts from the end. An expert's does not, since routers use -1 for none."""
        return not self.is_gemm

    @cached_property
    def formatted(self) -> tuple[Tensor, ...]:
        """The inputs that are in a format."""
        return tuple(tensor for tensor in self.inputs if tensor.format)

    @property
    def format(self) -> Format | None:
        """Of the first input that has one. Of the ops that kernels run, only a fused one has more."""
        return next((tensor.format for tensor in self.formatted), None)

    @cached_property
    def rows(self) -> str | None:
        """The axis that a caller may give as any number of leading axes, in the tensors that start with it."""
        first = self.output.layout[0] if self.output.layout else REST
        if len(self.x.layout) != 2 or first not in self.x.layout or first in self.over:
            return None
        is_rigid = any(REST in tensor.layout or (first in tensor.layout and tensor.format) for tensor in self.tensors)
        return None if is_rigid or any(first in tensor.blocks for tensor in self.tensors) else first

    @property
    def is_dynamic(self) -> bool:
        return any(output.is_dynamic for output in self.outputs)

    @cached_property
    def input_slots(self) -> tuple[Slot, ...]:
        """Every array that a caller passes, but for tensors in a format, whose format names their arrays."""
        slots = [slot for t in self.inputs if not t.format for slot in (t.slot, *t.grid_slots)]
        return (*slots, *(slot for t in self.outputs if not t.is_dynamic for slot in t.grid_slots))

    @cached_property
    def output_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for t in self.outputs for slot in t.parts or (t.slot, *t.grid_slots * t.is_dynamic))

    def owner(self, slot: Slot) -> Tensor:
        """The tensor that this slot holds, or whose encoding it belongs to."""
        return next(t for t in self.tensors if slot in (t.slot, *t.grid_slots, *t.parts, t.places))

    def limits(self, slot: Slot) -> tuple[float, float] | None:
        """The least and the greatest value of a zero point, multiplier or shift; None if its type says it all."""
        if slot.role != "zero_point":
            return {"multiplier": (0, I32.high), "shift": (SHIFTS[0], SHIFTS[-1])}.get(slot.role)
        tensor = next(tensor for tensor in self.tensors if slot.name == f"{tensor.name}_zero_point")
        grid, dtype = tensor.grid, tensor.dtype
        if grid is None or grid.snapped:
            return dtype.low, dtype.high
        return None if (grid.low, grid.high) == (dtype.low, dtype.high) else (grid.low, grid.high)

    def with_x_dtype(self, dtype: DType) -> Op:
        """This op for one of the types in `x.choices`."""
        return self.with_dtypes({self.x.name: dtype})

    def with_dtypes(self, dtypes: Mapping[str, DType]) -> Op:
        """With these types for the tensors of these names, and for what follows x."""

        def retyped(tensor: Tensor) -> Tensor:
            return replace(tensor, dtype=dtypes.get(self.x.name if tensor.follows_x else tensor.name, tensor.dtype))

        return replace(self, inputs=tuple(map(retyped, self.inputs)), outputs=tuple(map(retyped, self.outputs)))

    def allowed(self, target: str, setting: str) -> tuple[int, ...] | None:
        """The values that the spec's `launch` leaves for a setting; None if it says nothing."""
        return next((values for t, s, values in self.launch if (t, s) == (target, setting)), None)


def copy_op(dtype: DType) -> Op:
    """Moves the bits of x to y, each with any strides."""
    return Op("copy", "map", (Tensor("x", dtype, (REST,)),), (Tensor("y", dtype, (REST,)),), (Name("x"),))


def block_axis(axis: str) -> str:
    """The axis that counts the blocks of another. No spec can use this name."""
    return f"{axis} blocks"
