"""Makes an Op of a spec. The roles of tensors and axes follow from the layouts, not from their order in the file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kgen.errors import SpecError
from kgen.ir.axes import axis_names, matrix_form, names_in, reductions_in, renamed, roles
from kgen.ir.op import ACC, REST, Kind, Op, Tensor
from kgen.ops.attention import name_faults, operand_names
from kgen.ops.compute import read_compute
from kgen.ops.grids import FIXED_POINT, read_grid
from kgen.ops.launch import LAUNCH_SETTINGS
from kgen.ops.rules import Refusal, check_op
from kgen.ops.schema import (
    MAX_INPUTS,
    MAX_OUTPUTS,
    GridSpec,
    OpSpec,
    TensorSpec,
    dtype_named,
    unknown_dtype,
)
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import FLOATS, U8, DType
from kgen.spec.expr import Expr, Name, substituted, walk
from kgen.spec.format import Format
from kgen.spec.parse import parse_expression

_MATRIX_KINDS: dict[str, Kind] = {"matmul": "contraction", "elementwise": "map", "dequantize": "map"}


def assemble(spec: OpSpec, name: str, formats: Mapping[str, Format]) -> Op:
    """The checked op. `formats` has one for each input that names any."""
    op = _Assembly(spec, formats).op(name)
    check_op(op)
    return _in_matrix_axes(op, spec.kind) if spec.kind in _MATRIX_KINDS else op


def _in_matrix_axes(op: Op, kind: str) -> Op:
    """An op of matrices calls its axes M, N and K, whatever the spec called them."""
    axes = (roles(op).m, roles(op).n, *roles(op).summed) if op.is_gemm else op.output.layout
    names = {"matmul": "MNK", "elementwise": "MN", "dequantize": "NK"}[kind]
    if len(axes) != len(names) or REST in axes or set(axes) != set(axis_names(op)):
        return op
    op = replace(renamed(op, dict(zip(map(str, axes), names, strict=True))), yaml_kind=kind)
    by_rows = replace(op, kind="reduce", over=("N",))
    return by_rows if kind == "elementwise" and op.is_dynamic and matrix_form(by_rows) else op


class _Assembly:
    def __init__(self, spec: OpSpec, formats: Mapping[str, Format]) -> None:
        self.spec, self.formats = spec, formats
        self.kind: Kind = _MATRIX_KINDS.get(spec.kind) or spec.kind  # type: ignore[assignment]
        self.is_gemm = self.kind in ("contraction", "convolution")
        if not 1 <= len(spec.output) <= MAX_OUTPUTS:
            raise Refusal(("output",), f"an op has 1 to {MAX_OUTPUTS} outputs, not {len(spec.output)}")
        if len(spec.inputs) > MAX_INPUTS:
            raise Refusal(("inputs",), f"an op may have at most {MAX_INPUTS} inputs")
        if self.is_gemm and len(spec.inputs) < 2:
            raise Refusal(("inputs",), f"a {spec.kind} has two operands: the activations and the weights")
        is_fixed = any(isinstance(y.grid, GridSpec) and y.grid.rounding in FIXED_POINT for y in spec.output.values())
        self.is_integer = spec.arithmetic == "integer" or (is_fixed and spec.arithmetic is None)
        self.written = self.written_fusions()
        self.prologues = self.written_prologues()
        if self.kind == "attention":
            for fault in name_faults(spec.inputs):
                raise Refusal(*fault)
            self.operands = operand_names(spec.inputs)
        else:
            self.operands = self.gemm_operands() if self.is_gemm else [self.main_input()]

    def op(self, name: str) -> Op:
        spec = self.spec
        names = [*self.operands, *(name for name in spec.inputs if name not in self.operands)]
        inputs = tuple(self.tensor(("inputs", name), name, spec.inputs[name]) for name in names)
        outputs = tuple(self.tensor(("output", name), name, tensor) for name, tensor in spec.output.items())
        if spec.transposed and self.kind != "convolution":
            raise Refusal(("transposed",), "only a convolution can be transposed. Remove this key")
        op = Op(name, self.kind, inputs, outputs, self.fusions(), self.launch(), self.over(inputs[0]))
        if self.is_gemm:
            op = replace(op, weight_count=len(self.operands) - 1, prologue=self.prologues.get(op.x.name))
        if stray := next((name for name in self.prologues if name != op.x.name or op.kind != "contraction"), None):
            raise Refusal(("inputs", stray, "prologue"), "only the activations of a contraction have a prologue")
        return replace(op, transposed=spec.transposed, is_integer=self.is_integer)

    def over(self, x: Tensor) -> tuple[str, ...]:
        over = self.spec.over or []
        if bool(over) != (self.kind in ("reduce", "pool")):
            problem = "only a reduce or a pool has `over`. Remove it" if over else "say which axes to reduce: `over: N`"
            raise Refusal(("over",) if over else ("kind",), problem)
        for axis in over:
            if axis not in x.layout:
                raise Refusal(("over",), f"{x.name} has no axis {axis!r}. {suggest(axis, x.layout)}")
        return tuple(axis for axis in x.layout if axis in over)

    def main_input(self) -> str:
        """The one that lists types, or else the first that has every axis. A pool's is inside its reduction."""
        inputs = self.spec.inputs
        axes = {axis for tensor in inputs.values() for axis in tensor.layout}
        pooled = {node for fusion in self.written.values() for call in reductions_in(fusion) for node in walk(call)}

        def rank(name: str) -> tuple[bool, ...]:
            tensor, is_outside = inputs[name], self.kind == "pool" and Name(name) not in pooled
            return len(tensor.dtype or ()) < 2, bool(tensor.indexes), set(tensor.layout) != axes, is_outside

        return min(inputs, key=rank)

    def gemm_operands(self) -> list[str]:
        """x and the weights: the inputs that have the summed axes. With none summed, the two that no fusion reads."""
        inputs, kept = self.spec.inputs, next(iter(self.spec.output.values())).layout
        read = {node for fusion in self.written.values() for node in walk(fusion)}
        indices = [tensor for tensor in inputs.values() if tensor.indexes]
        aside = names_in(*self.prologues.values()) - set(self.prologues)
        if len(others := {n: t for n, t in inputs.items() if not (t.indexes or n in aside)}) > 1:
            inputs, kept = others, [*(axis for t in indices for axis in (*t.layout, str(t.indexes))), *kept]
        free = {*kept, *(axis for y in self.spec.output.values() for axis in y.layout)}
        summing = [name for name, tensor in inputs.items() if not set(tensor.layout) <= free]
        if len(summing) > 2 and read and ACC not in read and self.kind == "contraction":
            x = min(summing, key=lambda name: (name not in self.prologues, Name(name) in read, name != "x"))
            return [x, *(name for name in summing if name != x)]
        pair = sorted(inputs, key=lambda name: (set(inputs[name].layout) <= set(kept), Name(name) in read))[:2]
        biases = [t.layout for t in inputs.values() if t.grid == "accumulator" and self.spec.kind != "matmul"]

        def is_weights(name: str) -> tuple[object, ...]:
            tensor = inputs[name]
            own = set(tensor.layout) - set(inputs[pair[name == pair[0]]].layout)
            if self.kind == "convolution":  # it has the taps
                return (bool(own - set(kept)),)
            named = (len(tensor.dtype or ()) < 2, not tensor.compute, bool(tensor.format), name == "w", name != "x")
            has_bias = any(len(layout) == 1 and layout[0] in own for layout in biases)
            fused = (not tensor.prologue, any(index.indexes in tensor.layout for index in indices))
            return *fused, *named, has_bias, REST not in tensor.layout, -len(tensor.layout), bool(own & set(kept[-1:]))

        return sorted(pair, key=is_weights)

    def tensor(self, keys: Keys, name: str, spec: TensorSpec) -> Tensor:
        if twice := next((axis for axis in spec.layout if spec.layout.count(axis) > 1), None):
            raise Refusal((*keys, "layout"), f"{twice} appears twice. Remove one")
        tensor = Tensor(name, U8, tuple(spec.layout), indexes=spec.indexes)
        if spec.format:
            if extra := next((key for key in ("dtype", "grid", "compute") if getattr(spec, key)), None):
                raise Refusal((*keys, extra), f"the format says how this tensor is stored. Remove `{extra}`")
            return replace(tensor, encoding=self.formats[name])
        tensor = self.typed(keys, tensor, spec)
        if spec.grid:
            tensor = replace(tensor, encoding=read_grid((*keys, "grid"), tensor, spec.grid, self.is_integer))
        if spec.compute:
            partners = self.operands[1:2] if self.kind == "attention" else self.operands[1:]
            formats = [self.formats[name] for name in partners if name in self.formats]
            tensor = read_compute((*keys, "compute"), tensor, spec.compute, formats)
            if tensor.computes_floats and not self.is_gemm:
                raise Refusal((*keys, "compute"), "only a contraction or a convolution computes in FP8 or FP4. Use i8")
        return tensor

    def typed(self, keys: Keys, tensor: Tensor, spec: TensorSpec, may_follow: bool = True) -> Tensor:
        if not spec.dtype:
            raise Refusal(keys, "the key 'dtype' is missing. Add it, or `format` for weights in blocks")
        x_name, (first, *others) = self.operands[0], spec.dtype
        model = self.spec.inputs.get(first) if may_follow and not others else None
        if model and model is not spec and model.dtype and (first == x_name or not dtype_named(first)):
            followed = self.typed(("inputs", first), tensor, model, may_follow=False)
            if followed.choices and first != x_name:
                raise Refusal((*keys, "dtype"), f"only the type of {x_name} can be followed. List the types here too")
            return replace(tensor, dtype=followed.dtype, follows_x=bool(followed.choices))
        dtypes = tuple(dict.fromkeys(_dtype((*keys, "dtype"), written) for written in spec.dtype))
        if len(dtypes) == 1:
            return replace(tensor, dtype=dtypes[0])
        if keys[0] != "inputs" or keys[1] not in (self.operands if self.kind == "attention" else [x_name]):
            raise Refusal((*keys, "dtype"), f"only {x_name} may list types. Give one, or follow it: `dtype: {x_name}`")
        if not set(dtypes) <= set(FLOATS):
            raise Refusal((*keys, "dtype"), "a list may hold f32, f16 and bf16. Write another op for any other type")
        return replace(tensor, dtype=dtypes[0], choices=dtypes)

    def written_fusions(self) -> dict[str, Expr]:
        """By output. One text stands for all."""
        given, outputs = self.spec.fusion, self.spec.output
        if not isinstance(given, dict):
            return {} if given is None else dict.fromkeys(outputs, _parsed(("fusion",), given))
        if stray := next((name for name in given if name not in outputs), None):
            raise Refusal(("fusion", stray), f"there is no output {stray!r}. {suggest(stray, outputs)}")
        return {name: _parsed(("fusion", name), text) for name, text in given.items()}

    def written_prologues(self) -> dict[str, Expr]:
        if stray := next((name for name, y in self.spec.output.items() if y.prologue), None):
            raise Refusal(("output", stray, "prologue"), "an output has no prologue. Use `fusion`")
        given = ((name, tensor.prologue) for name, tensor in self.spec.inputs.items())
        return {name: _parsed(("inputs", name, "prologue"), text) for name, text in given if text}

    def fusions(self) -> tuple[Expr, ...]:
        """The name of an earlier output stands for its fusion. The result is parsed again, for the limits on length."""
        earlier: dict[str, Expr] = {}
        for name in self.spec.output:
            fusion = self.written.get(name, Name("acc" if self.is_gemm else self.operands[0]))
            known = {key: value for key, value in earlier.items() if key not in self.spec.inputs}
            if (whole := substituted(fusion, known)) != fusion:
                _parsed(("fusion", name), str(whole))
            earlier[name] = whole
        return tuple(earlier.values())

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


def _parsed(keys: Keys, text: str) -> Expr:
    try:
        return parse_expression(text, compares=True)
    except SpecError as error:
        raise Refusal(keys, str(error)) from None


def _dtype(keys: Keys, written: str) -> DType:
    if dtype := dtype_named(written):
        return dtype
    raise Refusal(keys, unknown_dtype(written))
