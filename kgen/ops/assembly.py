"""Makes an Op of the spec of a kind that works on matrices. The roles of tensors and axes follow from the layouts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kgen.errors import SpecError
from kgen.ir.op import REST, Grid, Op, Tensor
from kgen.ops.launch import LAUNCH_SETTINGS
from kgen.ops.rules import Refusal
from kgen.ops.schema import (
    MAX_INPUTS,
    PLACEHOLDER,
    ComputeSpec,
    GridSpec,
    OpSpec,
    TensorSpec,
    dtype_named,
    unknown_dtype,
)
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BF16, F16, F32, I8, I32, MATRIX_TYPES, U8, DType
from kgen.spec.expr import Expr, Name
from kgen.spec.parse import parse_expression

if TYPE_CHECKING:
    from kgen.spec.format import Format

COMPUTE_BLOCKS = range(32, 257)


class Assembly:
    def __init__(self, spec: OpSpec, weights: Format | None) -> None:
        self.spec = spec
        self.weights = weights
        if len(spec.output) != 1:
            raise Refusal(("output",), f"an op has one output, not {len(spec.output)}")
        if len(spec.inputs) > MAX_INPUTS:
            raise Refusal(("inputs",), f"an op may have at most {MAX_INPUTS} inputs")
        [(self.output_name, self.output)] = spec.output.items()
        self.operands, self.axes = self.roles()

    def op(self) -> Op:
        spec = self.spec
        names = [*self.operands, *(name for name in spec.inputs if name not in self.operands)]
        inputs = tuple(self.tensor(("inputs", name), name, spec.inputs[name]) for name in names)
        output = self.tensor(("output", self.output_name), self.output_name, self.output)
        name = spec.op.replace(PLACEHOLDER, self.weights.name) if self.weights else spec.op
        return Op(name, spec.kind, inputs, output, self.fusion(), self.launch())

    def roles(self) -> tuple[list[str], dict[str, str]]:
        """The operands in order, and which of M, N and K each of the spec's axes is."""
        inputs, layout = self.spec.inputs, self.output.layout
        if key := next((key for key in ("over", "transposed", "arithmetic") if getattr(self.spec, key)), None):
            raise self.for_nests((key,), f"`{key}`")
        if len(layout) != 2 or layout[0] == layout[1] or REST in layout:
            raise Refusal(
                ("output", self.output_name, "layout"),
                "the output has two different axes, as in [M, N]. A contraction or a map may have any number",
            )
        if self.spec.kind == "matmul":
            return self.matmul_roles()
        whole = [name for name, tensor in inputs.items() if sorted(tensor.layout) == sorted(layout)]
        if not whole:
            raise Refusal(("inputs",), f"no input has the output's axes. Give one the layout {_shown(layout)}")
        if self.spec.kind == "dequantize":
            return whole[:1], dict(zip(inputs[whole[0]].layout, "NK", strict=True))
        first = next((name for name in whole if len(inputs[name].dtype or ()) > 1), whole[0])
        return [first], dict(zip(layout, "MN", strict=True))

    def for_nests(self, keys: Keys, what: str) -> Refusal:
        other = "contraction" if self.spec.kind == "matmul" else "map"
        return Refusal(keys, f"`kind: {self.spec.kind}` cannot have {what}. Look at `kind: {other}`")

    def matmul_roles(self) -> tuple[list[str], dict[str, str]]:
        inputs, layout = self.spec.inputs, self.output.layout
        summed = {name: set(t.layout) - set(layout) for name, t in inputs.items() if set(t.layout) - set(layout)}
        pair = sorted(summed, key=lambda name: len(inputs[name].layout) != 2)[:2]
        if len(pair) != 2 or summed[pair[0]] != summed[pair[1]]:
            raise Refusal(
                ("inputs", pair[-1], "layout") if pair else ("inputs",),
                "a matmul sums over one axis that two inputs have and the output lacks: [M, K] and [N, K] give [M, N]",
            )
        kept = {name: [axis for axis in inputs[name].layout if axis in layout] for name in pair}
        for name in pair:
            if len(inputs[name].layout) != 2 or len(kept[name]) != 1:
                raise Refusal(("inputs", name, "layout"), "an operand has the summed axis and one of the output's")
        if kept[pair[0]] == kept[pair[1]]:
            raise Refusal(("inputs", pair[1], "layout"), f"both operands have {kept[pair[0]][0]}. Give each its own")
        x, w = sorted(pair, key=lambda n: (bool(inputs[n].format), n == "w", n != "x", kept[n] != layout[:1]))
        return [x, w], {kept[x][0]: "M", kept[w][0]: "N", summed[x].pop(): "K"}

    def tensor(self, keys: Keys, name: str, spec: TensorSpec) -> Tensor:
        is_operand = keys[0] == "inputs" and name in self.operands
        known = self.axes if is_operand else self.output.layout
        for axis in spec.layout:
            if axis not in known:
                raise Refusal((*keys, "layout"), f"the output has no axis {axis!r}. {suggest(axis, known)}")
            if spec.layout.count(axis) > 1:
                raise Refusal((*keys, "layout"), f"{axis} appears twice. Remove one")
        written = tuple(self.axes[axis] for axis in spec.layout)
        layout = tuple(sorted(written, key="MNK".index))
        tensor = Tensor(name, U8, layout, transposed=written != layout)
        if spec.format:
            if keys[0] != "inputs" or name != self.operands[-1] or self.spec.kind == "elementwise":
                raise Refusal((*keys, "format"), "only the weights of a matmul or a dequantize may be in a format")
            if extra := next((key for key in ("dtype", "grid", "compute") if getattr(spec, key)), None):
                raise Refusal((*keys, extra), f"the format says how these weights are stored. Remove `{extra}`")
            return replace(tensor, format=self.weights)
        tensor = self.typed(keys, tensor, spec)
        if tensor.dtype not in MATRIX_TYPES:
            raise self.for_nests((*keys, "dtype"), str(tensor.dtype))
        if spec.indexes or REST in spec.layout:
            raise self.for_nests(keys, "`indexes`" if spec.indexes else REST)
        if spec.grid:
            tensor = replace(tensor, grid=self.grid((*keys, "grid"), tensor.dtype, spec))
        if spec.compute:
            tensor = replace(tensor, compute_block=self.compute_block((*keys, "compute"), name, spec.compute))
        return tensor

    def typed(self, keys: Keys, tensor: Tensor, spec: TensorSpec) -> Tensor:
        if not spec.dtype:
            raise Refusal(keys, "the key 'dtype' is missing. Add it, or `format` for weights in blocks")
        x_name = self.operands[0]
        x_spec = self.spec.inputs[x_name]
        is_x = spec is x_spec
        if spec.dtype == [x_name] and not is_x and x_spec.dtype:
            x = self.typed(("inputs", x_name), tensor, x_spec)
            return replace(tensor, dtype=x.dtype, follows_x=bool(x.choices))
        dtypes = tuple(dict.fromkeys(_dtype((*keys, "dtype"), spelling) for spelling in spec.dtype))
        if len(dtypes) == 1:
            return replace(tensor, dtype=dtypes[0])
        if not is_x:
            raise Refusal((*keys, "dtype"), f"only {x_name} may list types. Give one, or follow it: `dtype: {x_name}`")
        if not set(dtypes) <= {F32, F16, BF16}:
            raise Refusal((*keys, "dtype"), "a list may hold f32, f16 and bf16. Write another op for any other type")
        return replace(tensor, dtype=dtypes[0], choices=dtypes)

    def grid(self, keys: Keys, dtype: DType, tensor: TensorSpec) -> Grid:
        spec = tensor.grid
        if not isinstance(spec, GridSpec):
            if dtype != I32:
                raise Refusal(keys, f"codes on the accumulator's grid are i32, not {dtype}")
            return Grid(dtype.low, dtype.high, accumulator=True)
        if not (dtype.is_integer or dtype.is_fp8):
            raise Refusal(keys, f"{dtype} holds real values, and a grid is for integer or FP8 codes. Remove it")
        rounding: Any = spec.rounding
        if isinstance(spec.per, list) or spec.block or spec.snap or not spec.saturate or rounding.startswith("fixed"):
            raise self.for_nests(keys, "several axes in `per`, `block`, `snap`, `saturate` or fixed-point rounding")
        if spec.per not in (options := [*tensor.layout, "tensor"]):
            raise Refusal((*keys, "per"), f"this tensor has no axis {spec.per!r}. {suggest(spec.per, options)}")
        axis = self.axes[spec.per] if spec.per in tensor.layout else None
        if axis == "K":
            raise Refusal((*keys, "per"), f"{spec.per} is summed over. Scales along it need weights in a `format`")
        has_no_zero = dtype.is_fp8 or spec.dynamic
        if has_no_zero and spec.symmetric is False:
            raise Refusal((*keys, "symmetric"), "FP8 grids and dynamic grids have no zero point. Remove this key")
        low, high = code_range(keys, dtype, spec)
        return Grid(
            low,
            high,
            axis,
            symmetric=has_no_zero or bool(spec.symmetric),
            dynamic=spec.dynamic,
            rounding=rounding,
            zero_point_first=spec.zero_point == "before_rounding",
        )

    def compute_block(self, keys: Keys, name: str, spec: ComputeSpec) -> int:
        if self.spec.kind != "matmul" or name != self.operands[0] or self.weights is None:
            raise Refusal(keys, "`compute` is for the float activations of a matmul whose weights are in a format")
        if dtype_named(spec.dtype) != I8:
            raise Refusal(keys, f"activations can be quantized to i8 only, not {spec.dtype!r}. Or remove `compute`")
        weights = self.weights.weights
        legal = [block for block in COMPUTE_BLOCKS if block % weights == 0 or weights % block == 0]
        if spec.block is None and legal:
            return min(legal, key=lambda block: abs(block - weights))
        if spec.block is None or spec.block not in legal:
            raise Refusal(
                (*keys, "block"),
                f"a block has {COMPUTE_BLOCKS[0]} to {COMPUTE_BLOCKS[-1]} activations, and is a multiple or a divisor "
                f"of the {weights} weights in a block of {self.weights.name}. "
                + (f"Use one of: {', '.join(map(str, legal[:12]))}" if legal else "None is, so remove `compute`"),
            )
        return spec.block

    def plain_fusion(self) -> Expr | None:
        return {"matmul": Name("acc"), "elementwise": Name(self.operands[0])}.get(self.spec.kind)

    def fusion(self) -> Expr | None:
        if self.spec.fusion is None:
            return self.plain_fusion()
        try:
            return parse_expression(self.spec.fusion, compares=True)
        except SpecError as error:
            raise Refusal(("fusion",), str(error)) from None

    def launch(self) -> tuple[tuple[str, str, tuple[int, ...]], ...]:
        entries = []
        for target, settings in self.spec.launch.items():
            if target not in LAUNCH_SETTINGS:
                raise Refusal(("launch", target), f"no settings for {target!r}. {suggest(target, LAUNCH_SETTINGS)}")
            for setting, values in settings.items():
                if setting not in LAUNCH_SETTINGS[target]:
                    hint = suggest(setting, LAUNCH_SETTINGS[target])
                    raise Refusal(("launch", target, setting), f"unknown setting {setting!r}. {hint}")
                entries.append((target, setting, tuple(dict.fromkeys(values))))
        return tuple(entries)


