"""Writes small programs, and runs them in StableHLO's reference interpreter."""

import re

import numpy as np
import pytest

import kgen

pytest.importorskip("jaxlib")

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from kgen.graph.stablehlo.context import new_context

FORMS = ("fused", "qdq", "integer")
stablehlo.register_stablehlo_passes()


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def quant(scale, zero_point=0, storage="i8", axis=None):
    if axis is None:
        return f"!quant.uniform<{storage}:f32, {float(scale):.17e}:{zero_point}>"
    pairs = (f"{float(s):.17e}:{z}" for s, z in zip(*np.broadcast_arrays(scale, zero_point), strict=True))
    return f"!quant.uniform<{storage}:f32:{axis}, {{{', '.join(pairs)}}}>"


def constant(name, array, kind, storage="i8"):
    value = f'dense<"0x{array.tobytes().hex()}"> : {tensor(array.shape, storage)}'
    return f"%{name} = stablehlo.constant() {{value = {value}}} : () -> {kind}"


def program(arguments, lines, result):
    """The arguments are %a0, %a1 and so on, and the result is %y. The first of `lines` is line 2."""
    header = ", ".join(f"%a{index}: {kind}" for index, kind in enumerate(arguments))
    return "\n".join([f"func.func @main({header}) -> {result} {{", *lines, f"return %y : {result}", "}"])


def one_op(op, *kinds):
    *arguments, result = kinds
    return program(arguments, [f"%y = {op} : ({', '.join(arguments)}) -> {result}"], result)


_CONVOLUTION = re.compile(r"%(\w+)( = stablehlo.convolution.*?\]->)\[(.*?)\](.* -> )tensor<(.*)xf32>")
_PER_AXIS = re.compile(r"%(\w+) = stablehlo.(uniform_\w+) (%\w+) : \((.*)\) -> (.*)")


def _with_the_batch_first(line):
    """The interpreter aborts on a convolution whose result has its features before its batch."""
    name, head, layout, middle, sizes = line.groups()
    layout, sizes = layout.split(", "), sizes.split("x")
    order, (batch, feature) = list(range(len(sizes))), map(layout.index, "bf")
    if batch < feature:
        return line[0]
    order[batch], order[feature] = feature, batch
    turned = tensor([sizes[axis] for axis in order])
    return f"""%turned{name}{head}[{", ".join(layout[axis] for axis in order)}]{middle}{turned}
    %{name} = stablehlo.transpose %turned{name}, dims = {order} : ({turned}) -> {tensor(sizes)}"""


def _with_the_axis_last(line):
    """The interpreter can quantize along the last axis only."""
    name, op, operand, source, result = line.groups()
    axes = set(re.findall(r":f32:(\d+)", source + result))
    if len(axes) != 1:
        return line[0]
    *sizes, _ = re.match(r"tensor<((\d+x)*)", source)[1].split("x")
    order, last = list(range(len(sizes))), len(sizes) - 1
    order[int(*axes)], order[last] = last, int(*axes)
    shape = "".join(f"{sizes[axis]}x" for axis in order)
    before, after = (
        re.sub(r":f32:\d+", f":f32:{last}", re.sub(r"tensor<(\d+x)*", f"tensor<{shape}", kind))
        for kind in (source, result)
    )
    return f"""%in{name} = stablehlo.transpose {operand}, dims = {order} : ({source}) -> {before}
    %out{name} = stablehlo.{op} %in{name} : ({before}) -> {after}
    %{name} = stablehlo.transpose %out{name}, dims = {order} : ({after}) -> {result}"""


def interpreted(text, *arrays):
    """After the QDQ pass, without which the interpreter departs from the specification."""
    with new_context() as context, ir.Location.unknown():
        module = ir.Module.parse(text, context)
        passes = passmanager.PassManager.parse("builtin.module(func.func(stablehlo-legalize-quantized-op-to-qdq))")
        passes.run(module.operation)
        text = _CONVOLUTION.sub(_with_the_batch_first, _PER_AXIS.sub(_with_the_axis_last, str(module)))
        module = ir.Module.parse(text, context)
        given = [ir.DenseElementsAttr.get(array.copy(), signless=array.dtype.kind != "u") for array in arrays]
        return np.array(stablehlo.eval_module(module, given)[0])


def saved(folder, text):
    path = folder / "model.mlir"
    path.write_text(text, encoding="utf-8")
    return path


def ran(model, *arrays, target="c"):
    feed = {f"arg{index}": array for index, array in enumerate(arrays)}
    return kgen.compile(model, target=target).run(feed)["result0"]


def codes(rng, shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def assert_same(got, want, context=""):
    np.testing.assert_array_equal(got, want, err_msg=context, strict=True)
