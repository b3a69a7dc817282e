"""Turns the spec of a nest into an Op. The operands are its first inputs."""

from dataclasses import replace
from typing import Any

from kgen.ir.op import REST, Grid, Op, Tensor
from kgen.ops.assembly import Assembly, code_range
from kgen.ops.rules import FLOATS, Refusal
from kgen.ops.schema import GridSpec, OpSpec, TensorSpec
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BOOL, I32, DType
from kgen.spec.expr import Expr, Name

_FIXED_POINT: dict[str, Any] = {"fixed_single": "single", "fixed_double": "double"}


class NestAssembly(Assembly):
    def __init__(self, spec: OpSpec) -> None:
        super().__init__(spec, None)
        rounding = self.output.grid.rounding if isinstance(self.output.grid, GridSpec) else ""
        self.is_integer = spec.arithmetic == "integer" or (rounding in _FIXED_POINT and spec.arithmetic is None)

    def op(self) -> Op:
        op, over = super().op(), self.spec.over or []
        if bool(over) != (op.kind in ("reduce", "pool")):
            problem = "only a reduce or a pool has `over`. Remove it" if over else "say which axes to reduce: `over: N`"
            raise Refusal(("over",) if over else ("kind",), problem)
        for axis in over:
            if axis not in op.x.layout:
                raise Refusal(("over",), f"{op.x.name} has no axis {axis!r}. {suggest(axis, op.x.layout)}")
        if self.spec.transposed and op.kind != "convolution":
            raise Refusal(("transposed",), "only a convolution can be transposed. Remove this key")
        ordered = tuple(axis for axis in op.x.layout if axis in over)
        return replace(op, over=ordered, transposed=self.spec.transposed, is_integer=self.is_integer)

    def roles(self) -> tuple[list[str], dict[str, str]]:
        count = 2 if self.spec.kind in ("contraction", "convolution") else 1
        if len(self.spec.inputs) < count:
            raise Refusal(("inputs",), f"a {self.spec.kind} has two operands: the activations, and then the weights")
        return list(self.spec.inputs)[:count], {}

    def plain_fusion(self) -> Expr:
        return Name("acc" if len(self.operands) == 2 else self.operands[0])

    def tensor(self, keys: Keys, name: str, spec: TensorSpec) -> Tensor:
        if twice := next((axis for axis in spec.layout if spec.layout.count(axis) > 1), None):
            raise Refusal((*keys, "layout"), f"{twice} appears twice. Remove one")
        if key := next((key for key in ("format", "compute") if getattr(spec, key)), None):
            raise Refusal((*keys, key), f"`{key}` is for `kind: matmul`. Here, give a `dtype` and a `grid`")
        tensor = self.typed(keys, Tensor(name, I32, tuple(spec.layout), indexes=spec.indexes), spec)
        if not spec.grid:
            return tensor
        return replace(tensor, grid=self.nest_grid((*keys, "grid"), tensor.dtype, spec, keys[0] == "output"))

    def nest_grid(self, keys: Keys, dtype: DType, tensor: TensorSpec, is_output: bool) -> Grid:
        spec = tensor.grid
        if not isinstance(spec, GridSpec):
            return self.grid(keys, dtype, tensor)
        if spec.snap != (dtype in FLOATS) or (spec.snap and not (is_output and spec.range and not spec.dynamic)):
            raise Refusal(
                keys,
                "a grid is for integer or FP8 codes. A float output can hold the values of codes, "
                "as in {snap: true, range: [-128, 127]}",
            )
        if dtype == BOOL or dtype.size > 4:
            raise Refusal(keys, f"{dtype} cannot hold codes. Remove the grid")
        if not (spec.saturate or (dtype.is_fp8 and is_output)):
            raise Refusal((*keys, "saturate"), "only an FP8 output can overflow. Remove this key")
        if dtype.is_fp8 and spec.symmetric is False:
            raise Refusal((*keys, "symmetric"), "FP8 grids have no zero point. Remove this key")
        fixed_point = _FIXED_POINT.get(spec.rounding)
        if fixed_point and not (is_output and self.is_integer):
            raise Refusal((*keys, "rounding"), "fixed-point rounding is for the output of an op in integer arithmetic")
        if self.is_integer and not fixed_point and spec.rounding != "half_even":
            raise Refusal((*keys, "rounding"), "integer arithmetic rounds by fixed_single or fixed_double")
        low, high = code_range(keys, I32 if spec.snap else dtype, spec)
        rounding: Any = "half_even" if fixed_point else spec.rounding
        axes, block_axis = self.grid_axes(keys, tensor, spec)
        return Grid(
            low,
            high,
            symmetric=dtype.is_fp8 or (spec.dynamic if spec.symmetric is None else spec.symmetric),
            dynamic=spec.dynamic,
            rounding=rounding,
            zero_point_first=spec.zero_point == "before_rounding",
            axes=axes,
            block=spec.block or 0,
            block_axis=block_axis,
            scaled=not self.is_integer,
            fixed_point=fixed_point,
            saturate=spec.saturate,
            snapped=spec.snap,
        )

    def grid_axes(self, keys: Keys, tensor: TensorSpec, spec: GridSpec) -> tuple[tuple[str, ...], str | None]:
        """The layout of the scales, and the axis that is cut into blocks."""
        per = [] if spec.per == "tensor" else [spec.per] if isinstance(spec.per, str) else spec.per
        for axis in per:
            if axis not in tensor.layout:
                hint = suggest(axis, [*tensor.layout, "tensor"])
                raise Refusal((*keys, "per"), f"this tensor has no axis {axis!r}. {hint}")
        if not spec.block:
            return tuple(axis for axis in tensor.layout if axis in per), None
        if len(per) != 1 or per == [REST]:
            raise Refusal((*keys, "block"), "name the one axis that is cut into blocks, as in {per: K, block: 32}")
        return tuple(tensor.layout), per[0]
