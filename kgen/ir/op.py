"""The checked record of an op.

Three kinds work on dense matrices. Their sizes are always called M, N and K here, whatever the spec called them.

| kind        | operands                 | output | fusion reads          |
| matmul      | x [M, K] and w [N, K]    | [M, N] | `acc` and the extras  |
| dequantize  | w [N, K], in a format    | [N, K] | nothing               |
| elementwise | x [M, N]                 | [M, N] | x and the extras      |

An extra input has the layout [M, N], [M], [N] or [].

The other kinds are nests: loops over strided views of any rank, which a call describes by a `Geometry`. Their layouts
keep the spec's names, and "..." stands for any number of axes that broadcast as in NumPy.

| kind        | operands | computes                                                                      |
| contraction | x and w  | the fusion of `acc`, a sum over the axes that the output lacks                |
| convolution | x and w  | the fusion of `acc`, a sum over a window and the channels of a group          |
| map         | x        | the fusion of broadcast inputs, one of which may index an axis of the others  |
| reduce      | x        | a fusion with reductions over the axes `over`, such as a softmax              |
| pool        | x        | a fusion with one reduction over a window                                     |
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from kgen.spec.dtypes import F32, I32, I64, DType
from kgen.spec.expr import Expr

if TYPE_CHECKING:
    from kgen.spec.format import Format

Kind = Literal["matmul", "dequantize", "elementwise", "contraction", "convolution", "map", "reduce", "pool"]
Rounding = Literal["half_even", "half_away", "half_toward_zero", "floor", "ceil", "away", "toward_zero"]

NESTS = ("contraction", "convolution", "map", "reduce", "pool")
REST = "..."
SHIFTS = range(-31, 31)  # of a fixed-point grid; a positive one goes left


@dataclass(frozen=True)
class Grid:
    """How codes map to values: value = (code - zero_point) * scale."""

    low: float  # the range that an output's codes are clamped to
    high: float
    axis: str | None = None  # "M" or "N"; None is one scale for the tensor
    symmetric: bool = False  # no zero point; always so for FP8
    accumulator: bool = False  # i32 codes whose scale is the product of the operands' scales
    dynamic: bool = False  # an elementwise output, symmetric and per M, whose scales are computed and returned
    rounding: Rounding = "half_even"
    zero_point_first: bool = False  # the zero point is added before rounding
    # Only nests have the rest.
    axes: tuple[str, ...] = ()  # in place of `axis`: the layout of the scales
    block: int = 0  # this many indices of `block_axis` share a scale, and `axes` is the tensor's layout
    block_axis: str | None = None
    scaled: bool = True  # false in integer arithmetic, where a value is code - zero_point
    fixed_point: Literal["single", "double"] | None = None  # an output has a multiplier and a shift, and rounds so
    saturate: bool = True  # if false, FP8 overflows to infinity or NaN
    snapped: bool = False  # a float output that holds the value of the code. Its zero point is f32

    @property
    def layout(self) -> tuple[str, ...]:
        return (self.axis,) if self.axis else self.axes


@dataclass(frozen=True)
class Slot:
    """An array that a caller passes or gets back."""

    name: str
    dtype: DType
    layout: tuple[str, ...]
    role: Literal["data", "scale", "zero_point", "multiplier", "shift"] = "data"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType  # u8 for a tensor in a format
    layout: tuple[str, ...]
    grid: Grid | None = None
    format: Format | None = None
    transposed: bool = False  # the caller's array has the two axes of `layout` swapped
    choices: tuple[DType, ...] = ()  # on x: the float types that it may have; `dtype` is the current one
    follows_x: bool = False  # the type is whichever x has
    compute_block: int = 0  # on x: quantized to int8 inside the kernel, with one scale for this many values
    indexes: str | None = None  # in a map: this tensor's elements are positions along that axis of other inputs

    @property
    def scale(self) -> Slot | None:
        if self.grid is None or self.grid.accumulator or not self.grid.scaled:
            return None
        return Slot(f"{self.name}_scale", F32, self.grid.layout, "scale")

    @property
    def zero_point(self) -> Slot | None:
        if self.grid is None or self.grid.accumulator or self.grid.symmetric:
            return None
        return Slot(f"{self.name}_zero_point", F32 if self.grid.snapped else self.dtype, self.grid.layout, "zero_point")

    @property
    def fixed_point(self) -> tuple[Slot, ...]:
        """The multiplier and the shift, if the grid has them."""
        if self.grid is None or not self.grid.fixed_point:
            return ()
        multiplier = Slot(f"{self.name}_multiplier", I32, self.grid.layout, "multiplier")
        return multiplier, Slot(f"{self.name}_shift", I32, self.grid.layout, "shift")

    @property
    def slot(self) -> Slot:
        return Slot(self.name, self.dtype, self.layout)

    @property
    def grid_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in (self.scale, *self.fixed_point, self.zero_point) if slot)


@dataclass(frozen=True)
class Op:
    name: str
    kind: Kind
    inputs: tuple[Tensor, ...]  # the operands first, in the order of the table above
    output: Tensor
    fusion: Expr | None
    launch: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # (target, setting, allowed values)
    over: tuple[str, ...] = ()  # the axes that a reduce reduces, in the order of x
    transposed: bool = False  # a convolution that is the gradient of another
    is_integer: bool = False  # the fusion is exact, in wrapping 64-bit integers, and no grid has a scale

    @property
    def is_nest(self) -> bool:
        return self.kind in NESTS

    @property
    def is_gemm(self) -> bool:
        return self.kind in ("matmul", "contraction", "convolution")

    @property
    def sum_type(self) -> DType:
        """What a product is summed in. Operands have their zero points taken off first, and their scales come after."""
        if not (self.x.dtype.is_integer and self.w.dtype.is_integer):
            return F32
        return I32 if self.x.dtype.size == self.w.dtype.size == 1 else I64

    @property
    def index(self) -> Tensor | None:
        """The indices of a map that gathers."""
        return next((tensor for tensor in self.inputs if tensor.indexes), None)

    @property
    def x(self) -> Tensor:
        """The activations of a matmul, or the first input of an elementwise op."""
        return self.inputs[0]

    @property
    def w(self) -> Tensor:
        """The weights of a matmul or a dequantize."""
        return self.inputs[1 if self.is_gemm else 0]

    @property
    def format(self) -> Format | None:
        """Of the weights, if the op has any in a format."""
        return next((tensor.format for tensor in self.inputs if tensor.format), None)

    @property
    def extras(self) -> tuple[Tensor, ...]:
        return self.inputs[2 if self.is_gemm else 1 :]

    @property
    def is_dynamic(self) -> bool:
        return bool(self.output.grid and self.output.grid.dynamic)

    @property
    def input_slots(self) -> tuple[Slot, ...]:
        """Every array that a caller passes, but for weights in a format, whose format names their arrays."""
        slots = [slot for t in self.inputs if not t.format for slot in (t.slot, *t.grid_slots)]
        return (*slots, *(() if self.is_dynamic else self.output.grid_slots))

    @property
    def output_slots(self) -> tuple[Slot, ...]:
        return (self.output.slot, *(self.output.grid_slots if self.is_dynamic else ()))

    def limits(self, slot: Slot) -> tuple[float, float] | None:
        """The least and the greatest value of a zero point, multiplier or shift; None if its type says it all."""
        if slot.role != "zero_point":
            return {"multiplier": (0, I32.high), "shift": (SHIFTS[0], SHIFTS[-1])}.get(slot.role)
        tensor = next(tensor for tensor in (*self.inputs, self.output) if slot.name == f"{tensor.name}_zero_point")
        grid, dtype = tensor.grid, tensor.dtype
        if grid is None or grid.snapped:
            return dtype.low, dtype.high
        return None if (grid.low, grid.high) == (dtype.low, dtype.high) else (grid.low, grid.high)

    def with_x_dtype(self, dtype: DType) -> Op:
        """This op for one of the types in `x.choices`."""

        def retyped(tensor: Tensor) -> Tensor:
            return replace(tensor, dtype=dtype) if tensor is self.x or tensor.follows_x else tensor

        return replace(self, inputs=tuple(map(retyped, self.inputs)), output=retyped(self.output))

    def allowed(self, target: str, setting: str) -> tuple[int, ...] | None:
        """The values that the spec's `launch` leaves for a setting; None if it says nothing."""
        return next((values for t, s, values in self.launch if (t, s) == (target, setting)), None)