def _shown(layout: list[str]) -> str:
    return f"[{', '.join(layout)}]"


def _dtype(keys: Keys, spelling: str) -> DType:
    if dtype := dtype_named(spelling):
        return dtype
    raise Refusal(keys, unknown_dtype(spelling))


def code_range(keys: Keys, dtype: DType, spec: GridSpec) -> tuple[float, float]:
    if dtype.is_fp8:
        for key in ("narrow", "bits", "range", "rounding", "zero_point"):
            if getattr(spec, key) != GridSpec.model_fields[key].default:
                raise Refusal((*keys, key), f"{dtype} rounds half to even and saturates at {dtype.high:g}. Remove this")
        return dtype.low, dtype.high
    if spec.range:
        low, high = spec.range
        if spec.narrow or spec.bits is not None:
            raise Refusal((*keys, "range"), "`range` takes the place of `bits` and `narrow`. Give one or the other")
        if not dtype.low <= low < high <= dtype.high:
            raise Refusal((*keys, "range"), f"expected [low, high] within [{dtype.low}, {dtype.high}]")
        return low, high
    bits = 8 * dtype.size if spec.bits is None else spec.bits
    if not 1 <= bits <= 8 * dtype.size:
        raise Refusal((*keys, "bits"), f"{dtype} holds codes of 1 to {8 * dtype.size} bits, not {bits}")
    if bits == 1 and spec.narrow:
        raise Refusal((*keys, "narrow"), "a narrow range of one bit has only one code. Remove this key")
    if dtype.low < 0:
        return -(2 ** (bits - 1)) + spec.narrow, 2 ** (bits - 1) - 1
    return 0, 2**bits - 1 - spec.narrow
